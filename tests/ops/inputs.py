"""Seeded inputs: kinds of data that strain a kernel, and layouts that strain its loads."""

import math
from dataclasses import MISSING, dataclass, fields

import pytest
import torch

import reference

KINDS = [
    "normal", "integers", "zeros", "far", "far_integers", "outlier_channels", "outlier_codeword",
    "tiny", "vast", "mixed_magnitudes", "near_ties", "duplicates", "equal_rows", "nan", "inf",
]  # fmt: skip


def integers(*shape, reach=3):
    return torch.randint(-reach, reach + 1, shape).float()


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def shifted(x):
    """The same values, contiguous, one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    """The same values with gaps between them, and the dimensions in reverse order in memory."""
    backwards = x.new_empty(*x.shape[::-1], 2)[..., 1]
    return backwards.permute(*range(x.dim())[::-1]).copy_(x)


def moved(arguments, device):
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]


def spoil(x, value, count):
    x.view(-1)[torch.randint(x.numel(), (count,))] = value


def quantized_data(kind, count, rows, m, bits, dsub):
    """Vectors [count, m * dsub], a codebook, and the codes of `rows` rows, of one of KINDS."""
    ksub = 2**bits
    draw = torch.randn if kind in ("normal", "far") or "outlier" in kind else integers
    vectors, codebook = draw(count, m, dsub), draw(m, ksub, dsub)
    codes = random_bytes(rows, math.ceil(m * bits / 8))  # The padding bits are random too.
    match kind:
        case "normal" | "integers":
            pass
        case "zeros":
            vectors, codebook = vectors * 0, codebook * 0
        case "far" | "far_integers":
            origin = integers(m, dsub, reach=20_000)
            vectors, codebook = vectors + origin, codebook + origin[:, None]
        case "outlier_channels":
            scales = torch.ones(m, dsub)
            spoil(scales, 1000, 2)
            vectors, codebook = vectors * scales, codebook * scales[:, None]
        case "outlier_codeword":
            codebook[0, -1] *= 1e7
            vectors[1::7] *= 1e7
        case "tiny" | "vast":
            scale = 1e-15 if kind == "tiny" else 1e15
            vectors, codebook = (torch.randn_like(x) * scale for x in (vectors, codebook))
        case "mixed_magnitudes":
            vectors = torch.randn_like(vectors) * 10 ** integers(count, 1, 1, reach=15)
            codebook = torch.randn_like(codebook) * 10 ** integers(m, ksub, 1, reach=2)
        case "near_ties":
            # Clusters of about 50 rows, scattered over the corpus. Their rows differ by integers
            # that float32 holds and 16 bits do not, and no common centre brings them near zero.
            poles = integers(m, min(ksub, 16), dsub, reach=10_000)
            spread = ksub // poles.shape[1]
            codebook += poles.repeat_interleave(spread, 1)
            clusters = torch.randint(poles.shape[1], (rows // 50 + 1, m))
            chosen = clusters[torch.randint(len(clusters), (count + rows,))]
            vectors += poles[torch.arange(m), chosen[:count]]
            indices = chosen[count:] * spread + torch.randint(spread, (rows, m))
            codes = reference.pack_codes(indices, bits)
        case "duplicates":
            common = random_bytes(codes.shape[1])
            codes[torch.rand(rows) < 0.1] = common
            vectors[::2] = reference.pq_decode(common, codebook).view(m, dsub)
        case "equal_rows":
            codes[:] = codes[:1].clone()
        case "nan":
            spoil(codebook, math.nan, 3)
            spoil(vectors, math.nan, count // 8)
        case "inf":
            for value in (math.inf, -math.inf):
                spoil(codebook, value, 2)
                spoil(vectors, value, count // 16)
        case _:
            raise ValueError(kind)
    return vectors.flatten(1), codebook, codes


def make_mask(kind, rows):
    match kind:
        case None:
            return None
        case "tail":
            return torch.arange(rows) >= rows - 20
    return torch.rand(rows) < {"none": 0, "few": 0.002, "half": 0.5}[kind]


def make_lists(kind, lists, rows):
    """Starts and ends. Except for "even", lists come in any order, leave gaps and may be empty."""
    if kind == "even":
        edges = torch.arange(lists + 1) * rows // lists
        return edges[:-1], edges[1:]
    shares = torch.rand(lists).double() + 0.01
    if kind == "skewed":
        shares = torch.arange(1, lists + 1).double() ** -2
    edges = torch.cat([torch.zeros(1), shares.cumsum(0) / shares.sum() * rows]).round().long()
    starts, sizes = edges[:-1], edges.diff()
    sizes[1::3] -= sizes[1::3] // 5
    sizes[5::6] = 0
    order = torch.randperm(lists)
    return starts[order], (starts + sizes)[order]


def make_probes(kind, queries, nprobe, lists):
    if kind == "untidy":  # repeats and -1
        return torch.randint(-1 - lists // 4, lists, (queries, nprobe)).clamp(min=-1)
    probes = torch.rand(queries, lists).argsort(1)[:, :nprobe].contiguous()
    return probes[:1].repeat(queries, 1) if kind == "same" else probes


@dataclass(frozen=True)
class Case:
    """Sizes of one test. Its id names the fields without a default, and the others if changed."""

    def __str__(self):
        changed = [f for f in fields(self) if f.default is MISSING or self[f.name] != f.default]
        return "-".join(f"{f.name}:{self[f.name]}".replace("torch.", "") for f in changed)

    def __getitem__(self, name):
        return getattr(self, name)


def cases(values):
    return pytest.mark.parametrize("case", values, ids=str)


METRICS = ["l2", "ip", "cosine"]  # of an index
every_metric = pytest.mark.parametrize("metric", METRICS)
both_metrics = pytest.mark.parametrize("metric", ["l2", "ip"])
