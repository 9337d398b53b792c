"""Builds a module from a Faiss index."""

import os
from typing import Any

import torch
from torch import Tensor

from torchpq._faiss.bindings import downcast, library, name_of, refusal, require
from torchpq._faiss.contents import Contents
from torchpq._faiss.files import read_file
from torchpq._faiss.reading import contents_of
from torchpq._faiss.transforms import scoring_reconstructions
from torchpq._inputs import chunk_rows, first_bad_row
from torchpq.nn import FlatIndex, HammingIndex, IVFFlatIndex, IVFPQIndex, PQIndex
from torchpq.nn._fitting import codebook_rows
from torchpq.nn._indexes.refinement import center_near, encoded_vectors

Converted = FlatIndex | IVFFlatIndex | PQIndex | IVFPQIndex | HammingIndex


def from_faiss(
    index_or_path: Any = None, *, bit_order: str = "big", index: Any = None
) -> Converted:
    """A copy, on the CPU, of a Faiss index or of the one in a file.

    With all lists probed it finds the neighbours among Faiss's reconstructions. Ids and ``nprobe``
    carry over. docs/faiss.md lists what converts; anything else raises.

    Args:
        index_or_path: A Faiss index, or the path of a file from ``faiss.write_index``.
        bit_order: For a binary index, how float vectors were packed into its codes: ``"big"`` by
            ``numpy.packbits``, ``"little"`` by ``faiss.real_to_binary``.
        index: Another name for the first argument.
    """
    faiss = library()
    if index is not None and index_or_path is not None:
        raise TypeError("from_faiss takes index_or_path or index, not both")
    index = index_or_path if index is None else index
    if isinstance(index, str | os.PathLike):
        index = read_file(index)
    if not isinstance(index, faiss.Index | faiss.IndexBinary):
        raise TypeError(f"index_or_path must be a Faiss index or a path, got {name_of(index)}")
    if bit_order != "big" and not isinstance(index, faiss.IndexBinary):
        got = name_of(downcast(index))
        raise ValueError(f"bit_order={bit_order!r} is for binary indexes, not for {got}")

    with torch.device("cpu"):
        contents = scoring_reconstructions(contents_of(index))
        _check_finite(contents, downcast(index))
        module: Converted
        if contents.metric == "hamming":
            module = HammingIndex(contents.dim, bit_order=bit_order)
            columns = {"codes": contents.rows}
        elif contents.codebook is None:
            module, columns = _for_points(contents), {"points": contents.rows}
        else:
            module = _for_codes(contents, contents.codebook)
            columns = {"codes": contents.rows} | _refinement_columns(module, contents.refinement)
        module._add_encoded(columns, contents.ids, contents.lists)
    return module


def _check_finite(contents: Contents, index: Any) -> None:
    for name in ("codebook", "centroids"):
        learned = getattr(contents, name)
        require(learned is None or learned.isfinite().all(), index, f"NaN or inf is in its {name}")
    for vectors in (contents.rows, contents.refinement):
        bad = first_bad_row(vectors) if vectors is not None and vectors.is_floating_point() else -1
        if bad >= 0:
            raise refusal(index, f"the vector of id {int(contents.ids[bad])} is not finite")


def _for_points(contents: Contents) -> FlatIndex | IVFFlatIndex:
    options: dict[str, Any] = {"metric": contents.metric, "dtype": contents.rows.dtype}
    if contents.centroids is None:
        return FlatIndex(contents.dim, **options)
    module = IVFFlatIndex(contents.dim, len(contents.centroids), nprobe=contents.nprobe, **options)
    module._set_fit(centroids=contents.centroids)
    return module


def _for_codes(contents: Contents, codebook: Tensor) -> PQIndex | IVFPQIndex:
    m, codewords, dsub = codebook.shape
    bits, centroids = codewords.bit_length() - 1, contents.centroids
    options: dict[str, Any] = {"metric": contents.metric, "refine": contents.refine}
    if contents.rotation is not None:
        options |= {"rotate": True} if m * dsub == contents.dim else {"rotate_to": m * dsub}
    module: PQIndex | IVFPQIndex
    if centroids is None:
        module = PQIndex(contents.dim, m, bits, **options)
    else:
        nlist = len(centroids)
        module = IVFPQIndex(contents.dim, nlist, m, bits, nprobe=contents.nprobe, **options)
    module._set_fit(codebook=codebook, centroids=centroids, rotation=contents.rotation)
    return module


def _refinement_columns(module: PQIndex | IVFPQIndex, vectors: Tensor | None) -> dict[str, Tensor]:
    """Also sets the module's centre."""
    if vectors is None:
        return {}
    sample = vectors[:: 1 + len(vectors) // codebook_rows(1)]
    # Vectors that float16 holds exactly stay exact only about the origin.
    if not torch.equal(sample.half().float(), sample):
        module._set_fit(vector_center=center_near(sample.mean(0, dtype=torch.float64), sample))
    parts = [
        encoded_vectors(part, module.vector_center, module.refine_bits)
        for part in vectors.split(chunk_rows(module.dim, vectors.device))
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
