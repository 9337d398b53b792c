"""Builds indexes of real SIFT descriptors for three recalls, and searches them."""

import time
from functools import partial

import torch

import torchpq
from benchmarks import baselines, data, measure

WISHES = {"recall": 0.95}, {"recall": 0.99}, {"recall": 0.8, "bytes_per_vector": 32}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, count = (1_000_000, 10_000) if device == "cuda" else (100_000, 2000)
    print(f"Describing photographs: {rows:,} SIFT vectors of 512 bytes, and {count:,} queries")
    base, queries = (data.sift(n, seed).to(device).float() for seed, n in enumerate((rows, count)))
    truth = baselines.exact_neighbours(queries[:2000], base, 10, "l2")

    for wish in WISHES:
        print(f"\nbuild_index(x, {', '.join(f'{name}={value}' for name, value in wish.items())})")
        start = time.perf_counter()
        index = torchpq.build_index(base, **wish)
        print(f"  {index}\n  built on {device} in {time.perf_counter() - start:.1f} s")
        held = sum(tensor.nbytes for tensor in index.state_dict().values()) / rows
        recall = baselines.recall(index(queries)[1], truth)
        seconds = measure.wall_time(partial(index, queries), device)
        print(f"  {held:.0f} bytes per vector, ids included")
        print(f"  recall@10 {recall:.3f} on unseen queries, {count / seconds:,.0f} a second")


if __name__ == "__main__":
    main()
