"""sq_encode and sq_decode."""

import math

import pytest
import torch

import reference
import torchpq
from ops.checks import FLOATS, assert_within
from ops.inputs import random_bytes, shifted

both_bits = pytest.mark.parametrize("bits", [4, 8])
widths = pytest.mark.parametrize("dim", [1, 7, 16, 33, 100, 384, 3073])


def error_of(x, codes, scales, bits):
    return (reference.sq_decode(codes, scales, x.shape[1], bits) - x.double()).square().sum(1)


def test_codes_are_twos_complement_with_the_low_nibble_first(backend):
    x = torch.tensor([14.0, -14, 2], device=backend)
    assert_within(torchpq.sq_encode(x, 4), ([0x97, 0x01], 2.0))
    assert_within(torchpq.sq_encode(x.new_tensor([127, -127, -1])), ([127, 129, 255], 1.0))
    lowest = torch.tensor([0x80], dtype=torch.uint8, device=backend)
    assert torchpq.sq_decode(lowest, x[2], 2, 4).tolist() == [0, -16]
    assert torchpq.sq_decode(lowest, x[2], 1).tolist() == [-256]


@pytest.mark.parametrize("dtype", FLOATS)
@both_bits
@widths
def test_encode(dim, bits, dtype, backend):
    x = (torch.randn(131, dim) * 10 ** torch.randn(131, 1).clamp(-2, 3)).to(backend, dtype)
    codes, scales = torchpq.sq_encode(x, bits)
    error, rounding = error_of(x, codes, scales, bits), 1e-9 * x.double().square().sum(1)
    assert (error <= 1.001 * error_of(x, *reference.sq_encode(x, bits), bits) + rounding).all()
    step = x.double().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    unclipped = ((x / step).round() * step - x).square().sum(1)
    assert (error <= 1.001 * unclipped + rounding).all()
    assert dim * bits % 8 == 0 or (codes[:, -1] < 16).all()
    assert_within(torchpq.sq_encode(shifted(x), bits), (codes, scales))


@both_bits
@widths
def test_decode(dim, bits, backend):
    codes = random_bytes(131, math.ceil(dim * bits / 8)).to(backend)
    scales = torch.randn(131, device=backend)
    wanted = reference.sq_decode(codes, scales, dim, bits)
    for stored in (codes, shifted(codes)):
        assert_within(torchpq.sq_decode(stored, scales, dim, bits), wanted)


@both_bits
def test_rows_that_are_zero_extreme_or_not_finite(bits, backend):
    x = torch.tensor([0, 1e-30, 1e38, 1, 1, 1], device=backend)[:, None].repeat(1, 37)
    x[3:, -1] = torch.tensor([math.nan, math.inf, -math.inf])
    codes, scales = torchpq.sq_encode(x, bits)
    decoded = torchpq.sq_decode(codes, scales, 37, bits)
    torch.testing.assert_close(decoded[:3], x[:3], rtol=1e-6, atol=0)
    assert scales[3:].isnan().all()
    assert not codes[3:].any()
