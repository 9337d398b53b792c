"""Runs a CPU search by one method."""

from ops.checks import assert_within
from ops.scans import counting

METHODS = {"exact", "lookup", "product", "integers", "wide_bits", "narrow_bits", "bits_in_lanes"}


def by_method(method, search, *arguments):
    """The result, which no other method had a part in but by `search.probing`, and the counts."""
    with counting(method) as counts:
        found = search(*arguments)
    probing = getattr(search, "probing", set())
    assert {method} <= counts.keys() & METHODS <= {method} | probing
    return found, counts


def assert_nothing_missed(method, search, k, rows, must_prune=False):
    (scores, found), _ = by_method("exact", search, rows)
    best, counts = by_method(method, search, k)
    assert_within(best, (scores[:, :k], found[:, :k]))
    assert not must_prune or 0 < counts["rescored"] < found.numel() / 2
    return counts
