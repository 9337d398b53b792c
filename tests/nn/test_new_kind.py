"""The steps of docs/architecture.md for a new kind of code give a whole index."""

import copy

import pytest
import torch
from torch import Tensor

from nn.helpers import DIM, assert_same, vectors
from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state import module as state_module
from torchpq.nn._state.settings import Metric, Refine, RefineBits, Results, Size


class Rounded(VectorIndex):
    def __init__(
        self,
        dim: Size,
        *,
        metric: Metric = "l2",
        k: Results = 10,
        refine: Refine = 0,
        refine_bits: RefineBits = 16,
    ):
        super().__init__(locals(), needs_fit=False)
        self._storage.declare("codes", torch.int8, dim)
        self._storage.declare("scales", torch.float32)

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        scales = x.abs().amax(-1) / 127
        return {"codes": (x / scales[:, None]).round(), "scales": scales}

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        return columns["codes"] * columns["scales"].unsqueeze(-1)

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        points = self._decode(self._storage.columns())
        lists, options = self._op_arguments(None, scope, refine)
        return torch.ops.torchpq._search_points(queries, points, *lists, k, *options)

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        points = self._decode(self._storage.columns())
        lists, options = self._op_arguments(None, scope, 0)
        return torch.ops.torchpq._count_points(queries, points, *lists, thresholds, *options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("refine", [0, 2])
def test_a_kind_with_a_column_of_its_own(refine, device, monkeypatch):
    monkeypatch.setattr(state_module, "KINDS", {})
    state_module.public(Rounded)
    index, x = Rounded(DIM, refine=refine).to(device), vectors(200, 1, device)
    index.add(x[:100])
    loaded = Rounded(DIM, refine=refine).to(device)
    loaded.load_state_dict(index.state_dict())
    assert_same(loaded.state_dict()["scales"], x[:100].abs().amax(-1) / 127)
    for twin in (loaded, copy.deepcopy(index), torch.jit.script(index), index):
        twin.add(x[100:])
        assert twin.remove(torch.arange(50)) == 50
        assert twin(x[50:], 1)[1].flatten().tolist() == list(range(50, 200))
        assert twin.range_search(x[0], 1e9)[0].tolist() == [0, 150]
        torch.testing.assert_close(
            twin.reconstruct(torch.arange(50, 200)), x[50:], atol=0.02, rtol=0
        )
