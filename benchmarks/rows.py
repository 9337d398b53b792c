"""The workloads by name, with their targets and the peers' recorded figures.

Recorded figures and times to reach are for an H100 80GB HBM3 under torch 2.11. "Faiss" there is
1.15.0's own GPU kernels built for sm_90, at the fastest of its table options: its GPU wheels need
CUDA 12, so it cannot run beside this build. In B1 and B2 it had its training rows on the host and
a CPU part built without SIMD, which flatters torchpq. CAGRA and IVF-SQ are cuVS 26.10's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import bfloat16, float16, float32

from benchmarks.attention import CUDNN, attention_step
from benchmarks.changes import add_one, reconstruct_some, replace_some
from benchmarks.contenders import Load
from benchmarks.data import FLAT, IVF, Layout
from benchmarks.filtered import (
    allowing,
    excluding,
    filtered_search,
    other_lists,
    own_part,
    own_shop_and_price,
)
from benchmarks.gradients import embedding, search_and_backward, shortlist
from benchmarks.training import PEER, quantizer_step
from benchmarks.trials import (
    Trial,
    build,
    decode,
    encode,
    hamming,
    kmeans,
    reduce_rows,
    search,
    search_at_recall,
)


@dataclass(frozen=True)
class Target:
    """Each that is given must hold."""

    ms: float = float("inf")
    ratio: float = 0  # the best peer's time over torchpq's
    share: float = 0  # of the hardware's ceiling
    slowdown: float = float("inf")  # the time over that of the plain search

    def met_by(self, ms: float, ratio: float | None, share: float, slowdown: float) -> bool | None:
        """None where it hangs on a peer that was not timed."""
        if ms > self.ms or share < self.share or slowdown > self.slowdown:
            return False
        return None if self.ratio and ratio is None else (ratio or 0) >= self.ratio


@dataclass(frozen=True)
class Row:
    trial: Callable[..., Trial]
    arguments: tuple  # of `trial`, after the device
    required: Target
    goal: Target
    recorded_ms: dict[str, float] = field(default_factory=dict)
    recorded_recall: float | None = None
    device: str = "cuda"
    limits: dict[str, float] = field(default_factory=dict)  # on the trial's costs


def gpu(trial, arguments, required, goal, recorded, recall=None) -> Row:
    return Row(trial, arguments, Target(required), Target(goal), recorded, recall)


def at_recall(corpus, layout, recall, count, required, goal, recorded) -> Row:
    arguments = corpus, layout, recall, Load(count)
    limits = {"bytes_per_vector": 512, "build_seconds": 1}
    return Row(search_at_recall, arguments, Target(required), Target(goal), recorded, limits=limits)


def under(required, goal, *chosen) -> Row:
    """T1's index and 1,000 queries, under a filter."""
    arguments = "text1m", TEXT, 0.955, 1000, 10, *chosen
    return Row(filtered_search, arguments, Target(slowdown=required), Target(slowdown=goal))


def at_bandwidth(op, shape, torch_ms) -> Row:
    targets = Target(ratio=1 / 1.03, share=0.85), Target(share=0.95)
    return Row(reduce_rows, (op, *shape), *targets, {"torch": torch_ms})


def cpu(trial, arguments, required, goal) -> Row:
    goal = goal if isinstance(goal, Target) else Target(ratio=goal)
    return Row(trial, arguments, Target(ratio=required), goal, device="cpu")


M, MI = 1_000_000, 2**20
CODEC_1, CODEC_2 = (M, 128, 32, float32), (M, 768, 96, float32)
KV_CACHE = (32_768, 4096, 1024, float16)
TABLE, HEAD = (M, 128, 32, 2**18), (4096, 128_256, 2048, 1000)
FAISS, TORCH, COMPILED = "Faiss", "torch", "torch.compile"
CAGRA, CUVS_SQ = "CAGRA", "cuVS IVF-SQ"
TEXT, TEXT_HIGHER, TEXT_ON_CPU = (Layout(n, codes="SQ", metric="cosine") for n in (2048, 1024, 512))
NARROW = Layout(1024, 64, 4, refine=12, rotate_to=128)  # one query is bound by what it reads
LARGE = Layout(4096, 32, nprobe=64)

# fmt: off
ROWS = {
    "S1": gpu(search, ("sift1m", IVF, 10_000, 10), 1.7, 0.5, {FAISS: 8.67}, 0.835),
    "S2": gpu(search, ("sift1m", IVF, 10_000, 100), 2.5, 0.8, {FAISS: 12.6}, 0.810),
    "S3": gpu(search, ("sift1m", IVF, 64, 10), 0.095, 0.06, {FAISS: 0.199}),
    "S4": gpu(search, ("sift1m", IVF, 1, 10), 0.05, 0.03, {FAISS: 0.115}),
    "S5": gpu(search, ("emb1m", Layout(1024, 96), 10_000, 10), 3.0, 1.8, {FAISS: 53.7}, 0.598),
    "S6": gpu(search, ("emb20m", LARGE, 10_000, 10), 9.4, 3.0, {FAISS: 94.3}, 0.635),
    "S7": gpu(search, ("sift1m", FLAT, 1024, 10), 1.35, 0.45, {TORCH: 8.2, FAISS: 16.5}, 0.817),
    "S8": gpu(search, ("sift1m", FLAT, 1, 10), 0.05, 0.03, {TORCH: 0.203, FAISS: 0.444}),
    "T1": at_recall("text1m", TEXT, 0.955, 10_000, 2.5, 1.25, {CAGRA: 7.42}),
    "T2": at_recall("text1m", TEXT_HIGHER, 0.985, 10_000, 5.0, 2.5, {CAGRA: 15.1}),
    "T3": at_recall("text1m", TEXT, 0.955, 64, 0.25, 0.15, {CAGRA: 0.33}),
    "T4": at_recall("text1m", TEXT, 0.955, 1, 0.09, 0.05, {CUVS_SQ: 0.19}),
    "T5": at_recall("sift1m", Layout(1024, codes="Flat"), 0.99, 10_000, 1.3, 0.75, {CAGRA: 2.98}),
    "T6": gpu(search, ("text1m", Layout(1024, 96, refine=4), 1, 10), 0.09, 0.06, {}),
    "F1a": under(2, 1.2, allowing, 0.5),
    "F1b": under(2, 1.2, allowing, 0.1),
    "F1c": under(2, 1.2, allowing, 0.01),
    "F1d": under(2, 1.2, allowing, 0.001),
    "F2": under(2, 1.2, own_shop_and_price, 1000),
    "F3a": under(2, 1.2, other_lists, 0.01, True),
    "F3b": under(2, 1.2, other_lists, 0.01, False),
    "F4": under(1.5, 1.1, excluding, 5000),
    "F5": gpu(filtered_search, ("emb20m", LARGE, None, 16, 2048, own_part, 0.1), 0.7, 0.35,
              {TORCH: 5.8}),
    "H1": gpu(hamming, (M, 256, 1024, 100), 1.0, 0.2, {TORCH: 8.35, FAISS: 28.2}),
    "H2": gpu(hamming, (M, 1024, 1024, 100), 1.6, 0.35, {TORCH: 9.87, FAISS: 120}),
    "H3": gpu(hamming, (M, 256, 1, 100), 0.08, 0.04, {TORCH: 0.288, FAISS: 25.2}),
    "H4": gpu(hamming, (32_000, 512, 64, 100), 0.06, 0.03, {TORCH: 0.102, FAISS: 2.07}),
    "H4k": gpu(hamming, (32_000, 512, 64, 1024), 1.5 * 0.06, 1.5 * 0.03, {}),
    "U1": gpu(add_one, ("sift1m", IVF), 0.3, 0.1, {}),
    "U2": gpu(replace_some, ("emb20m", LARGE, 256), 0.6, 0.25, {}),
    "U3": gpu(reconstruct_some, ("emb20m", LARGE, 256), 0.15, 0.06, {}),
    "V1": gpu(quantizer_step, (65_536, 128, 1024, 1), 0.9, 0.5, {PEER: 4.04}),
    "V2": Row(quantizer_step, (65_536, 256, 16_384, 1), Target(2.5), Target(1.8), {PEER: 62.8},
              limits={"peak_bytes": 2**29}),
    "V3": gpu(quantizer_step, (24_000, 128, 1024, 8), 2.0, 1.0, {PEER: 16.0}),
    "V4": gpu(quantizer_step, (4096, 32, 256, 3), 1.0, 0.4, {PEER: 6.03}),
    "G1": Row(search_and_backward, ("text1m", Layout(1024, 96, metric="ip"), 1024, 200),
              Target(slowdown=2), Target(slowdown=1.4)),
    "G2a": Row(embedding, (*TABLE, False), Target(ratio=1), Target(ratio=1 / 0.6)),
    "G2b": Row(embedding, (*TABLE, True), Target(ratio=1), Target(ratio=1 / 0.6)),
    "G3a": gpu(shortlist, (*HEAD, 1), 0.1, 0.05, {}),
    "G3b": gpu(shortlist, (*HEAD, 16), 0.25, 0.1, {}),
    "G3c": gpu(shortlist, (*HEAD, 64), 0.47, 0.25, {}),
    "K1": gpu(attention_step, (1, 131_072), 0.055, 0.03, {CUDNN: 0.18}),
    "K2": gpu(attention_step, (8, 32_768), 0.085, 0.055, {CUDNN: 0.351}),
    "K3": gpu(attention_step, (64, 4096), 0.085, 0.055, {CUDNN: 0.35}),
    "K4": gpu(attention_step, (1, 8192), 0.015, 0.01, {CUDNN: 0.0119}),
    "E1": gpu(encode, CODEC_1, 2.3, 0.7, {COMPILED: 23.3}),
    "E2": gpu(encode, CODEC_2, 10, 3.5, {TORCH: 203}),
    "E3": gpu(encode, KV_CACHE, 2.4, 0.7, {COMPILED: 19.6}),
    "D1": gpu(decode, CODEC_1, 0.23, 0.19, {COMPILED: 0.234}),
    "D2": gpu(decode, CODEC_2, 1.2, 1.1, {COMPILED: 1.20}),
    "D3": gpu(decode, KV_CACHE, 0.16, 0.11, {COMPILED: 0.322}),
    "B1": gpu(build, (), 350, 25, {FAISS: 2770 + 800}, 0.835),
    "B2": gpu(kmeans, (4096, 20, 51_879), 110, 60, {FAISS: 3180}),
    "N1": at_bandwidth("l2norm", (4 * MI, 128, float32), 1.022),
    "N2": at_bandwidth("l2norm", (MI, 768, float16), 0.646),
    "N3": at_bandwidth("l2norm", (32 * MI, 8, float32), 1.750),
    "N4": at_bandwidth("l2norm", (4 * MI, 100, float16), 1.180),
    "N5": at_bandwidth("l2norm", (8, 16 * MI, float32), 0.182),
    "A1": at_bandwidth("argmax", (8192, 50_257, float16), 0.423),
    "A2": at_bandwidth("argmax", (MI, 256, float32), 0.627),
    "A3": at_bandwidth("argmax", (8 * MI, 16, float32), 1.570),
    "A4": gpu(reduce_rows, ("argmax", 1, 151_936, float32), 0.005, 0, {TORCH: 0.0091}),
    "A5": gpu(reduce_rows, ("argmax", 64, 128_256, bfloat16), 0.011, 0, {TORCH: 0.0273}),
    "C1": cpu(search, ("sift1m", IVF, 2000, 10), 2, 4),
    "C2": cpu(search, ("sift1m", IVF, 2000, 10, 1), 1, 2),
    "C3": cpu(search, ("sift1m", Layout(1024, 64, 4), 2000, 10), 1, 1.5),
    "C4": cpu(search, ("sift1m", FLAT, 256, 10), 3, 6),
    "C5a": cpu(hamming, (M, 256, 64, 100), 1.5, 3),
    "C5b": cpu(hamming, (32_000, 512, 64, 100), 1.5, 3),
    "C5c": cpu(hamming, (32_000, 512, 64, 1024), 1.5, 3),
    "C6a": cpu(encode, CODEC_1, 2, 5),
    "C6b": cpu(build, (), 2, 5),
}
# fmt: on
ROWS |= {
    f"C7{name}": cpu(reduce_rows, row.arguments, 1 if name[0] == "N" else 2, Target(share=0.95))
    for name, row in ROWS.items()
    if row.trial is reduce_rows
}
ROWS |= {
    name: cpu(search_at_recall, ("text100k", layout, 0.955, Load(2000, batch, True)), *ratios)
    for name, layout, batch, ratios in (
        ("C8", TEXT_ON_CPU, 0, (4, 8)),
        ("C9", NARROW, 1, (0.8, 1.5)),
    )
}
ROWS["C10"] = cpu(add_one, ("sift1m", IVF), 0.25, 1)
ROWS["C11a"] = cpu(quantizer_step, (8192, 128, 1024, 1), 2, 4)
ROWS["C11b"] = cpu(quantizer_step, (3000, 128, 1024, 8), 2, 4)
ROWS["C12"] = cpu(attention_step, (1, 32_768), 1, 2)
ROWS["C13a"] = cpu(embedding, (*TABLE, False), 1, 1 / 0.6)
ROWS["C13b"] = cpu(embedding, (*TABLE, True), 1, 1 / 0.6)
