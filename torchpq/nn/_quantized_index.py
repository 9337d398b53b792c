"""What the flat and the inverted product-quantized index share."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from torchpq._inputs import Array, as_floats, as_ids, check_width, finite_floats
from torchpq._kmeans import seeded
from torchpq.nn import _fitting
from torchpq.nn._format import StateError, StateReader
from torchpq.nn._geometry import rotated, unit, unrotated
from torchpq.nn._gradients import decoded, is_tracked, through_codes
from torchpq.nn._index import Index
from torchpq.nn._lists import lists_of
from torchpq.nn._module import checked_codebook_shape

Self = TypeVar("Self", bound="QuantizedIndex")


def _nearest(x: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's list, and what is left of the row after that list's centroid."""
    lists = torch.ops.torchpq._assign(x, centroids.unsqueeze(0)).flatten()
    nearest = centroids.index_select(0, lists)
    return lists, torch.sub(x, nearest, out=nearest)


class QuantizedIndex(Index):
    if TYPE_CHECKING:
        centroids: Tensor | None
        rotation: Tensor | None

    def __init__(
        self,
        dim: int,
        nlist: int | None,
        m: int,
        bits: int,
        metric: str,
        k: int,
        rotate: bool,
        refine: int,
    ) -> None:
        shape = checked_codebook_shape("dim", dim, m, bits)
        if metric not in ("l2", "ip", "cosine"):
            raise ValueError(f'metric must be "l2", "ip" or "cosine", got {metric!r}')
        dim, m, bits = int(dim), int(m), int(bits)
        super().__init__(dim, nlist or 1, (m * bits + 7) // 8, metric, k, refine)
        self.m, self.bits, self.metric, self.rotate = m, bits, metric, bool(rotate)
        self._op_metric = "l2" if metric == "l2" else "ip"
        self.codebook = nn.Parameter(torch.zeros(shape, dtype=torch.float32), requires_grad=False)
        centroids = torch.zeros(nlist, dim, dtype=torch.float32) if nlist else None
        self.register_buffer("centroids", centroids)
        self.register_buffer("rotation", torch.eye(dim, dtype=torch.float32) if rotate else None)

    @torch.no_grad()
    def fit(self: Self, x: Any, *, seed: int = 0, progress: bool | None = None) -> Self:
        """Learns the quantizer from a sample of ``x [N, dim]``, and adds nothing.

        ``x`` is a tensor or a NumPy array on any device. A failed call changes nothing.
        """
        self._check_empty()
        rng, device, codewords = seeded(seed), self.codebook.device, self.codebook.size(1)
        nlist = 0 if self.centroids is None else len(self.centroids)
        purpose = f"for nlist={nlist}" if nlist > codewords else f"for bits={self.bits}"
        rows = _fitting.training_rows(x, self.dim, max(nlist, codewords), purpose)
        chosen = _fitting.choose(len(rows), _fitting.sample_rows(nlist, codewords), rng)
        sample = self._prepared(_fitting.read_sample(rows, chosen, device, progress))

        residuals, centroids = _fitting.subset(sample, _fitting.codebook_rows(codewords), rng), None
        if nlist:
            coarse = _fitting.subset(sample, _fitting.ROWS_PER_CENTROID * nlist, rng)
            centroids = _fitting.learn_centroids(coarse, nlist, self.metric, rng, progress)
            residuals = _nearest(residuals, centroids)[1]
        codebook, rotation = _fitting.learn_codebook(
            residuals, self.codebook.shape, self.rotate, rng, progress
        )
        if centroids is not None:
            centroids = rotated(centroids, rotation)
        self._set_fit(codebook=codebook, centroids=centroids, rotation=rotation)
        return self

    @torch.jit.export
    def reconstruct(self, ids: Array) -> Tensor:
        """The vectors ``[..., dim]`` that the codes of ``ids`` stand for; zeros for id -1.

        They are differentiable in the codebook. An absent id raises.
        """
        wanted = as_ids("ids", ids, self._ids.device)
        rows = self._rows_of(wanted)
        is_absent = (rows < 0) & (wanted != -1)
        if bool(is_absent.any()):
            raise ValueError(f"id {int(wanted[is_absent][0])} is not in the index")
        vectors = decoded(self._codes[rows], self.codebook, self.bits)
        if self.centroids is not None:
            vectors = self.centroids[lists_of(rows, self._list_starts, self._list_ends)] + vectors
        return unrotated(vectors, self.rotation).masked_fill((rows < 0).unsqueeze(-1), 0.0)

    def _read_contents(self, state: StateReader, device: torch.device) -> dict[str, Any]:
        attributes = super()._read_contents(state, device)
        if attributes["ntotal"] > 0 and not state.setting("fitted"):
            raise StateError(f"it holds {attributes['ntotal']} rows but is not fitted")
        return attributes

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        if not self._fitted:
            raise RuntimeError("this index is not fitted; call fit(x) or load a state dict first")
        check_width(name, shape, self.dim)

    def _prepared(self, queries: Tensor) -> Tensor:
        floats = as_floats("queries", queries)
        return unit(floats) if self.metric == "cosine" else floats

    def _encode(self, x: Tensor, first_row: int) -> tuple[Tensor, Tensor, Tensor]:
        x = self._prepared(finite_floats(x, first_row))
        vectors = self._to_refine_by(x, first_row)
        x = rotated(x, self.rotation)
        if self.centroids is None:
            lists = x.new_zeros([x.size(0)], dtype=torch.int32)
        else:
            lists, x = _nearest(x, self.centroids)
        return lists, torch.ops.torchpq.pq_encode(x, self.codebook.detach()), vectors

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        codebook = self.codebook
        if not (is_tracked([queries, codebook]) or torch.jit.is_tracing()):
            return scores
        return through_codes(
            scores,
            rows,
            queries,
            self._codes,
            codebook,
            self.bits,
            self.metric,
            self.rotation,
            self.centroids,
            self._list_starts,
            self._list_ends,
        )
