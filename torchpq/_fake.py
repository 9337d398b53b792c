"""The shape and dtype of each op's outputs, for compilers. The real kernels check the arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def _rows(like: Tensor, *tail: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*like.shape[:-1], *tail), dtype=dtype)


def _packed(like: Tensor, bits: int) -> Tensor:
    return _rows(like, (bits + 7) // 8, dtype=torch.uint8)


def _top_k(queries: Tensor, k: int, dtype: torch.dtype = torch.float32) -> Pair:
    return _rows(queries, k, dtype=dtype), _rows(queries, k, dtype=torch.int64)


def _pq_encode(x: Tensor, codebook: Tensor) -> Tensor:
    # int() fixes a symbolic K, whose logarithm has no symbolic form.
    return _packed(x, codebook.shape[0] * (int(codebook.shape[1]).bit_length() - 1))


def _pq_decode(codes: Tensor, codebook: Tensor) -> Tensor:
    return _rows(codes, codebook.shape[0] * codebook.shape[2], dtype=codebook.dtype)


def _adc_table(queries: Tensor, codebook: Tensor, *_: Any) -> Tensor:
    return _rows(queries, *codebook.shape[:2], dtype=torch.float32)


def _adc_scan(table: Tensor, codes: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(table.shape[:-3], codes.shape[:-2])
    return table.new_empty((*batch, table.shape[-3], codes.shape[-2]), dtype=torch.float32)


def _centroid_means(x: Tensor, labels: Tensor, k: int, *_: Any) -> Pair:
    m = labels.shape[1]
    means = x.new_empty((m, k, x.shape[1] // m), dtype=torch.float32)
    return means, means.new_empty((m, k))


def _probe_and_search(queries: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    _centroids, _codebook, _codes, _ids, _starts, _ends, _nprobe, k, *_ = others
    scores, rows = _top_k(queries, k)
    return scores, rows, torch.empty_like(rows)


# The dispatcher passes arguments by position and leaves out trailing defaults.
FAKE_KERNELS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "pq_encode": _pq_encode,
    "pq_decode": _pq_decode,
    "pack_codes": lambda indices, bits: _packed(indices, indices.shape[-1] * bits),
    "unpack_codes": lambda codes, m, bits: _rows(codes, m, dtype=torch.int64),
    "adc_table": _adc_table,
    "adc_scan": _adc_scan,
    "pq_search": lambda queries, codebook, codes, k, *_: _top_k(queries, k),
    "ivfpq_search": lambda queries, probes, centroids, codebook, codes, starts, ends, k, *_: _top_k(
        queries, k
    ),
    "knn": lambda queries, points, k, *_: _top_k(queries, k),
    "l2norm": lambda x, *_: _rows(x, dtype=torch.promote_types(x.dtype, torch.float32)),
    "argmax": lambda x: _rows(x, dtype=torch.int64),
    "lsh_encode": lambda x: _packed(x, x.shape[-1]),
    "hamming_topk": lambda queries, codes, k, *_: _top_k(queries, k, torch.int32),
    "_assign": lambda x, codebook: _rows(x, codebook.shape[0], dtype=torch.int32),
    "_centroid_means": _centroid_means,
    "_probe_and_search": _probe_and_search,
}
