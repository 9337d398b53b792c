"""Quantizers, indexes and compressed layers, as ordinary PyTorch modules."""

from torchpq.nn._hamming_index import HammingIndex
from torchpq.nn._ivfpq_index import IVFPQIndex
from torchpq.nn._loading import from_state_dict
from torchpq.nn._pq_embedding import PQEmbedding
from torchpq.nn._pq_index import PQIndex
from torchpq.nn._product_quantizer import ProductQuantizer
from torchpq.nn._shortlist_linear import ShortlistLinear

__all__ = [
    "HammingIndex",
    "IVFPQIndex",
    "PQEmbedding",
    "PQIndex",
    "ProductQuantizer",
    "ShortlistLinear",
    "from_state_dict",
]
