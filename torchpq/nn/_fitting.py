"""Learns codebooks, coarse centroids and rotations from a sample of the user's vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._inputs import Array, as_array, check_width, checked_weights, chunks, finite_floats
from torchpq._kmeans import Lloyd, looked_up, seeded
from torchpq._progress import tracked
from torchpq.nn._geometry import rotated

# More rows than this for each centroid cost time and gain next to nothing.
ROWS_PER_CENTROID = 256
COARSE_ITERATIONS = 10
CODEBOOK_ITERATIONS = 25
ROTATION_ITERATIONS = 40


def training_rows(x: Any, dim: int, needed: int, purpose: str) -> Array:
    """``x`` as ``[N, dim]``, still where it was."""
    rows = as_array("x", x)
    check_width("x", list(rows.shape), dim)
    rows = rows.reshape(-1, dim)
    if len(rows) < needed:
        raise ValueError(f"fit needs at least {needed} rows {purpose}, but x has {len(rows)}")
    return rows


def codebook_rows(codewords: int) -> int:
    """The rows that a codebook learns from. A small one is cheap, and gets as many as 8 bits do."""
    return ROWS_PER_CENTROID * max(codewords, 256)


def choose(total: int, count: int, rng: np.random.Generator) -> Tensor:
    """At most ``count`` of ``total`` rows, ascending."""
    if total <= count:
        return torch.arange(total)
    return torch.from_numpy(np.sort(rng.choice(total, count, replace=False, shuffle=False)))


def subset(x: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    return x if len(x) <= count else x.index_select(0, choose(len(x), count, rng).to(x.device))


def read_sample(x: Array, chosen: Tensor, device: torch.device, progress: bool | None) -> Tensor:
    """Checks every row of ``x`` and returns the ascending ``chosen`` ones, in float32."""
    parts = []
    for start, chunk in chunks(x, device, "reading", progress):
        chunk = finite_floats(chunk, start)
        first, last = np.searchsorted(chosen.numpy(), [start, start + len(chunk)])
        if last - first < len(chunk):
            chunk = chunk.index_select(0, (chosen[first:last] - start).to(device))
        parts.append(chunk.float())
    return torch.cat(parts)


def learn_centroids(
    x: Tensor, count: int, rng: np.random.Generator, progress: bool | None
) -> Tensor:
    lloyd = Lloyd(x, 1, rng)
    return lloyd.improve(lloyd.start(count), COARSE_ITERATIONS, "centroids", progress)[0]


def learn_codebook(
    x: Tensor,
    shape: torch.Size,
    rotate: bool,
    rng: np.random.Generator,
    progress: bool | None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A codebook of ``shape`` for ``x @ rotation.T``, and that rotation if one is wanted."""
    m, codewords, _ = shape
    rotation = _learn_rotation(x, m, min(codewords, 256), rng, progress) if rotate else None
    lloyd = Lloyd(rotated(x, rotation), m, rng, weights)
    codebook = lloyd.improve(lloyd.start(codewords), CODEBOOK_ITERATIONS, "codebook", progress)
    return codebook, rotation


def learn_quantizer(
    x: Any, like: Tensor, rotate: bool, weights: Any, seed: int, progress: bool | None
) -> tuple[Tensor, Tensor | None]:
    """:func:`learn_codebook` from a user's arguments, with the shape and device of ``like``."""
    (m, codewords, dsub), rng = like.shape, seeded(seed)
    purpose = f"for bits={codewords.bit_length() - 1}"
    rows = training_rows(x, m * dsub, codewords, purpose)
    if weights is None:
        chosen = choose(len(rows), codebook_rows(codewords), rng)
    else:
        # A few rows may carry most of the weight, so none is left out.
        chosen, leading = torch.arange(len(rows)), tuple(np.shape(x)[:-1])
        shapes = [leading, (*leading, m), (len(rows),), (len(rows), m)]
        weights = checked_weights(weights, shapes, like.device).reshape(len(rows), -1)
    sample = read_sample(rows, chosen, like.device, progress)
    return learn_codebook(sample, like.shape, rotate, rng, progress, weights)


def random_rotation(
    rows: int, width: int, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """Float32 ``[rows, width]`` with orthonormal rows, or columns if those are fewer."""
    if device.type == "meta":
        return torch.empty(rows, width, dtype=torch.float32, device=device)
    tall = torch.from_numpy(rng.standard_normal((max(rows, width), min(rows, width))))
    frame = torch.linalg.qr(tall).Q
    return (frame if rows >= width else frame.T).to(device, torch.float32).contiguous()


def _learn_rotation(
    x: Tensor, m: int, codewords: int, rng: np.random.Generator, progress: bool | None
) -> Tensor:
    """Optimized product quantization: alternates k-means with the best orthogonal fit to it."""
    x = subset(x, codebook_rows(codewords), rng).double()
    x = x - x.mean(0)
    rotation = random_rotation(x.size(1), x.size(1), rng, x.device)
    codebook = None
    for _ in tracked(range(ROTATION_ITERATIONS), "rotation", progress):
        lloyd = Lloyd(rotated(x, rotation), m, rng)
        codebook = lloyd.improve(lloyd.start(codewords) if codebook is None else codebook, 2)
        decoded = looked_up(codebook, lloyd.assign(codebook))
        left, _, right = torch.linalg.svd((decoded.double().T @ x).cpu())
        rotation = (left @ right).to(x.device)
    return rotation.float()
