"""A flat index of binary codes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchpq._inputs import (
    as_array,
    as_floats,
    check_width,
    checked_int,
    chunks,
    dtype_of,
    finite_floats,
)
from torchpq._kmeans import seeded
from torchpq.nn._fitting import random_rotation, training_rows
from torchpq.nn._geometry import rotated
from torchpq.nn._index import Index


class HammingIndex(Index):
    """Stores sign bits and ranks by the number of bits that differ, as int32.

    Float vectors ``[..., dim]`` are hashed. uint8 codes ``[..., ceil(hash_bits / 8)]``, such as
    sentence-transformers' ``ubinary`` embeddings, are taken as they are.

    Args:
        dim: The width of the float vectors, or the number of bits in a code.
        hash_bits: The number of bits to keep. Other than ``dim``, they follow a random rotation.
        k: The number of results, unless a call names another.
        refine: Also store float16 vectors, and re-rank the nearest ``refine * k`` by them. Scores
            are then float32 inner products, descending.
    """

    if TYPE_CHECKING:
        center: Tensor
        rotation: Tensor | None

    def __init__(
        self, dim: int, *, hash_bits: int | None = None, k: int = 10, refine: int = 0
    ) -> None:
        dim = checked_int("dim", dim, 1)
        hash_bits = dim if hash_bits is None else checked_int("hash_bits", hash_bits, 1)
        super().__init__(dim, 1, (hash_bits + 7) // 8, "ip", k, refine)
        self.hash_bits = hash_bits
        self.register_buffer("center", torch.zeros(dim, dtype=torch.float32))
        self.register_buffer("rotation", self._rotation_for(0))

    def _rotation_for(self, seed: int) -> Tensor | None:
        if self.hash_bits == self.dim:
            return None
        return random_rotation(self.hash_bits, self.dim, seeded(seed), self.center.device)

    @torch.no_grad()
    def fit(self, x: Any, *, seed: int = 0, progress: bool | None = None) -> "HammingIndex":
        """Learns the mean of ``x [N, dim]``, which is subtracted before signs are taken.

        It may be skipped, and learns nothing from uint8 codes. ``seed`` redraws the rotation.
        """
        self._check_empty()
        x = as_array("x", x)
        if dtype_of(x) in (torch.uint8, torch.int8) and x.shape[-1:] == self._codes.shape[1:]:
            self._check_input("x", list(x.shape), dtype_of(x))
            return self
        rows = training_rows(x, self.dim, 1, "for a mean")
        total = torch.zeros_like(self.center, dtype=torch.float64)
        for start, chunk in chunks(rows, total.device, "reading", progress):
            total += finite_floats(chunk, start).sum(0, dtype=torch.float64)
        self._set_fit(center=total / len(rows), rotation=self._rotation_for(seed))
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
            check_width(f"{name}, being uint8 codes and not floats,", shape, self._codes.size(1))

    def _hashed(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return x
        return torch.ops.torchpq.lsh_encode(rotated(x.detach() - self.center, self.rotation))

    def _prepared(self, queries: Tensor) -> Tensor:
        return queries if queries.dtype == torch.uint8 else as_floats("queries", queries)

    def _encode(self, x: Tensor, first_row: int) -> tuple[Tensor, Tensor, Tensor]:
        if x.dtype != torch.uint8:
            x = finite_floats(x, first_row)
        lists = x.new_zeros([x.size(0)], dtype=torch.int32)
        return lists, self._hashed(x), self._to_refine_by(x, first_row)

    def _scan(self, queries: Tensor, k: int, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        codes, mask = self._filled(mask)
        scores, rows = torch.ops.torchpq.hamming_topk(self._hashed(queries), codes, k, True, mask)
        return scores, rows, self._ids.take(rows)
