"""Makes and checks the ids of new vectors, and finds ids in a set."""

import torch
from torch import Tensor


def is_among(values: Tensor, members: Tensor) -> Tensor:
    """Whether each of ``values [..., V]`` is among ``members [..., E]``. Unlike ``isin``, it takes
    leading dimensions and does not wait on a GPU."""
    members = members.sort().values.contiguous()  # on a GPU, Inductor cannot search a slice
    places = torch.searchsorted(members, values.contiguous())
    # The padding gives every value a place to land, and is itself no member.
    members = torch.nn.functional.pad(members, (0, 1), value=0.0)
    return (members.gather(-1, places) == values) & (places < members.size(-1) - 1)


def hashed(ids: Tensor) -> Tensor:
    """A multiplicative hash of 20 bits. Half the values are negative, and index from the end."""
    return (ids * 5700357409661599243).bitwise_right_shift_(44)


def range_of_new(ids: Tensor) -> tuple[int, int]:
    """The least and largest of some 1-D ``ids``, which must be distinct and at least 0."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript must see this test alone)
        if ids.numel() <= 512:  # so few are quicker to look at in Python
            values = ids.tolist()
            if len(set(values)) == len(values) and min(values) >= 0:
                return min(values), max(values)
    bounds: list[int] = torch.stack([ids.min(), ids.max()]).tolist()
    if bounds[0] < 0:
        raise ValueError(f"ids must be below 2**63 and at least 0, got {bounds[0]} as int64")
    if ids.numel() <= 1 << 19:
        _check_distinct(ids)
    elif not bool((ids[1:] > ids[:-1]).all()):
        # A sort takes several times the memory of its input, and equal ids hash alike.
        shares = hashed(ids).bitwise_and_(7).to(torch.int8)
        for share in range(8):
            _check_distinct(ids[shares == share])
    return bounds[0], bounds[1]


def _check_distinct(ids: Tensor) -> None:
    ordered = ids.sort().values
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeats.numel() > 0:
        raise ValueError(
            f"ids must be distinct, but {int(repeats[0])} repeats; keep one vector for each id"
        )


def new_ids(given: Tensor | None, last: int, count: int, like: Tensor) -> Tensor:
    """A copy of the ``given`` ids, or else the ``count`` that follow ``last``."""
    if given is not None:
        return given.clone()
    if count == 1:
        return like.new_full([1], last + 1, dtype=torch.int64)
    # An arange that began after last might end outside int64.
    return torch.arange(1, count + 1, device=like.device).add_(last)
