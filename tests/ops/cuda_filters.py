"""Filtered searches that each take one path on CUDA. They return the counts of their paths."""

import torch

from ops.filters import Filter, Index


def mixed(kind, lists, queries, device):
    index = Index(kind, lists, queries, 6000)
    return index.check_search(index.mixed_filter(), device)


def shared(kind, lists, widens, device):
    index = Index(kind, lists, 70, metric="cosine")
    return index.check_search(Filter([index.share(0.2, True)], widens=widens), device)


def few_rows_each(kind, lists, device):
    index = Index(kind, lists, 70, 6000, "cosine")
    return index.check_search(Filter([index.tenants(100), index.share(0.7)]), device)


def few_and_many_rows(kind, lists, device):
    index = Index(kind, lists, 70, 6000)
    column, test, limits = index.share(0.5)
    limits[::2] = 0.005
    counts = index.check_search(Filter([(column, test, limits)]), device)
    assert 25 < counts["gathered"] <= 35, counts  # a query whose lists are short stops early
    return counts


def long_stretch(kind, device):
    """Fills the sieve's queue several times, in several stretches."""
    index = Index(kind, 0, 300, 20_000)
    return index.check_search(Filter([index.share(0.7)]), device)


def long_set(width, device):
    index = Index("points", 24, 3)
    sets = torch.cat([index.ids, torch.arange(width)])[torch.rand(3, 3000 + width).argsort()]
    return index.check_search(Filter(exclude=sets[:, :width]), device)


def many_lists(device):
    """Their numbers take two bytes, and their counts all three rounds."""
    index = Index("scalar8", 300, 5, 9000, nprobe=2)
    where = [index.share(0.3), (torch.arange(9000), "<", torch.full((5, 1), 900))]
    return index.check_search(Filter(where), device)


def counted(kind, bits, device):
    index = Index(kind, 24, 5).add_vectors(bits or 8)
    return index.check_count(index.mixed_filter(), device, refines_all=bits > 0)
