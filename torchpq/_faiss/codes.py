"""Reads the rows of a Faiss index, and what its codes mean."""

import os
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._faiss.bindings import library, name_of, require, tensor_of

HALF_TYPES = {"QT_fp16": torch.float16, "QT_bf16": torch.bfloat16}
_SCALAR_BITS = {
    "QT_4bit": 4,
    "QT_4bit_uniform": 4,
    "QT_6bit": 6,
    "QT_8bit": 8,
    "QT_8bit_uniform": 8,
    "QT_8bit_direct": 8,
    "QT_8bit_direct_signed": 8,
}


def interpreted(index: Any, codes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Bytes ``[N, code_size]`` as product codes and their codebook, or as whole vectors."""
    if hasattr(index, "pq"):
        pq = index.pq
        return codes, tensor_of(pq.centroids).view(pq.M, pq.ksub, pq.dsub)
    if not hasattr(index, "sq"):
        return _viewed(codes, torch.float32), None
    types = vars(library().ScalarQuantizer)
    kind = next(name for name in types if name.startswith("QT_") and types[name] == index.sq.qtype)
    if kind in HALF_TYPES:
        return _viewed(codes, HALF_TYPES[kind]), None
    require(kind in _SCALAR_BITS, index, f"its scalar quantizer is {kind}")
    return codes, _levels(index.sq, _SCALAR_BITS[kind])


def _viewed(codes: Tensor, dtype: torch.dtype) -> Tensor:
    if len(codes) == 0:  # which view refuses
        return torch.empty(0, codes.size(1) // dtype.itemsize, dtype=dtype)
    return codes.view(dtype)


def _levels(quantizer: Any, bits: int) -> Tensor:
    """Each channel has a range of its own, and so is a sub-vector whose codewords are levels."""
    each_level = torch.arange(2**bits).unsqueeze(1).expand(-1, quantizer.d)
    values = quantizer.decode(torch.ops.torchpq.pack_codes(each_level, bits).numpy())
    return torch.from_numpy(values).T.unsqueeze(-1).contiguous()


def flat_codes(index: Any) -> Tensor:
    codes = tensor_of(index.codes)
    if isinstance(index, library().IndexFastScan):
        return torch.from_numpy(_unpacked(codes.numpy(), index.ntotal, index.get_CodePacker()))
    return codes.view(index.ntotal, index.code_size)


def listed_codes(index: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, ids and list numbers of all rows."""
    from faiss.contrib.inspect_tools import get_invlist

    faiss = library()
    require(index.invlists is not None, index, "it was saved or read without its lists")
    stored = faiss.downcast_InvertedLists(index.invlists)
    if name_of(stored) == "OnDiskInvertedLists" and stored.filename and stored.totsize > 0:
        # Faiss maps this file unchecked, and reading past its end kills the process.
        is_whole = os.path.getsize(stored.filename) >= stored.totsize
        require(is_whole, index, f"the file of its lists, {stored.filename!r}, is cut short")
    ids, codes = zip(*(get_invlist(stored, i) for i in range(index.nlist)), strict=True)
    sizes = [len(part) for part in ids]
    if isinstance(index, faiss.IndexIVFFastScan):
        packer = index.get_CodePacker()
        codes = tuple(_unpacked(*part, packer) for part in zip(codes, sizes, strict=True))
    lists = torch.repeat_interleave(torch.tensor(sizes))
    return torch.from_numpy(np.concatenate(codes)), torch.from_numpy(np.concatenate(ids)), lists


def _unpacked(packed: np.ndarray, count: int, packer: Any) -> np.ndarray:
    """FastScan interleaves the rows of a block. Its ``reconstruct`` is no way to them: in Faiss
    1.16 that crashes on an inverted index that was read from a file."""
    pointer, blocks = library().swig_ptr, packed.reshape(-1, packer.block_size)
    codes = np.zeros((len(blocks), packer.nvec, packer.code_size), np.uint8)
    for block, rows in zip(blocks, codes, strict=True):
        packer.unpack_all(pointer(block), pointer(rows))
    return codes.reshape(-1, packer.code_size)[:count]


def hashed_codes(index: Any) -> tuple[Tensor, Tensor]:
    """The codes and ids of an ``IndexBinaryHash``, whose buckets Python sees only serialized."""
    data = library().serialize_index_binary(index)
    # Its class, d, code_size, ntotal, is_trained, metric, b, nflip, buckets, and bits of a size.
    at = struct.calcsize("<4siiq?iiiqi")
    arrays = []  # each after its length: the buckets' keys, then every bucket's ids and codes
    for itemsize in [1] + [8, 1] * index.hashtable_size():
        size = itemsize * struct.unpack_from("<q", data, at)[0]
        arrays.append(data[at + 8 : at + 8 + size])
        at += 8 + size
    ids, codes = (np.concatenate([data[:0], *arrays[first::2]]) for first in (1, 2))
    return torch.from_numpy(codes.reshape(-1, index.code_size)), torch.from_numpy(ids.view("<i8"))
