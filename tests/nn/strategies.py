"""Filters for Hypothesis to draw, on an index with the FIELDS of `helpers`."""

import math

import torch
from hypothesis import strategies as st

from nn.helpers import TESTS

VALUES = {
    "id": st.integers(-1, 900) | st.just(2**62),
    "shop": st.integers(-1, 7),
    "price": st.integers(0, 100).map(lambda n: n / 4) | st.sampled_from([math.nan, math.inf, -0.0]),
    "tags": st.integers(0, 15) | st.sampled_from([-(2**62), -(2**63), -1]),
}
KEYS = [
    f"{field} {test}"
    for field in VALUES
    for test in TESTS
    if not (field == "price" and test.startswith("has"))
]


@st.composite
def _tensors(draw, elements, shape, dtype):
    count = math.prod(shape)
    return torch.tensor(draw(st.lists(elements, min_size=count, max_size=count)), dtype=dtype).view(
        shape
    )


@st.composite
def filters(draw, batch, held):
    """`allow`, `exclude`, `where` and `nprobe` for `batch` queries, on the device of ids `held`."""
    leading = st.sampled_from([(), (batch,), (batch,), (1,)])

    def ids():
        pool = torch.cat([held, held.new_tensor([-1, -1, 10**9])])
        shape = *draw(leading), draw(st.sampled_from([0, 1, 5, 40, 400]))
        generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
        return pool[torch.randint(len(pool), shape, generator=generator)]

    def mask():
        length, step = draw(st.integers(0, 1000)), draw(st.sampled_from([1, 2, 50]))
        return torch.arange(length, device=held.device) % step == 0

    def value(key):
        field, is_set = key.split()[0], key.endswith(" in")
        shape = draw(leading) + (draw(st.integers(0, 5)),) * is_set
        dtype = torch.float32 if field == "price" else torch.int64
        tensor = draw(_tensors(VALUES[field], shape, dtype))
        return tensor.tolist() if tensor.numel() and draw(st.booleans()) else tensor.to(held.device)

    keys = draw(st.lists(st.sampled_from(KEYS), max_size=3, unique=True))
    return {
        "allow": draw(st.sampled_from([lambda: None, lambda: None, ids, mask]))(),
        "exclude": ids() if draw(st.booleans()) else None,
        "where": {key: value(key) for key in keys} or None,
        "nprobe": draw(st.none() | st.integers(1, 9)),
    }
