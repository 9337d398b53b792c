"""Finds ids among those of an index's rows, where -1 marks a row that is not in use."""

import torch
from torch import Tensor


def is_among(values: Tensor, members: Tensor) -> Tensor:
    """Whether each of ``values [..., V]`` is among ``members [..., E]``. Unlike ``isin``, it takes
    leading dimensions and does not wait on a GPU."""
    # The padding gives every value a place to land, and is itself no member.
    members = torch.nn.functional.pad(members.sort().values, (0, 1), value=0.0)
    places = torch.searchsorted(members[..., :-1].contiguous(), values.contiguous())
    return (members.gather(-1, places) == values) & (places < members.size(-1) - 1)


def range_of_new(ids: Tensor) -> tuple[int, int]:
    """The least and largest of some 1-D ``ids``, which must be distinct and at least 0."""
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript must see this test alone)
        if ids.numel() <= 512:  # so few are quicker to look at in Python
            values = ids.tolist()
            if len(set(values)) == len(values) and min(values) >= 0:
                return min(values), max(values)
    ordered = ids.sort().values
    is_repeat = ordered[1:] == ordered[:-1]
    summary: list[int] = torch.stack([ordered[0], ordered[-1], is_repeat.sum()]).tolist()
    if summary[0] < 0:
        raise ValueError(f"ids must be below 2**63 and at least 0, got {summary[0]} as int64")
    if summary[2] > 0:
        raise ValueError(
            f"ids must be distinct, but {int(ordered[1:][is_repeat][0])} repeats; keep one "
            "vector for each id"
        )
    return summary[0], summary[1]
