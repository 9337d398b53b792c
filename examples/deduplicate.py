"""Removes each passage that says nearly the same as an earlier one that is kept."""

import argparse
from pathlib import Path

import torch

from examples import text
from torchpq.nn import FlatIndex, IVFSQIndex


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; default: torch's docstrings")
    parser.add_argument("--passages", type=int, default=10_000, help="at most this many")
    parser.add_argument("--threshold", type=float, default=0.9, help="the least cosine of a copy")
    parser.add_argument("--model", default=text.ENCODER)
    options = parser.parse_args(argv)

    if options.text:
        passages = text.paragraphs(options.text)[: options.passages]
    else:
        passages = [part for pair in text.docstrings(options.passages // 2) for part in pair]
    vectors = text.Encoder(options.model)(passages)
    count, dim = vectors.shape
    index = IVFSQIndex(dim, round(count**0.5), metric="cosine", nprobe=4).to(text.DEVICE)
    ids = index.fit(vectors).add(vectors)

    # Each passage looks only at earlier ones, so it never finds itself, and a pair comes once.
    earlier = {"id <": ids}
    offsets, scores, similar = index.range_search(vectors, options.threshold, where=earlier)
    owners = ids.repeat_interleave(offsets.diff())
    pairs = list(zip(owners.tolist(), similar.tolist(), strict=True))
    copies: dict[int, tuple[int, float]] = {}
    for (own, original), score in zip(pairs, scores.tolist(), strict=True):
        if original not in copies:
            copies.setdefault(own, (original, score))
    index.remove(list(copies))

    # To judge it: the same search over all uncompressed vectors.
    exact = FlatIndex(dim, metric="cosine").to(text.DEVICE)
    exact.add(vectors)
    offsets, _, similar = exact.range_search(vectors, options.threshold, where=earlier)
    truth = set(zip(ids.repeat_interleave(offsets.diff()).tolist(), similar.tolist(), strict=True))
    right = len(truth.intersection(pairs))
    print(f"{count:,} passages: {len(copies):,} removed, {index.ntotal:,} kept")
    print(f"{len(pairs):,} similar pairs found, {right:,} of the {len(truth):,} that there are")
    for own, (original, score) in list(copies.items())[:3]:
        print(f"\n{score:.3f}  {passages[original][:90]}\n       {passages[own][:90]}")
    return {"removed": len(copies), "found": len(pairs), "right": right, "true": len(truth)}


if __name__ == "__main__":
    main()
