"""Quantizers, indexes and compressed layers, as ordinary PyTorch modules."""

from torchpq.nn._indexes.kinds.hamming import HammingIndex
from torchpq.nn._indexes.kinds.points import FlatIndex, IVFFlatIndex
from torchpq.nn._indexes.kinds.pq import IVFPQIndex, PQIndex
from torchpq.nn._indexes.kinds.scalar import IVFSQIndex, SQIndex
from torchpq.nn._layers.kv_codec import KVCodec
from torchpq.nn._layers.pq_embedding import PQEmbedding
from torchpq.nn._layers.product_quantizer import ProductQuantizer
from torchpq.nn._layers.shortlist_linear import ShortlistLinear
from torchpq.nn._layers.vector_quantizer.layer import VectorQuantizer
from torchpq.nn._state.loading import from_state_dict

__all__ = [
    "FlatIndex",
    "HammingIndex",
    "IVFFlatIndex",
    "IVFPQIndex",
    "IVFSQIndex",
    "KVCodec",
    "PQEmbedding",
    "PQIndex",
    "ProductQuantizer",
    "SQIndex",
    "ShortlistLinear",
    "VectorQuantizer",
    "from_state_dict",
]
