"""Small Faiss indexes and their data. A test module that imports this is skipped without Faiss."""

import numpy as np
import pytest

faiss = pytest.importorskip("faiss")
L2, IP = faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT
DIM, ROWS = 16, 1500
RNG = np.random.default_rng(0)
X, QUERIES = (RNG.standard_normal((n, DIM), dtype=np.float32) for n in (ROWS, 30))
IDS = RNG.permutation(10 * ROWS)[:ROWS] + 2**40


def trained(description, metric=L2, x=X):
    index = faiss.index_factory(DIM, description, metric)
    layer = index
    while hasattr(layer, "index") or hasattr(layer, "base_index"):
        for step in range(layer.chain.size() if hasattr(layer, "chain") else 0):
            transform = faiss.downcast_VectorTransform(layer.chain.at(step))
            if isinstance(transform, faiss.OPQMatrix):
                transform.niter, transform.niter_pq_0 = 2, 2  # Its defaults take seconds.
        layer = faiss.downcast_index(layer.index if hasattr(layer, "index") else layer.base_index)
    index.train(x)
    return index
