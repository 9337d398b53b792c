"""Trains a retriever through a compressed index whose codes never change.

The task: given the first paragraph of a docstring, find the rest of it. A linear layer on the query
side and the index's codebook learn together, against negatives that the index itself finds.
"""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import torchpq
from examples import text
from torchpq.nn import PQIndex

NEGATIVES, BATCH, TEMPERATURE = 63, 128, 0.05


def contrastive_loss(index: PQIndex, queries: Tensor, positives: Tensor) -> Tensor:
    negative_scores, _ = index(queries, NEGATIVES, exclude=positives[:, None])
    # Searching just the batch's positives scores each of them, with gradients.
    scores, ids = index(queries, len(positives), allow=positives)
    logits = torch.cat([scores[ids == positives[:, None]][:, None], negative_scores], 1)
    return cross_entropy(logits / TEMPERATURE, torch.zeros_like(positives))


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5000, help="at most this many")
    parser.add_argument("--bytes", type=int, default=8, help="for each document")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--model", default=text.ENCODER)
    options = parser.parse_args(argv)
    torch.manual_seed(0)

    encode = text.Encoder(options.model)
    queries, documents = (
        encode(list(x)) for x in zip(*text.docstrings(options.pairs), strict=True)
    )
    count, dim = documents.shape
    index = PQIndex(dim, options.bytes, metric="ip").to(text.DEVICE).fit(documents)
    held_out, training = index.add(documents).tensor_split([count // 5])

    adapter = torch.nn.Linear(dim, dim, bias=False, device=text.DEVICE)
    torch.nn.init.eye_(adapter.weight)
    index.codebook.requires_grad_(True)
    optimizer = torch.optim.Adam([adapter.weight, index.codebook], lr=2e-4)

    def recall(found: Tensor, answers: Tensor) -> float:
        return (found == answers[:, None]).any(1).float().mean().item()

    @torch.no_grad()
    def report(name: str) -> list[float]:
        results = [recall(index(adapter(queries[ids]))[1], ids) for ids in (held_out, training)]
        print(f"{name:20} {results[0]:8.3f} {results[1]:8.3f}")
        return results

    exact = recall(torchpq.knn(queries[held_out], documents, 10, "ip")[1], held_out)
    print(f"{count:,} documents of {options.bytes} bytes, {len(held_out):,} held-out queries")
    print(f"{'recall@10':20} held out training\n{'float32, untrained':20} {exact:8.3f}")
    before = after = report("codes, untrained")
    for epoch in range(options.epochs):
        for batch in training[torch.randperm(len(training))].split(BATCH):
            optimizer.zero_grad()
            contrastive_loss(index, adapter(queries[batch]), batch).backward()
            optimizer.step()
        after = report(f"codes, epoch {epoch + 1}")
    return {"exact": exact, "training before": before[1], "training after": after[1]}


if __name__ == "__main__":
    main()
