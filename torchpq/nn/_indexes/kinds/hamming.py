"""A flat index of binary codes."""

from typing import Annotated, Any

import torch
from torch import Tensor

from torchpq._arguments import as_array, as_floats, check_width, dtype_of
from torchpq._inputs import chunks, finite_floats
from torchpq._kmeans import seeded
from torchpq.nn._fitting import random_rotation, training_rows
from torchpq.nn._geometry import rotated
from torchpq.nn._indexes.filters import Scope
from torchpq.nn._indexes.members import Member
from torchpq.nn._indexes.refinement import center_near
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.module import public
from torchpq.nn._state.settings import BitOrder, Fields, Refine, RefineBits, Results, Size, integer


@public
class HammingIndex(VectorIndex):
    """Stores sign bits and ranks by the number of bits that differ, as int32.

    Float vectors ``[..., dim]`` are hashed. uint8 codes ``[..., ceil(hash_bits / 8)]``, such as
    sentence-transformers' ``ubinary`` embeddings, are taken as they are.

    Args:
        dim: The width of the float vectors, or the number of bits in a code.
        hash_bits: The number of bits to keep. Other than ``dim``, they follow a random rotation.
        k: The number of results, unless a call names another.
        refine: Also store the vectors, and re-rank the nearest ``refine * k`` by them. Scores are
            then float32 inner products, descending.
        refine_bits: 16 or 8, for each dimension of those vectors.
        fields: The name and dtype, int64 or float32, of each value to store with a vector.
        bit_order: Where in a byte the first of its eight signs goes: ``"big"`` as in
            ``numpy.packbits``, or ``"little"`` as in Faiss's ``real_to_binary``.
    """

    __constants__ = [*VectorIndex.__constants__, "bit_order"]  # noqa: RUF012
    hash_bits: int
    bit_order: str
    center = Member()

    def __init__(
        self,
        dim: Size,
        *,
        hash_bits: Annotated[int | None, integer(1)] = None,
        k: Results = 10,
        refine: Refine = 0,
        refine_bits: RefineBits = 16,
        fields: Fields = None,
        bit_order: BitOrder = "big",
    ) -> None:
        hash_bits = dim if hash_bits is None else hash_bits
        super().__init__(locals(), needs_fit=False)
        self.register_buffer("center", torch.zeros(self.dim, dtype=torch.float32))
        self.rotation, self._op_places_queries = self._rotation_for(0), False
        self._code_bytes = (self.hash_bits + 7) // 8
        self._storage.declare("codes", torch.uint8, self._code_bytes)

    def _rotation_for(self, seed: int) -> Tensor | None:
        if self.hash_bits == self.dim:
            return None
        return random_rotation(self.hash_bits, self.dim, seeded(seed), self._device())

    @torch.no_grad()
    def fit(self, x: Any, *, seed: int = 0, progress: bool | None = None) -> "HammingIndex":
        """Learns the mean of ``x [N, dim]``, which is subtracted before signs are taken.

        It may be skipped, and learns nothing from uint8 codes. ``seed`` redraws the rotation.
        ``progress`` is as for the other indexes.
        """
        self._check_empty()
        x = as_array("x", x)
        if dtype_of(x) in (torch.uint8, torch.int8) and x.shape[-1:] == (self._code_bytes,):
            self._check_input("x", list(x.shape), dtype_of(x))
            return self
        rows = training_rows(x, self.dim, 1, "for a mean")
        total = torch.zeros(self.dim, dtype=torch.float64, device=self._device())
        for start, chunk in chunks(rows, total.device, "reading", progress):
            total += finite_floats(chunk, start).sum(0, dtype=torch.float64)
        mean = total / len(rows)
        vector_center = center_near(mean, chunk.float()) if self._refines else None
        self._set_fit(center=mean, rotation=self._rotation_for(seed), vector_center=vector_center)
        return self

    def _check_input(self, name: str, shape: list[int], dtype: torch.dtype) -> None:
        if dtype == torch.int8:
            raise TypeError(
                f"{name} must be float vectors or uint8 codes, got int8; convert "
                f'sentence-transformers\' signed "binary" codes with ({name}.short() + 128).byte()'
            )
        if dtype != torch.uint8:
            check_width(name, shape, self.dim)
        elif self.refine > 0:
            raise TypeError(f"{name} must be float vectors, which refine re-ranks by, got uint8")
        else:
            check_width(f"{name}, being uint8 codes and not floats,", shape, self._code_bytes)

    def _for_ops(self, name: str, x: Tensor) -> Tensor:
        return x if x.dtype == torch.uint8 else as_floats(name, x)

    def _placed(self, x: Tensor) -> Tensor:
        return x if x.dtype == torch.uint8 else rotated(x - self.center, self.rotation)

    def _keeps_dtype(self, name: str) -> bool:
        return name == "center" or super()._keeps_dtype(name)

    def _encode(self, x: Tensor) -> dict[str, Tensor]:
        if x.dtype == torch.uint8:
            return {"codes": x}
        x = x.detach()
        if self.bit_order == "little":
            x = torch.nn.functional.pad(x, [0, 8 * self._code_bytes - self.hash_bits])
            x = x.unflatten(-1, [self._code_bytes, 8]).flip(-1).flatten(-2)
        return {"codes": torch.ops.torchpq.lsh_encode(x)}

    def _scan(
        self, queries: Tensor, k: int, scope: Scope | None, refine: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        codes = self._encode(self._placed(queries))["codes"], self._storage.codes.rows
        lists, options = self._op_arguments(None, scope, refine)
        return torch.ops.torchpq._search_bits(queries, *codes, *lists, k, *options)

    def _count(self, queries: Tensor, thresholds: Tensor, scope: Scope) -> Tensor:
        codes = self._encode(self._placed(queries))["codes"], self._storage.codes.rows
        lists, options = self._op_arguments(None, scope, 0)
        return torch.ops.torchpq._count_bits(queries, *codes, *lists, thresholds, *options)

    def _ascends(self) -> bool:
        return not self._refines

    def _vectors_at(self, rows: Tensor) -> Tensor:
        return self._storage.codes.rows[rows]
