"""Learns codebooks, coarse centroids and rotations from a sample of the user's vectors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq._arguments import Array, as_array, check_width, checked_weights
from torchpq._inputs import chunks, finite_floats
from torchpq._kmeans import Lloyd, looked_up, seeded
from torchpq._progress import tracked
from torchpq.nn._geometry import rotated

# More rows than this for each centroid cost time and gain next to nothing.
ROWS_PER_CENTROID = 256
CODEBOOK_ITERATIONS = 25
ROTATION_ITERATIONS = 12


def codebook_shape(
    name: str, dim: int, m: int, bits: int, remedy: str = ""
) -> tuple[int, int, int]:
    """``[M, K, dsub]`` for vectors whose width is the argument called ``name``."""
    if dim % m != 0:
        first = min(m, dim)
        nearby = (count for step in range(first) for count in (first + step, first - step))
        nearest = next(count for count in nearby if dim % count == 0)
        raise ValueError(
            f"m must divide {name}={dim}, got {m}; the nearest valid m is {nearest}{remedy}"
        )
    return m, 2**bits, dim // m


def identity(rows: int, columns: int) -> Tensor:
    """Not ``torch.eye``, which on the meta device spends seconds on imports."""
    return torch.zeros(rows, columns, dtype=torch.float32).fill_diagonal_(1)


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
        return torch.arange(total, device="cpu")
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


def learn_codebook(
    x: Tensor,
    shape: torch.Size,
    rotate: bool,
    rng: np.random.Generator,
    progress: bool | None,
    weights: Tensor | None = None,
    spread: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """A codebook of ``shape`` for ``x @ rotation.T``, and that rotation if one is wanted.

    ``spread`` lowers the mean error by serving outliers better. It costs an index recall, since
    neighbours are hardest to tell apart where the data is dense.
    """
    m, codewords, dsub = shape
    rotation, start = None, None
    if rotate:
        rotation, start = _learn_rotation(x, m, dsub, min(codewords, 256), rng, progress)
    lloyd = Lloyd(rotated(x, rotation), m, rng, weights)
    if start is None or start.shape != shape or weights is not None:
        start = lloyd.spread_start(codewords) if spread else lloyd.uniform_start(codewords)
    return lloyd.improve(start, CODEBOOK_ITERATIONS, "codebook", progress), rotation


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
        chosen, leading = torch.arange(len(rows), device="cpu"), tuple(np.shape(x)[:-1])
        shapes = [leading, (*leading, m), (len(rows),), (len(rows), m)]
        weights = checked_weights(weights, shapes, like.device).reshape(len(rows), -1)
    sample = read_sample(rows, chosen, like.device, progress)
    return learn_codebook(sample, like.shape, rotate, rng, progress, weights, spread=True)


def random_rotation(
    rows: int, width: int, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """Float32 ``[rows, width]`` with orthonormal rows, or columns if those are fewer."""
    if device.type == "meta":
        return torch.empty(rows, width, dtype=torch.float32, device=device)
    tall = torch.from_numpy(rng.standard_normal((max(rows, width), min(rows, width))))
    frame = torch.linalg.qr(tall).Q
    return (frame if rows >= width else frame.T).to(device, torch.float32).contiguous()


def _products(a: Tensor, b: Tensor) -> Tensor:
    """``a.T @ b`` as float64 on the CPU. The sums are float32, which is fast on every GPU."""
    size = float(b.abs().max()) or 1.0  # keeps them in range
    return rotated(a.T, b.T / size).cpu().double() * size


def principal_axes(x: Tensor) -> Tensor:
    """Orthonormal rows, from the one along which ``x`` is longest. It is not centred."""
    mean = x.mean(0, dtype=torch.float64)
    centred = x - mean.float()  # in float32 sums, a large mean would drown the rest
    moment = _products(centred, centred) / len(x) + torch.outer(mean, mean).cpu()
    return torch.linalg.eigh(moment).eigenvectors.T.flip(0).to(x.device, torch.float32)


def _dealt(m: int, dsub: int, device: torch.device) -> Tensor:
    """The coordinates of a vector, taken back and forth from each of its sub-vectors."""
    places = torch.arange(m * dsub, device=device).view(m, dsub).T.clone()
    places[1::2] = places[1::2].flip(1)
    return places.flatten()


def _learn_rotation(
    x: Tensor, m: int, dsub: int, codewords: int, rng: np.random.Generator, progress: bool | None
) -> tuple[Tensor, Tensor]:
    """OPQ's rotation and codebook. It alternates k-means with the best orthogonal fit to it.

    Rows of the rotation beyond the width of ``x`` stay zero, and so do their entries of every
    codeword. So no decoded vector has a part that rotating back would lose.
    """
    x = subset(x, codebook_rows(codewords), rng)
    mean = x.mean(0, dtype=torch.float64).float()
    x, used = x - mean, _dealt(m, dsub, x.device)[: x.size(1)]

    def padded(axes: Tensor, rows: Tensor) -> Tensor:
        return x.new_zeros(m * dsub, len(axes)).index_copy_(0, rows, axes.to(x))

    def quantized(rotation: Tensor, codebook: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        lloyd = Lloyd(rotated(x, rotation), m, rng)
        codebook = lloyd.improve(
            lloyd.uniform_start(codewords) if codebook is None else codebook, 2
        )
        return codebook, looked_up(codebook, lloyd.assign(codebook)), lloyd.x

    # The alternation stays near its start. Learned embeddings do best from their principal axes;
    # data whose neighbouring channels belong together, such as SIFT, from no rotation.
    unmoved = torch.eye(len(used), device=x.device)
    starts = padded(unmoved, used.sort().values), padded(principal_axes(x), used)
    trials = (quantized(start, None) for start in starts)
    codebook, decoded = min(trials, key=lambda it: float((it[1] - it[2]).double().norm()))[:2]
    for _ in tracked(range(ROTATION_ITERATIONS), "rotation", progress):
        factors = torch.linalg.svd(_products(decoded, x)[used.cpu()])
        rotation = padded(factors.U @ factors.Vh, used)
        codebook, decoded = quantized(rotation, codebook)[:2]
    return rotation, codebook + rotated(mean, rotation).view(m, 1, -1)
