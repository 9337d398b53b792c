"""One step of a recommender, in which each reader has conditions of their own and a history.

The articles are docstrings. A reader has read some that are alike, has so many minutes to spare,
and has muted some topics.
"""

import argparse

import torch
from torch import Tensor

import torchpq
from benchmarks.baselines import recall
from examples import text
from torchpq.nn import IVFSQIndex

TOPICS = "tensor", "array", "module", "graph", "distributed", "gradient"
HISTORY, K = 20, 10


def fields_of(articles: list[str]) -> dict[str, Tensor]:
    """The minutes that each takes to read, and a bit for each topic that it mentions."""
    minutes = [len(article.split()) / 200 for article in articles]
    topics = [sum((t in it.lower()) << bit for bit, t in enumerate(TOPICS)) for it in articles]
    return {
        "minutes": torch.tensor(minutes, device=text.DEVICE),
        "topics": torch.tensor(topics, device=text.DEVICE),
    }


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--articles", type=int, default=5000, help="at most this many")
    parser.add_argument("--readers", type=int, default=500)
    parser.add_argument("--model", default=text.ENCODER)
    options = parser.parse_args(argv)

    articles = [" ".join(pair) for pair in text.docstrings(options.articles)]
    vectors, fields = text.Encoder(options.model)(articles), fields_of(articles)
    nlist, declared = round(len(vectors) ** 0.5), {name: x.dtype for name, x in fields.items()}
    index = IVFSQIndex(vectors.shape[1], nlist, metric="cosine", nprobe=8, fields=declared)
    index.to(text.DEVICE).fit(vectors).add(vectors, fields=fields)

    torch.manual_seed(0)
    first_read = torch.randint(len(vectors), (options.readers,))
    seen = torchpq.knn(vectors[first_read], vectors, HISTORY, "ip")[1]
    tastes = vectors[seen].mean(1)
    minutes = torch.empty(options.readers).uniform_(0.1, 0.4).to(text.DEVICE)
    muted = torch.randint(2 ** len(TOPICS), (options.readers,)).to(text.DEVICE)

    # The step: one call for all readers.
    where = {"minutes <=": minutes, "topics has_none": muted}
    scores, ids = index(tastes, K, exclude=seen, where=where)

    # To judge it: the exact answer, and the usual way of searching for more and dropping some.
    passes = (fields["minutes"] <= minutes[:, None]) & (fields["topics"] & muted[:, None] == 0)
    passes.scatter_(1, seen, False)
    truth = (tastes @ vectors.T).masked_fill(~passes, -torch.inf).topk(K).indices
    more = index(tastes, 10 * K)[1]
    more = more.masked_fill(~passes.gather(1, more.clamp_min(0)), -1)
    afterwards = more.gather(1, (more < 0).byte().argsort(stable=True)[:, :K])

    print(f"{len(vectors):,} articles, of which {passes.float().mean():.0%} suit the mean reader")
    print(f"{'filter':24} slots filled  recall@{K}")
    results = {}
    for name, found in {"in the search": ids, f"after a search for {10 * K}": afterwards}.items():
        filled = (found >= 0).float().mean().item()
        results[name] = {"filled": filled, "recall": recall(found, truth)}
        print(f"{name:24} {filled:12.1%}  {results[name]['recall']:.3f}")

    names = ", ".join(topic for bit, topic in enumerate(TOPICS) if muted[0] >> bit & 1)
    print(f"\nRead: {articles[seen[0, 0]][:90]}\nUp to {60 * minutes[0]:.0f} s; muted: {names}")
    for score, own in zip(scores[0, :3].tolist(), ids[0, :3].tolist(), strict=True):
        print(f"  {score:.2f}  {articles[own][:90]}")
    return results


if __name__ == "__main__":
    main()
