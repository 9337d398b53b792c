"""Embeds paragraphs, indexes them in several ways and compares each with exact search."""

import argparse
from pathlib import Path

import torch

import torchpq
from benchmarks.baselines import recall
from examples import text
from torchpq.nn import HammingIndex, IVFPQIndex, PQIndex


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; default: torch's docstrings")
    parser.add_argument("--passages", type=int, default=10_000, help="at most this many")
    parser.add_argument("--query", default="How do I save a model to disk?")
    parser.add_argument("--model", default=text.ENCODER)
    options = parser.parse_args(argv)

    if options.text:
        passages = text.paragraphs(options.text)[: options.passages]
    else:
        passages = [part for pair in text.docstrings(options.passages // 2) for part in pair]
    held_out, passages = passages[::10], [p for i, p in enumerate(passages) if i % 10]
    encode = text.Encoder(options.model)
    vectors, queries = encode(passages), encode(held_out)
    truth = torchpq.knn(queries, vectors, 10, "ip")[1]

    dim, nlist = vectors.shape[1], round(len(vectors) ** 0.5)
    m = dim // 8
    indexes = {
        "Hamming": (dim // 8, HammingIndex(dim)),
        f"PQ{m // 2}": (m // 2, PQIndex(dim, m // 2, metric="cosine")),
        f"PQ{m}": (m, PQIndex(dim, m, metric="cosine")),
        f"PQ{m}, rotated": (m, PQIndex(dim, m, metric="cosine", rotate=True)),
        f"IVF{nlist},PQ{m}": (m, IVFPQIndex(dim, nlist, m, metric="cosine")),
        "the same, refine=4": (
            m + 2 * dim + 4,
            IVFPQIndex(dim, nlist, m, metric="cosine", refine=4),
        ),
    }
    print(f"{len(vectors):,} passages, {len(queries):,} held-out queries")
    print(f"{'index':20} {'bytes':>5}  recall@10\n{'exact':20} {4 * dim:5}  1.000")
    recalls = {}
    for name, (size, index) in indexes.items():
        index.to(text.DEVICE).fit(vectors).add(vectors)
        recalls[name] = recall(index(queries)[1], truth)
        print(f"{name:20} {size:5}  {recalls[name]:.3f}")

    print(f"\n{options.query}")
    scores, ids = index(encode([options.query])[0], k=3)
    for score, row in zip(scores.tolist(), ids.tolist(), strict=True):
        print(f"  {score:.2f}  {passages[row][:90]}")
    return recalls


if __name__ == "__main__":
    main()
