"""The collectives that a sharded index and its checkpoints are built from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Message = dict[str, Tensor]


def gathered(work: Callable[[], Any], group: "dist.ProcessGroup | None") -> list[Any]:
    """What ``work`` returns on each rank. If it raises on any, this raises on all of them, so none
    is left waiting."""
    failure, result = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outcomes: list = [None] * dist.get_world_size(group)
    problem = failure and f"{type(failure).__name__}: {failure}"
    dist.all_gather_object(outcomes, (problem, result), group)
    if failure:
        raise failure
    for source, (problem, _) in enumerate(outcomes):
        if problem:
            raise RuntimeError(f"rank {source} failed with {problem}")
    return [result for _, result in outcomes]


def exchange(
    write: Callable[[], Message | Sequence[Message]],
    device: torch.device,
    group: "dist.ProcessGroup | None",
) -> list[Message]:
    """Sends what ``write`` returns, one message for all ranks or one for each, and returns the
    message that each rank sent here. Tensors may differ in shape and dtype."""
    outgoing, rank = torch.empty(0, dtype=torch.uint8, device=device), dist.get_rank(group)

    def pack() -> list[list[tuple[str, torch.Size, torch.dtype]]]:
        nonlocal outgoing
        written = write()
        messages = [written] * dist.get_world_size(group) if isinstance(written, dict) else written
        outgoing = torch.cat([outgoing, *(_bytes(x, device) for m in messages for x in m.values())])
        return [[(name, x.shape, x.dtype) for name, x in m.items()] for m in messages]

    def sizes(layout: list[tuple[str, torch.Size, torch.dtype]]) -> list[int]:
        return [shape.numel() * dtype.itemsize for _, shape, dtype in layout]

    headers = gathered(pack, group)
    layouts, arriving = headers[rank], [theirs[rank] for theirs in headers]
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
