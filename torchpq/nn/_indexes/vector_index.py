"""The geometry of an index: metric, centre, rotation, lists and refinement.

A vector is *prepared* (made float, and unit for the cosine), then *placed* (rotated, and perhaps
centred), and loses the centroid of its list. What is left goes to the kind of code, a subclass.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchpq._arguments import (
    Array,
    as_floats,
    check_device,
    check_fits,
    check_width,
    is_distributed,
)
from torchpq._inputs import finite_floats, first_bad_row
from torchpq._kmeans import seeded
from torchpq.nn import _fitting
from torchpq.nn._centroids import learn_centroids
from torchpq.nn._geometry import rotated, unit, unrotated
from torchpq.nn._indexes.gradients import through_vectors
from torchpq.nn._indexes.index import Index
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.ranking import reranked, without
from torchpq.nn._indexes.storage.spans import lists_of
from torchpq.nn._state.format import StateError, StateReader

Self = TypeVar("Self", bound="VectorIndex")


def _nearest(x: Tensor, centroids: Tensor) -> Tensor:
    return torch.ops.torchpq._assign(x, centroids.unsqueeze(0)).flatten()


def _residuals(x: Tensor, centroids: Tensor, lists: Tensor) -> Tensor:
    nearest = centroids.index_select(0, lists)
    return torch.sub(x, nearest, out=nearest)


class VectorIndex(Index):
    dim: int
    refine: int
    nprobe: int  # with lists
    centroids, rotation = Member(), Member()  # the former with lists

    def __init__(self, arguments: Mapping[str, Any], needs_fit: bool) -> None:
        super().__init__(arguments)
        self._needs_fit, self._was_sharded = needs_fit, False
        self._metric = self._settings().get("metric", "ip")  # of the float scores
        self._op_metric = "l2" if self._metric == "l2" else "ip"
        self._codewords = 1  # the fewest rows that the kind of code can learn from
        self._places_queries = False  # whether _placed does anything to them
        self._stores_residuals = True  # or else lists only sort the vectors
        self.refine = self._settings().get("refine", 0)
        if self._has_lists:
            shape = len(self._storage.ends), self.dim
            self.register_buffer("centroids", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("rotation", None)
        if self.refine > 0:
            self._storage.declare("vectors", torch.float16, self.dim)

    # What a kind of code defines. It also declares its columns.

    def _learn(
        self, x: Tensor, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        """The kind's own tensors, and perhaps a rotation, from residuals ``x [N, dim]``."""
        return {}

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        """The entries of the kind's columns for residuals ``x [N, dim]``."""
        raise NotImplementedError

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, rows and ids for placed queries."""
        raise NotImplementedError

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        """The scores of ``_scan`` with their gradient, if they have one."""
        return scores

    # Checks.

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP puts a whole tensor back for the length of a forward, so this must be remembered.
        if is_distributed(value) and self._keeps_dtype(name):
            self._was_sharded = True
        if name == "refine" and value != 0 and name not in self._SETTINGS:
            raise AttributeError("this index stores its vectors whole, and has nothing to refine")
        if name == "rotation" and value is not None:
            self._places_queries = True
        super().__setattr__(name, value)

    def _check_intact(self) -> None:
        if self._was_sharded:
            raise RuntimeError(
                "this index's codebook was sharded; under FSDP2, pass the parameters of an index "
                "to fully_shard as ignored_params"
            )
        if not torch.jit.is_scripting():
            codebook = self._parameters.get("codebook")
            is_cast = codebook is not None and codebook.dtype != torch.float32
        else:
            is_cast = self._storage.extent.dtype != torch.float32
            if self._has_lists:  # noqa: SIM102  (TorchScript must see this test alone)
                if self.nprobe < 1:
                    raise ValueError(f"nprobe must be at least 1, got {self.nprobe}")
            if self.refine < 0 or (self.refine > 0) != ("vectors" in self._storage.columns()):
                raise ValueError(
                    f"refine may change only between positive values, got {self.refine}"
                )
        if is_cast:
            raise RuntimeError(
                "this index was cast from float32, which spoils its codebook or centre; load it "
                "again. Cast a model before scripting it, which leaves its indexes as they are"
            )

    def _check_k(self, k: int, queries: Tensor, sorts_again: bool) -> None:
        each = max(1, self.refine)
        if k < 0:
            raise ValueError(f"k must be at least 0, got {k}")
        if k > (1 << 62) // each:
            raise ValueError(f"k must be at most {(1 << 62) // each}, got {k}")
        if not torch.jit.is_scripting() and not torch.compiler.is_compiling():
            count = queries.shape[:-1].numel()
            size = count * k * each * (60 if sorts_again else 20)  # a score, a row and an id
            check_fits(f"A search with k={k} and {count} queries", size, queries.device)

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        if self._needs_fit and not self._fitted:
            raise RuntimeError("this index is not fitted; call fit(x) or load a state dict first")
        check_width(name, shape, self.dim)

    def _check_queries(self, queries: Tensor) -> None:
        self._check_input("queries", list(queries.shape), queries.dtype)
        check_device("queries", queries, self._storage.ends.device)

    # Vectors on their way in.

    def _prepared(self, name: str, x: Tensor) -> Tensor:
        floats = x if x.dtype == torch.float32 else as_floats(name, x)
        return unit(floats) if self._metric == "cosine" else floats

    def _placed(self, x: Tensor) -> Tensor:
        return rotated(x, self.rotation)

    def _rows_for(self, x: Tensor, first_row: int) -> tuple[Tensor, dict[str, Tensor]]:
        x = self._prepared("x", finite_floats(x, first_row) if x.is_floating_point() else x)
        lists, residuals = x.new_zeros([x.size(0)], dtype=torch.int32), self._placed(x)
        if self._has_lists:
            lists = _nearest(residuals, self.centroids)
            if self._stores_residuals:
                residuals = _residuals(residuals, self.centroids, lists)
        columns = self._encode(residuals)
        if self.refine > 0:
            columns["vectors"] = x.half()
        for column in columns.values():
            bad = first_bad_row(column) if column.dtype == torch.float16 else -1
            if bad >= 0:
                raise ValueError(
                    f"row {first_row + bad} of x overflows float16, in which this index stores "
                    "vectors; scale the data below 65504"
                )
        return lists, columns

    @torch.no_grad()
    def fit(self: Self, x: Any, *, seed: int = 0, progress: bool | None = None) -> Self:
        """Learns the quantizer from a sample of ``x [N, dim]``, and adds nothing.

        ``x`` is a tensor or a NumPy array on any device. A failed call changes nothing.
        """
        self._check_intact()
        self._check_empty()
        rng, nlist, codewords = seeded(seed), self._settings().get("nlist", 0), self._codewords
        purpose = f"for bits={codewords.bit_length() - 1}" if codewords > 1 else "for a fit"
        purpose = f"for nlist={nlist}" if nlist > codewords else purpose
        rows = _fitting.training_rows(x, self.dim, max(nlist, codewords), purpose)
        chosen = _fitting.choose(len(rows), _fitting.sample_rows(nlist, codewords), rng)
        sample = self._prepared("x", _fitting.read_sample(rows, chosen, self._device(), progress))

        residuals, centroids = _fitting.subset(sample, _fitting.codebook_rows(codewords), rng), None
        if nlist:
            coarse = _fitting.subset(sample, _fitting.ROWS_PER_CENTROID * nlist, rng)
            like = self._parameters.get("codebook")
            centroids = learn_centroids(coarse, nlist, self._metric, like, rng, progress)
            residuals = _residuals(residuals, centroids, _nearest(residuals, centroids))
        learned = self._learn(residuals, rng, progress)
        if centroids is not None:
            learned["centroids"] = rotated(centroids, learned.get("rotation"))
        self._set_fit(**learned)
        return self

    # Vectors on their way out.

    def _offsets(self, lists: Tensor) -> Tensor | None:
        """What the rows of these lists have lost."""
        if self._has_lists:
            return self.centroids[lists] if self._stores_residuals else None
        else:
            return None

    def _lists(
        self, center: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, int, int]:
        """A search op's ids, centroids, list_starts, list_ends, nprobe and count."""
        storage = self._storage
        if self._has_lists:
            return storage.ids.rows, self.centroids, storage.starts, storage.ends, self.nprobe, 0
        else:
            return storage.ids.rows, center, None, None, 0, storage.count()

    def _candidates(
        self, queries: Tensor, k: int, mask: Tensor | None, barred: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The prepared queries, and the scores, rows and ids that are best by their codes."""
        wanted = k * self.refine if self.refine > 0 else k
        if not torch.jit.is_tracing():  # a trace would warn about each size that is compared
            self._check_queries(queries)
            if k < 0 or k > 4096 or wanted > 4096:
                self._check_k(k, queries, self.refine > 0 or barred is not None)
        prepared = self._prepared("queries", queries)
        placed = self._placed(prepared) if self._places_queries else prepared
        scores, rows, ids = self._scan(
            placed, wanted + (0 if barred is None else barred.size(-1)), mask
        )
        if barred is not None:
            scores, rows = without(scores, rows, ids, barred, wanted, self._metric)
            ids = self._storage.ids_of(rows)
        return prepared, scores, rows, ids

    def _plain_search(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Queries that need no work go straight to the op, and are looked at only if it refuses."""
        try:
            scores, rows, ids = self._scan(queries, k, mask)
        except RuntimeError as error:
            refusal = error
        else:
            self._check_intact()
            return self._differentiable(scores, rows, queries), ids
        self._check_queries(queries)
        raise refusal

    def _search(
        self, queries: Tensor, k: int, mask: Tensor | None, barred: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if torch.jit.is_scripting() or self._was_sharded:
            self._check_intact()
        if not torch.jit.is_scripting():
            is_plain = self._fitted and self.refine == 0 and barred is None
            is_plain = is_plain and not self._places_queries and self._metric != "cosine"
            is_plain = is_plain and queries.dtype == torch.float32
            if is_plain and not torch.compiler.is_compiling() and type(k) is int and 0 <= k <= 4096:
                return self._plain_search(queries, k, mask)
        prepared, scores, rows, ids = self._candidates(queries, k, mask, barred)
        if not torch.jit.is_scripting():  # only a cast is left to find, and that can wait
            self._check_intact()
        if self.refine == 0:
            return self._differentiable(scores, rows, queries), ids
        vectors = self._storage.columns()["vectors"]
        scores, rows = reranked(prepared, vectors, rows, k, self._metric)
        scores = through_vectors(scores, rows, queries, vectors, self._metric)
        return scores, self._storage.ids_of(rows)

    @torch.jit.export
    def reconstruct(self, ids: Array) -> Tensor:
        """The vectors ``[..., dim]`` that the codes of ``ids`` stand for; zeros for id -1.

        They are differentiable in the codebook. An absent id raises.
        """
        self._check_intact()
        rows = self._present_rows(ids)
        vectors = self._decode({name: x[rows] for name, x in self._storage.columns().items()})
        offsets = self._offsets(lists_of(rows, self._storage.starts, self._storage.ends))
        vectors = vectors if offsets is None else offsets + vectors
        return unrotated(vectors, self.rotation).masked_fill((rows < 0).unsqueeze(-1), 0.0)

    def _load_contents(self, state: StateReader, assign: bool) -> None:
        super()._load_contents(state, assign)
        if self.ntotal > 0 and self._needs_fit and not self._fitted:
            raise StateError(f"it holds {self.ntotal} rows but is not fitted")

    def _keeps_dtype(self, name: str) -> bool:
        return name == "rotation" or (name == "centroids" and self._has_lists)
