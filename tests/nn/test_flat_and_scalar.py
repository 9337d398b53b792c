"""What is particular to the indexes of whole vectors and of scalar codes."""

import pytest
import torch

import torchpq
from nn.helpers import DIM, assert_same, vectors
from ops.checks import FLOATS
from torchpq.nn import FlatIndex, IVFFlatIndex, IVFSQIndex, SQIndex, from_state_dict


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_flat_index_is_knn_over_what_it_stores(dtype, device):
    x, queries = vectors(200, 1, device), vectors(5, 2, device)
    for index in (FlatIndex(DIM, dtype=dtype), IVFFlatIndex(DIM, 4, dtype=dtype).fit(x)):
        ids = index.to(device).add(x)
        index = from_state_dict(index.double().state_dict())
        assert index.dtype == dtype
        assert_same(index.reconstruct(ids), x.to(dtype).float())
        torch.testing.assert_close(index(queries), torchpq.knn(queries, x.to(dtype), 10))


@pytest.mark.parametrize("bits", [4, 8])
def test_scalar_codes_need_no_fit_but_gain_by_a_centre(bits, device):
    x, errors = vectors(200, 1, device) + 100, []
    for index in (SQIndex(DIM, bits), SQIndex(DIM, bits).fit(x), IVFSQIndex(DIM, 4, bits).fit(x)):
        ids = index.to(device).add(x)
        errors.append((index.reconstruct(ids) - x).square().mean().sqrt())
    assert max(errors[1:]) < min(errors[0] / 5, 2 ** (2 - bits))


def test_bad_settings_and_rows_are_named():
    with pytest.raises(ValueError, match="bits must be 4 or 8, got 6"):
        SQIndex(DIM, 6)
    with pytest.raises(ValueError, match=r"dtype must be torch\.float32, .* got torch\.float64"):
        FlatIndex(DIM, dtype=torch.float64)
    index, x = FlatIndex(DIM, dtype=torch.float16), vectors(5, 1)
    with pytest.raises(AttributeError, match="nothing to refine"):
        index.refine = 2
    x[3] = 1e5
    with pytest.raises(ValueError, match="row 3 of x overflows float16"):
        index.add(x)
    assert index.ntotal == 0
