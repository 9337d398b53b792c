"""Compressed vector search as PyTorch ops and layers."""

from torchpq import distributed, nn
from torchpq._build_index.build import build_index
from torchpq._faiss.exporting import to_faiss
from torchpq._faiss.importing import from_faiss
from torchpq._kmeans import kmeans
from torchpq._library import build_info, library_path
from torchpq._ops.attention import pq_attention
from torchpq._ops.codec import (
    adc_scan,
    adc_table,
    pack_codes,
    pq_decode,
    pq_encode,
    sq_decode,
    sq_encode,
    unpack_codes,
)
from torchpq._ops.rowwise import argmax, l2norm, lsh_encode
from torchpq._ops.search import hamming_topk, ivfpq_search, knn, pq_search

__all__ = [
    "adc_scan",
    "adc_table",
    "argmax",
    "build_index",
    "build_info",
    "distributed",
    "from_faiss",
    "hamming_topk",
    "ivfpq_search",
    "kmeans",
    "knn",
    "l2norm",
    "library_path",
    "lsh_encode",
    "nn",
    "pack_codes",
    "pq_attention",
    "pq_decode",
    "pq_encode",
    "pq_search",
    "sq_decode",
    "sq_encode",
    "to_faiss",
    "unpack_codes",
]
