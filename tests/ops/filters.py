"""An index of each kind as the ops take it, and its filtered search and count by brute force.

All numbers are small integers, so that float32 is exact and results must match bit for bit.
"""

import math
import operator
from dataclasses import dataclass, field, replace

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

import reference
from ops.checks import assert_within
from ops.inputs import integers, make_lists, random_bytes
from ops.scans import counting

# In the order of `Test` in csrc/kernels/filter.h. Each takes a column [N] and values [Q, V].
TESTS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda column, sets: torch.stack([torch.isin(column, own) for own in sets]),
    "not in": lambda column, sets: ~TESTS["in"](column, sets),
    "has_all": lambda column, bits: column & bits == bits,
    "has_any": lambda column, bits: column & bits != 0,
    "has_none": lambda column, bits: column & bits == 0,
}
KINDS = ["pq", "points", "scalar8", "scalar4", "bits"]
SHAPES = [(kind, lists) for kind in KINDS for lists in (0, 24) if (kind, lists) != ("bits", 24)]
REACH = 40
ROUNDING = 1e-6  # of a cosine


@dataclass(frozen=True)
class Filter:
    """`where` holds triples of a column, a test and values."""

    where: list = field(default_factory=list)
    mask: torch.Tensor | None = None
    exclude: torch.Tensor | None = None
    widens: bool = True

    def arguments(self):
        columns, tests, values = zip(*self.where, strict=True) if self.where else ((), (), ())
        return {
            "mask": self.mask,
            "columns": list(columns) or None,
            "values": list(values) or None,
            "tests": [list(TESTS).index(test) for test in tests] or None,
            "exclude": self.exclude,
            "widens": self.widens,
        }

    def of_queries(self, chosen):
        def own(values):
            return values if values is None or values.dim() == 1 else values[chosen]

        where = [(column, test, own(values)) for column, test, values in self.where]
        return replace(self, where=where, exclude=own(self.exclude))


def _stored(kind, rows, dim, code_bytes):
    """The op's name for the kind, its arguments that hold the rows, and what those stand for."""
    if kind == "bits":
        codes = random_bytes(rows, code_bytes)
        return "bits", {"codes": codes}, codes
    if kind == "points":
        points = integers(rows, dim, reach=REACH)
        return "points", {"points": points}, points
    if kind == "pq":
        codebook, codes = integers(4, 256, dim // 4, reach=REACH), random_bytes(rows, 4)
        points = reference.pq_decode(codes, codebook)
        return "pq_codes", {"codebook": codebook, "codes": codes}, points
    bits = int(kind[-1])
    codes = random_bytes(rows, dim * bits // 8)
    scales = torch.randint(1, 3, (rows,)).float() * (0.5 if bits == 8 else 4)
    points = reference.sq_decode(codes, scales, dim, bits)
    return "scalar_codes", {"codes": codes, "scales": scales, "bits": bits}, points


class Index:
    """On the CPU, with its queries. It is flat if it has no `lists`."""

    def __init__(
        self, kind, lists, queries, rows=3000, metric="l2", nprobe=3, dim=16, code_bytes=8
    ):
        self.kind, self.metric, self.nprobe, self.rows = kind, metric, nprobe, rows
        self.dim = dim
        self.name, self.stored, self.points = _stored(kind, rows, dim, code_bytes)
        self.ids = 3 * torch.randperm(rows) + 2**40
        self.count = rows - rows // 50
        self.centroids, self.bounds = None, torch.tensor([[0], [self.count]])
        self.queries = integers(4 * queries + 20, self.dim, reach=REACH)
        if lists:
            self.centroids = integers(lists, self.dim, reach=REACH if lists < 50 else 8 * REACH)
            self.bounds = torch.stack(make_lists("ragged", lists, rows))
            self.queries = self.queries[(self.list_costs().sort().values.diff() > 0).all(1)]
        self.queries = self.queries[:queries]
        assert len(self.queries) == queries
        self.hashed = random_bytes(queries, code_bytes)
        self.fine = {}

    def add_vectors(self, bits):
        values = integers(self.rows, self.dim, reach=REACH)
        self.fine = {
            "vectors": values.half() if bits == 16 else values.char().view(torch.uint8),
            "vector_scales": torch.randint(1, 3, (self.rows,)).float(),
            "vector_center": integers(self.dim),
        }
        return self

    def arguments(self, where, device, chosen=slice(None), **rest):
        lists = dict.fromkeys(("centroids", "list_starts", "list_ends"))
        if self.centroids is not None:
            lists = dict(zip(lists, (self.centroids, *self.bounds), strict=True))
        arguments = {"queries": self.queries[chosen], **self.stored, "ids": self.ids, **lists}
        arguments |= {"nprobe": self.nprobe, "count": self.count, "metric": self.metric}
        if self.kind == "bits":
            arguments["hashed"] = self.hashed[chosen]
        arguments |= self.fine | where.of_queries(chosen).arguments() | rest
        return tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)

    def op(self, verb):
        return getattr(torch.ops.torchpq, f"_{verb}_{self.name}")

    def list_costs(self):
        if self.metric == "l2":
            return reference.scores(self.queries, self.centroids)
        return -reference.scores(self.queries, self.centroids, "ip")

    def passing(self, where):
        """[Q, N], by the mask and the conditions."""
        passes = torch.ones(len(self.queries), self.rows, dtype=torch.bool)
        for column, test, values in where.where:
            passes &= TESTS[test](column, torch.atleast_2d(values))
        return passes if where.mask is None else passes & where.mask

    def probes(self, where, k):
        """[Q, L], padded with -1. The search widens by the rule of csrc/kernels/filter.h."""
        if self.centroids is None:
            return torch.zeros(len(self.queries), 1, dtype=torch.int64)
        order = self.list_costs().argsort(1)
        places = torch.arange(order.shape[1])
        if not where.widens:
            return order.where(places < self.nprobe, -1)
        starts, ends = self.bounds[:, order]
        before = pad(self.passing(where).cumsum(1), (1, 0))
        passing = before.gather(1, ends) - before.gather(1, starts)
        excluded = torch.tensor(0) if where.exclude is None else (where.exclude >= 0).sum(-1)
        need = (ends - starts)[:, : self.nprobe].sum(1).maximum(k + excluded)
        is_short = passing.cumsum(1) - passing < need[:, None]
        return order.where(is_short | (places < self.nprobe), -1)

    def scores(self, where, k, device, refines_all=False):
        """[Q, N], NaN for the rows that a query may not find."""
        probes, offsets = self.probes(where, k), torch.zeros(self.bounds.shape[1], self.dim)
        points = self.points
        if refines_all:
            points = reference.fine_values(self.fine["vectors"], self.fine["vector_scales"])
            offsets += self.fine["vector_center"]
        elif self.centroids is not None and self.kind != "points":
            offsets = self.centroids
        if self.kind == "bits" and not refines_all:
            scores = reference.hamming_distances(self.hashed, points)
            scores[:, self.count :] = math.nan
        else:
            scores = reference.ivf_scores(
                self.queries, probes, offsets, points, *self.bounds, self.metric
            )
            if self.metric == "cosine":
                scores = self._rounded_as_the_device_does(scores, device, refines_all)
        passes = self.passing(where)
        if where.exclude is not None:
            passes &= TESTS["not in"](self.ids, torch.atleast_2d(where.exclude))
        return scores.where(passes, math.nan)

    def _rounded_as_the_device_does(self, cosines, device, refines_all):
        """Takes the bits from a search of all rows without a filter, or from their refinement."""
        every = {"k": self.rows, "nprobe": self.bounds.shape[1]}
        arguments = self.arguments(Filter(widens=False), device, **every)
        if refines_all:
            rows = torch.arange(self.rows, device=device).expand(len(cosines), -1)
            fine = [arguments[name] for name in self.fine]
            found = torch.ops.torchpq._refine(
                arguments["queries"], rows, *fine, self.rows, "cosine"
            )
        else:
            found = self.op("search")(**arguments)
        places = found[1].cpu() % (self.rows + 1)
        bits = pad(cosines, (0, 1)).scatter(1, places, found[0].cpu().double())[:, :-1]
        return bits.where(~cosines.isnan(), math.nan)

    def rounds_by_path(self, device):
        """CUDA sums PQ codes from a table or from codewords, and a unit query is no integers."""
        return device == "cuda" and self.kind == "pq" and self.metric == "cosine"

    def check_search(self, where, device, k=10, method="", refine=0, refines_all=False):
        """Returns the counts of the paths that the search took."""
        __tracebackhide__ = True
        first_k = k * max(1, refine) if not refines_all else k
        is_hamming = self.kind == "bits" and not refines_all
        all_scores = self.scores(where, first_k, device, refines_all)
        scores, rows = reference.top_k(all_scores, first_k, "l2" if is_hamming else self.metric)
        if refine and not refines_all:
            scores, rows = reference._refine(
                self.queries, rows, k=k, metric=self.metric, **self.fine
            )
        elif is_hamming:
            scores = scores.clamp(max=reference.INT32_MAX).int()
        arguments = self.arguments(where, device, k=k, refine=refine, refines_all=refines_all)
        with counting(method) as counts:
            found = self.op("search")(**arguments)
        assert found[0].dtype == (torch.int32 if is_hamming and not refine else torch.float32)
        if self.rounds_by_path(device) and not refine and not refines_all:
            rows = found[1].cpu()
            assert_within(found[0], scores, ROUNDING)
            assert all(len(set(own) - {-1}) == len(own) - own.count(-1) for own in rows.tolist())
            own_scores = pad(all_scores, (0, 1), value=-math.inf).gather(1, rows % (self.rows + 1))
            assert_within(own_scores, scores, ROUNDING)
            scores = found[0]
        assert_within(found, (scores, rows, pad(self.ids, (0, 1), value=-1)[rows]))
        return counts

    def check_count(self, where, device, thresholds=None, method="", refines_all=False):
        """By default each threshold is the score of a row, from the best to the worst."""
        __tracebackhide__ = True
        scores = self.scores(replace(where, widens=False), 0, device, refines_all)
        sign = 1 if self.metric == "l2" or (self.kind == "bits" and not refines_all) else -1
        if thresholds is None:
            places = torch.rand(len(scores), 1) ** 4 * (~scores.isnan()).sum(1, keepdim=True)
            costs = pad(sign * scores, (0, 1), value=math.nan).sort().values
            thresholds = sign * costs.gather(1, places.long())[:, 0].float()
        arguments = self.arguments(where, device, thresholds=thresholds, refines_all=refines_all)
        with counting(method) as counts:
            found = self.op("count")(**arguments)
        assert found.dtype == torch.int64
        assert_within(found, (sign * scores <= sign * thresholds.double()[:, None]).sum(1))
        return counts

    def share(self, passing, shared=False):
        """A condition on floats that about this share of the rows pass."""
        limits = torch.rand(len(self.queries), 1) / 2 + 0.75
        return torch.rand(self.rows), "<", passing * (torch.ones(1) if shared else limits)

    def tenants(self, count):
        """Each query asks for the rows of one of so many tenants."""
        own = torch.randint(count, (len(self.queries), 1))
        return torch.randint(count, (self.rows,)), "==", own

    def best_ids(self, count):
        """[Q, count]: the ids that an exclusion hurts most, shuffled and partly padding."""
        scores = self.scores(Filter(widens=False), 0, "cpu")
        rows = reference.top_k(scores, count, "l2" if self.kind == "bits" else self.metric)[1]
        ids = pad(self.ids, (0, 1), value=-1)[rows]
        return ids.where(torch.rand(ids.shape) < 0.8, -1)[:, torch.randperm(count)]

    def mixed_filter(self):
        """One part of each sort."""
        where = [self.share(0.8, shared=True), self.share(0.4)]
        return Filter(where, torch.rand(self.rows) < 0.9, self.best_ids(40))
