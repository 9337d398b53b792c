"""The classes and settings that ``build_index`` chooses among."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchpq import nn
from torchpq.nn._fitting import ROWS_PER_CENTROID, codebook_rows
from torchpq.nn._indexes.vector_index import VectorIndex
from torchpq.nn._state.settings import Fields

Codes = Literal["float32", "float16", "scalar", "product"]


@dataclass(frozen=True)
class Layout:
    """All that is fixed once an index is built. ``nlist=0`` is a flat index."""

    dim: int
    codes: Codes
    bits: int
    m: int = 0  # of product codes
    rotate_to: int | None = None
    refines: bool = False
    nlist: int = 0

    @property
    def scanned_bytes(self) -> int:
        scale = 4 if self.codes == "scalar" else 0
        return ((self.m or self.dim) * self.bits + 7) // 8 + scale

    @property
    def bytes_per_vector(self) -> int:
        return self.scanned_bytes + (2 * self.dim + 4 if self.refines else 0)

    @property
    def training_rows(self) -> int:
        """All that a fit can use."""
        return max(ROWS_PER_CENTROID * self.nlist, codebook_rows(256))

    def empty(self, metric: str, k: int, fields: Fields = None) -> VectorIndex:
        settings: dict[str, Any] = {"dim": self.dim, "metric": metric, "k": k, "fields": fields}
        if self.nlist:
            settings["nlist"] = self.nlist
        if self.codes == "scalar":
            scalar = nn.IVFSQIndex if self.nlist else nn.SQIndex
            return scalar(bits=self.bits, refine=int(self.refines), **settings)
        if self.codes == "product":
            product = nn.IVFPQIndex if self.nlist else nn.PQIndex
            return product(m=self.m, bits=self.bits, rotate_to=self.rotate_to, **settings)
        whole = nn.IVFFlatIndex if self.nlist else nn.FlatIndex
        return whole(dtype=getattr(torch, self.codes), **settings)


def exact(dim: int) -> Layout:
    return Layout(dim, "float32", 32)


def flat_layouts(dim: int, rows: int, limit: float, fits_half: bool) -> list[Layout]:
    """One for each kind of code that is worth trying within ``limit`` bytes a vector."""
    layouts = [Layout(dim, "scalar", 8), Layout(dim, "scalar", 8, refines=True), exact(dim)]
    if fits_half:
        layouts.append(Layout(dim, "float16", 16))
    # Smaller codes are no faster for a batch, so only a limit calls for them.
    if limit < layouts[0].bytes_per_vector:
        layouts += [Layout(dim, "scalar", 4), *_product_layouts(dim, rows, int(limit))]
    return [layout for layout in dict.fromkeys(layouts) if layout.bytes_per_vector <= limit]


def _product_layouts(dim: int, rows: int, limit: int) -> list[Layout]:
    bits = min(8, rows.bit_length() - 1)  # a fit needs a row for each codeword
    if bits == 0:
        return []
    most = min(dim, 8 * limit // bits)
    divisor = next(m for m in range(most, 0, -1) if dim % m == 0)
    layouts = [
        Layout(dim, "product", bits, divisor),
        Layout(dim, "product", bits, most, rotate_to=dim + -dim % most),
    ]
    if 8 * limit // dim > 4:  # between the two sizes of scalar codes
        layouts.append(Layout(dim, "product", min(bits, 8 * limit // dim), dim))
    return layouts
