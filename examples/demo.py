"""Indexes real SIFT descriptors at 32 bytes each and searches them."""

import torch

from benchmarks import baselines, data, measure
from torchpq.nn import IVFPQIndex


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, count, nlist = (1_000_000, 10_000, 1024) if device == "cuda" else (100_000, 2000, 256)
    print(f"Describing photographs: {rows:,} SIFT vectors and {count:,} queries")
    base, queries = (data.sift(n, seed).to(device).float() for seed, n in enumerate((rows, count)))

    index = IVFPQIndex(dim=128, nlist=nlist, m=32).to(device)
    seconds = measure.time_once(lambda: index.fit(base[:262_144]).add(base), device)
    held = sum(tensor.nbytes for tensor in [*index.buffers(), *index.parameters()])
    print(f"{index}\nBuilt on {device} in {seconds:.2f} s")
    print(f"Bytes per vector: 32 of code, {held / rows:.1f} in all, against 512 as float32\n")

    truth = baselines.exact_neighbours(queries[:2000], base, 10, "l2")
    print("nprobe  recall@10  queries/s")
    for index.nprobe in (1, 4, 16, 32, 64):
        recall = baselines.recall(index(queries)[1], truth)
        seconds = measure.wall_time(lambda: index(queries), device)
        print(f"{index.nprobe:6}  {recall:9.3f}  {count / seconds:9,.0f}")


if __name__ == "__main__":
    main()
