"""The one collective that a sharded index is built from."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

Message = dict[str, Tensor]


def exchange(
    write: Callable[[], Message | Sequence[Message]],
    device: torch.device,
    group: "dist.ProcessGroup | None",
) -> list[Message]:
    """Sends what ``write`` returns, one message for all ranks or one for each, and returns the
    message that each rank sent here. Tensors may differ in shape and dtype.

    If ``write`` raises on any rank, this raises on all of them, so none is left waiting.
    """
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    failure, layouts = None, []
    try:
        written = write()
        messages = [written] * ranks if isinstance(written, dict) else written
        layouts = [[(name, x.shape, x.dtype) for name, x in m.items()] for m in messages]
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        outgoing = torch.cat([nothing, *(_bytes(x, device) for m in messages for x in m.values())])
    except Exception as error:
        failure = error

    headers: list = [None] * ranks
    problem = failure and f"{type(failure).__name__}: {failure}"
    dist.all_gather_object(headers, (problem, layouts), group)
    if failure:
        raise failure
    for source, (problem, _) in enumerate(headers):
        if problem:
            raise RuntimeError(f"rank {source} failed with {problem}")

    def sizes(layout: list[tuple[str, torch.Size, torch.dtype]]) -> list[int]:
        return [shape.numel() * dtype.itemsize for _, shape, dtype in layout]

    arriving = [theirs[rank] for _, theirs in headers]
    sent, received = ([sum(sizes(layout)) for layout in side] for side in (layouts, arriving))
    incoming = outgoing.new_empty(sum(received))
    dist.all_to_all_single(incoming, outgoing, received, sent, group)
    # The copy aligns each tensor for its dtype.
    return [
        {
            name: piece.clone().view(dtype).view(shape)
            for (name, shape, dtype), piece in zip(layout, data.split(sizes(layout)), strict=True)
        }
        if layout
        else {}
        for layout, data in zip(arriving, incoming.split(received), strict=True)
    ]


def _bytes(x: Tensor, device: torch.device) -> Tensor:
    flat = torch.empty(x.numel(), dtype=x.dtype, device=device)
    flat.view(x.shape).copy_(x.detach())
    return flat.view(torch.uint8)
