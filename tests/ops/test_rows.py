"""l2norm and argmax, from many short rows to a few that span many blocks or threads."""

import math

import pytest
import torch

import reference
from ops.checks import FLOATS, assert_within
from ops.inputs import integers, shifted

ops = torch.ops.torchpq
every_dtype = pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
SHAPES = [
    *((517, width) for width in (1, 2, 3, 4, 7, 8, 16, 17, 32, 33, 64, 100, 128, 256)),
    (70_001, 5), (67, 768), (33, 1025), (9, 4096), (300, 2051), (5, 50_257), (1, 151_936),
    (2, 600_011),
]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "{}x{}".format(*shape))
some_widths = pytest.mark.parametrize("width", [2, 8, 100, 3001, 200_003])


def assert_norms(norms, wanted):
    __tracebackhide__ = True
    precision = 1e-13 if norms.dtype == torch.float64 else 4e-6
    assert_within(norms, wanted, (precision * wanted).nan_to_num(0, 0))


@every_dtype
@every_shape
def test_l2norm(shape, dtype, backend):
    x = torch.randn(shape, device=backend).to(dtype)
    norms = ops.l2norm(x)
    assert norms.dtype == torch.promote_types(dtype, torch.float32)
    assert_norms(norms, reference.l2norm(x))
    # Exact, so that one element dropped or read twice shows in the longest row too.
    signs = shifted(torch.ones_like(x).copysign(x))
    assert_within(ops.l2norm(signs, True), [shape[1]] * shape[0])


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (torch.float16, (-20, -10, 0, 13)),
        (torch.bfloat16, (-120, -70, 0, 63, 110)),
        (torch.float32, (-120, -75, -64, 0, 63, 110)),
        (torch.float64, (-1000, -540, 0, 511, 1000)),
    ],
    ids=["float16", "bfloat16", "float32", "float64"],
)
@some_widths
def test_l2norm_neither_overflows_nor_underflows(width, dtype, exponents, backend):
    row = integers(width).double().to(backend) + 0.5
    scales = torch.tensor([[2.0**e] for e in exponents], dtype=torch.float64, device=backend)
    assert_norms(ops.l2norm((row * scales).to(dtype)), reference.l2norm(row) * scales[:, 0])


@every_dtype
@some_widths
def test_l2norm_of_special_values(width, dtype, backend):
    x = torch.zeros(5, width, dtype=dtype, device=backend)
    x[1, -1], x[2, 0], x[3, width // 2] = math.nan, -math.inf, -2
    x[4, 0], x[4, -1] = math.inf, math.nan
    assert_within(ops.l2norm(x), [0, math.nan, math.inf, 2, math.nan])
    assert_within(ops.l2norm(x, True), [0, math.nan, math.inf, 4, math.nan])


@every_dtype
@every_shape
def test_argmax(shape, dtype, backend):
    x = torch.randn(shape, device=backend).to(dtype)
    assert_within(ops.argmax(x), x.argmax(-1))
    tied = shifted(x.round().clamp(max=3) - 5)
    assert_within(ops.argmax(tied), tied.argmax(-1))


@every_dtype
@some_widths
def test_argmax_of_special_values(width, dtype, backend):
    inf, nan, tiny = math.inf, math.nan, torch.finfo(dtype).tiny
    backgrounds_and_pairs = [
        (-inf, -inf, -inf), (-inf, -5, -5), (0, inf, inf), (inf, nan, nan), (0, inf, -nan),
        (0, -nan, nan), (0, nan, -nan), (-1, -0.0, 0.0), (-1, 0.0, -0.0), (0, 0, tiny / 4),
        (0, 1, 1 + torch.finfo(dtype).eps),
    ]  # fmt: skip
    values = torch.tensor(backgrounds_and_pairs, dtype=torch.float64).to(dtype)
    for places in ([0, width - 1], [width // 3, width // 2], [width - 2, width - 1]):
        x = values[:, :1].repeat(1, width)
        x[:, places] = values[:, 1:]
        assert_within(ops.argmax(x.to(backend)), x.argmax(-1), what=f"{places=}")


@every_dtype
@pytest.mark.parametrize("width", [13, 64, 531])
def test_argmax_finds_every_position(width, dtype, backend):
    x = shifted(torch.eye(width, dtype=dtype, device=backend))
    assert_within(ops.argmax(x), torch.arange(width))
