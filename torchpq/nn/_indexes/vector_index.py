"""The geometry of an index: metric, centre, rotation, lists and refinement.

A vector is *prepared* (made float, and unit for the cosine), then *placed* (rotated, and perhaps
centred), and loses the centroid of its list. What is left goes to the kind of code, a subclass.
The search ops do the same to a query themselves.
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
from torchpq.nn._autograd import is_tracked
from torchpq.nn._centroids import learn_centroids
from torchpq.nn._geometry import rotated, unit, unrotated
from torchpq.nn._indexes.adding import Adding
from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.gradients import through_refinement
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.ranges import RangeSearch
from torchpq.nn._indexes.refinement import center_near, decoded_vectors, encoded_vectors
from torchpq.nn._state.format import StateError, StateReader

Self = TypeVar("Self", bound="VectorIndex")
Maybe = Tensor | None
# The arguments of a search op that follow its rows, before and after k or thresholds.
# fmt: off
OpLists = tuple[Tensor, Maybe, Maybe, Maybe, int, int]
OpOptions = tuple[
    str, Maybe, Maybe, int, Maybe, Maybe, Maybe,
    list[Tensor] | None, list[Tensor] | None, list[int] | None, Maybe, bool, bool,
]
# fmt: on


def _nearest(x: Tensor, centroids: Tensor) -> Tensor:
    return torch.ops.torchpq._assign(x, centroids.unsqueeze(0)).flatten()


class VectorIndex(Adding, RangeSearch):
    __constants__ = [*RangeSearch.__constants__, "_refines"]  # noqa: RUF012
    dim: int
    refine: int
    refine_bits: int  # with refine
    nprobe: int  # with lists
    centroids, rotation = Member(), Member()  # the former with lists
    vector_center = Member()  # with refine

    def __init__(self, arguments: Mapping[str, Any], needs_fit: bool) -> None:
        super().__init__(arguments)
        self._needs_fit, self._was_sharded = needs_fit, False
        settings = self._settings()
        self._metric = settings.get("metric", "ip")  # of the float scores
        self._width = settings.get("rotate_to") or self.dim  # of placed vectors
        self._codewords = 1  # the fewest rows that the kind of code can learn from
        self._stores_residuals = True  # or else lists only sort the vectors
        self._op_places_queries = True  # and checks them, as _scan hands them over untouched
        self.refine = settings.get("refine", 0)
        self._refines = self.refine > 0
        if self._has_lists:
            shape = len(self._storage.ends), self._width
            self.register_buffer("centroids", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("rotation", None)
        if self._refines:
            dtype = torch.float16 if self.refine_bits == 16 else torch.uint8
            self._storage.declare("vectors", dtype, self.dim)
            self._storage.declare("vector_scales", torch.float32)
            self.register_buffer("vector_center", torch.zeros(self.dim, dtype=torch.float32))
        self._first_code_column = len(self._storage)  # the kind of code declares the rest

    # What a kind of code defines. It also declares its columns.

    def _learn(
        self, x: Tensor, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        """The kind's own tensors, and perhaps a rotation, from residuals ``x [N, width]``."""
        return {}

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        """The entries of the kind's columns for residuals ``x [N, width]``."""
        raise NotImplementedError

    def _decode(self, columns: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, rows and ids, from an op that takes ``_op_arguments``."""
        raise NotImplementedError

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        """From the op that counts what that one searches."""
        raise NotImplementedError

    def _through_codes(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        """The unrefined scores of ``_scan`` with their gradient, if they have one."""
        return scores

    def _sources(self, queries: Tensor) -> list[Tensor]:
        """All that the scores of ``_through_codes`` are differentiable in."""
        return [queries]

    # Checks.

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP puts a whole tensor back for the length of a forward, so this must be remembered.
        if is_distributed(value) and self._keeps_dtype(name):
            self._was_sharded = True
        if name == "refine" and value != 0 and name not in self._SETTINGS:
            raise AttributeError("this index stores its vectors whole, and has nothing to refine")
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
            if self.refine < 0 or (self.refine > 0) != self._refines:
                raise ValueError(
                    f"refine may change only between positive values, got {self.refine}"
                )
        if is_cast:
            raise RuntimeError(
                "this index was cast from float32, which spoils its codebook or centre; load it "
                "again. Cast a model before scripting it, which leaves its indexes as they are"
            )

    def _check_k(self, k: int, queries: Tensor, bytes_each: int) -> None:
        most = (1 << 62) // max(1, self.refine)
        if k < 0:
            raise ValueError(f"k must be at least 0, got {k}")
        if k > most:
            raise ValueError(f"k must be at most {most}, got {k}")
        if not torch.jit.is_scripting() and not torch.compiler.is_compiling():
            count = queries.shape[:-1].numel()
            purpose = f"A search for {k} results of {count} queries"
            check_fits(purpose, count * k * bytes_each, queries.device)

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        if self._needs_fit and not self._fitted:
            raise RuntimeError("this index is not fitted; call fit(x) or load a state dict first")
        check_width(name, shape, self.dim)

    def _check_queries(self, queries: Tensor) -> None:
        self._check_input("queries", list(queries.shape), queries.dtype)
        check_device("queries", queries, self._storage.ends.device)

    def _checked_queries(self, queries: Tensor, k: int) -> Tensor:
        self._check_intact()
        if not torch.jit.is_tracing():  # a trace would warn about each size that is compared
            self._check_queries(queries)
            if k < 0 or k > 4096:
                self._check_k(k, queries, 20)  # a score, a row and an id
        return self._for_ops("queries", queries)

    # Vectors on their way in.

    def _for_ops(self, name: str, x: Tensor) -> Tensor:
        return as_floats(name, x)

    def _prepared(self, x: Tensor) -> Tensor:
        return unit(x) if self._metric == "cosine" else x

    def _placed(self, x: Tensor) -> Tensor:
        rotation = self.rotation
        return x if rotation is None else rotated(x, rotation)

    def _rows_for(self, x: Tensor, first_row: int) -> tuple[Tensor, dict[str, Tensor]]:
        x = finite_floats(x, first_row) if x.is_floating_point() else self._for_ops("x", x)
        x = self._prepared(x)
        residuals = self._placed(x)
        if self._has_lists:
            if self._stores_residuals:
                lists, residuals = torch.ops.torchpq._residuals(residuals, self.centroids)
            else:
                lists = _nearest(residuals, self.centroids)
        else:
            lists = x.new_zeros([x.size(0)], dtype=torch.int32)
        columns = self._encode(residuals)
        for column in columns.values():
            bad = first_bad_row(column) if column.dtype == torch.float16 else -1
            if bad >= 0:
                raise ValueError(
                    f"row {first_row + bad} of x overflows float16, in which this index stores "
                    "vectors; scale the data below 65504"
                )
        if self._refines:
            columns.update(encoded_vectors(x, self.vector_center, self.refine_bits))
        return lists, columns

    def _sample_size(self) -> int:
        """The rows that are enough for a fit."""
        for_lists = _fitting.ROWS_PER_CENTROID * self._settings().get("nlist", 0)
        for_codes = _fitting.codebook_rows(self._codewords) if self._stores_residuals else 1
        return max(for_lists, for_codes)

    @torch.no_grad()
    def fit(self: Self, x: Any, *, seed: int = 0, progress: bool | None = None) -> Self:
        """Learns the quantizer from a sample of ``x [N, dim]``, and adds nothing.

        ``x`` is a tensor or a NumPy array on any device. A failed call changes nothing. ``seed``
        fixes the sample and the start; ``progress`` forces or hides the bar.
        """
        self._check_intact()
        self._check_empty()
        rng, nlist, codewords = seeded(seed), self._settings().get("nlist", 0), self._codewords
        purpose = f"for bits={codewords.bit_length() - 1}" if codewords > 1 else "for a fit"
        purpose = f"for nlist={nlist}" if nlist > codewords else purpose
        rows = _fitting.training_rows(x, self.dim, max(nlist, codewords), purpose)
        chosen = _fitting.choose(len(rows), self._sample_size(), rng)
        sample = self._prepared(_fitting.read_sample(rows, chosen, self._device(), progress))
        self._set_fit(**self._learned_from(sample, nlist, rng, progress))
        return self

    def _learned_from(
        self, sample: Tensor, nlist: int, rng: np.random.Generator, progress: bool | None
    ) -> dict[str, Tensor | None]:
        x = _fitting.subset(sample, _fitting.codebook_rows(self._codewords), rng)
        learned: dict[str, Tensor | None] = {}
        if self._refines:
            learned["vector_center"] = center_near(x.mean(0, dtype=torch.float64), x)
        # All else is learned among the axes that a narrow rotation keeps.
        axes = _fitting.principal_axes(x)[: self._width] if self._width < self.dim else None
        x, centroids = rotated(x, axes), None
        if nlist:
            coarse = rotated(_fitting.subset(sample, _fitting.ROWS_PER_CENTROID * nlist, rng), axes)
            like = self._parameters.get("codebook")
            centroids = learn_centroids(coarse, nlist, self._metric, like, rng, progress)
            if self._stores_residuals:
                x = torch.ops.torchpq._residuals(x, centroids)[1]
        learned |= self._learn(x, rng, progress)
        rotation = learned.get("rotation")
        if centroids is not None:
            learned["centroids"] = rotated(centroids, rotation)
        if rotation is not None:
            learned["rotation"] = unrotated(rotation, axes)
        return learned

    # Searching.

    def _refinement(self) -> tuple[Tensor, Tensor, Tensor]:
        """An op's vectors, vector_scales and vector_center."""
        values = self._storage.vectors.rows
        # Casting a script to float32 spoils nothing, but widens these.
        if torch.jit.is_scripting() and values.is_floating_point():
            values = values.half()
        return values, self._storage.vector_scales.rows, self.vector_center

    def _op_arguments(
        self, center: Tensor | None, scope: Scope | None, refine: int
    ) -> tuple[OpLists, OpOptions]:
        """``center`` is the one centroid of a flat index."""
        storage = self._storage
        ids = storage.ids.rows
        if self._has_lists:
            asked = None if scope is None else scope.nprobe
            nprobe = self.nprobe if asked is None else asked
            lists: OpLists = ids, self.centroids, storage.starts, storage.ends, nprobe, 0
        else:
            lists = ids, center, None, None, 0, storage.count()
        rotation = self.rotation if self._op_places_queries else None
        second: tuple[Maybe, Maybe, Maybe] = (
            self._refinement() if self._refines else (None, None, None)
        )
        if scope is None:
            if not torch.jit.is_scripting():  # Python would take time to pass the defaults
                return lists, (self._metric, None, rotation, refine, *second)  # type: ignore[return-value]
            no_filter = None, None, None, None, False, False
            return lists, (self._metric, None, rotation, refine, *second, *no_filter)
        # In a script, torch's stable ABI takes the tensors out of a list that an op is given.
        conditions = scope.columns.copy(), scope.values.copy(), scope.tests, scope.exclude
        ways = scope.widens, scope.refines_all
        return lists, (self._metric, scope.mask, rotation, refine, *second, *conditions, *ways)

    def _search(self, queries: Tensor, k: int, scope: Scope | None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            is_ready = (self._fitted or not self._needs_fit) and not self._was_sharded
            is_plain = self._op_places_queries and queries.dtype == torch.float32
            is_plain = is_ready and is_plain and not torch.compiler.is_compiling()
            if is_plain and type(k) is int and 0 <= k <= 4096:
                return self._plain_search(queries, k, scope)
        queries = self._checked_queries(queries, k)
        scores, rows, ids = self._scan(queries, k, scope, self.refine)
        return self._differentiable(scores, rows, queries), ids

    def _plain_search(self, queries: Tensor, k: int, scope: Scope | None) -> tuple[Tensor, Tensor]:
        """The queries go straight to the op, and are looked at only if it refuses them."""
        try:
            scores, rows, ids = self._scan(queries, k, scope, self.refine)
        except RuntimeError as error:
            refusal = error
        else:
            self._check_intact()
            return self._differentiable(scores, rows, queries), ids
        self._check_queries(queries)
        raise refusal

    def _ascends(self) -> bool:
        return self._metric == "l2"

    def _is_tracked(self, queries: Tensor) -> bool:
        """Whether the scores of a search may be differentiated."""
        return is_tracked([queries] if self._refines else self._sources(queries))

    def _differentiable(self, scores: Tensor, rows: Tensor, queries: Tensor) -> Tensor:
        if not (is_tracked(self._sources(queries)) or torch.jit.is_tracing()):
            return scores
        if self._refines:
            return through_refinement(scores, rows, queries, *self._refinement(), self._metric)
        else:
            return self._through_codes(scores, rows, queries)

    # Vectors on their way out.

    def _offsets(self, lists: Tensor) -> Tensor | None:
        """What the rows of these lists have lost."""
        if self._has_lists:
            return self.centroids[lists] if self._stores_residuals else None
        else:
            return None

    def _coded(self, columns: dict[str, Tensor], lists: Tensor) -> Tensor:
        """The placed vectors that the codes in some rows of these lists stand for."""
        vectors, offsets = self._decode(columns), self._offsets(lists)
        return vectors if offsets is None else offsets + vectors

    def _refinement_at(self, rows: Tensor) -> Tensor:
        if self._refines:
            values, scales, center = self._refinement()
            return decoded_vectors(values[rows], scales[rows], center)
        else:
            raise ValueError("refined=True needs the vectors that an index keeps with refine >= 1")

    def _vectors_at(self, rows: Tensor) -> Tensor:
        columns = self._storage.columns()
        codes = {
            name: columns[name][rows] for name in list(columns.keys())[self._first_code_column :]
        }
        return unrotated(self._coded(codes, self._storage.lists_at(rows)), self.rotation)

    @torch.jit.export
    def reconstruct(self, ids: Array, refined: bool = False) -> Tensor:
        """The vectors ``[..., dim]`` that the codes of ``ids`` stand for; zeros for id -1.

        They are differentiable in the codebook, and of unit length for the cosine. ``refined``
        gives those that the index refines by instead; without it, a ``HammingIndex`` returns its
        binary codes. An absent id raises.
        """
        self._check_intact()
        rows, has_padding = self._rows_and_padding(ids)
        vectors = self._prepared(self._refinement_at(rows) if refined else self._vectors_at(rows))
        return vectors.masked_fill((rows < 0).unsqueeze(-1), 0) if has_padding else vectors

    # Loading.

    def _implied_by(self, state: StateReader) -> dict[str, Tensor]:
        """Version 1 neither centred nor scaled the vectors to refine by."""
        if not self._refines or state.integer("format_version", 1) > 1:
            return {}
        ids = state.tensor("ids", torch.int64, [None])
        other = next(state.like(*it) for it in self._learned().items() if it[0] != "vector_center")
        return {
            "vector_scales": ids.new_ones(len(ids), dtype=torch.float32),
            "vector_center": other.new_zeros(self.dim, dtype=torch.float32),
        }

    def _load_contents(self, state: StateReader, assign: bool) -> None:
        super()._load_contents(state, assign)
        if self.ntotal > 0 and self._needs_fit and not self._fitted:
            raise StateError(f"it holds {self.ntotal} rows but is not fitted")

    def _keeps_dtype(self, name: str) -> bool:
        if name == "vector_center":
            return self._refines
        return name == "rotation" or (name == "centroids" and self._has_lists)
