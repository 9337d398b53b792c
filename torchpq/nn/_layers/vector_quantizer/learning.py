"""How a codebook starts and follows its rows. Nothing here waits for a GPU or draws from torch's
generator, and all ranks of a group reach the same bits.

Tensors of all codewords are ``[S, G, K, ...]``, and stages.py has the other layouts.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchpq.nn._autograd import is_ordinary
from torchpq.nn._geometry import unit
from torchpq.nn._layers.vector_quantizer.stages import Stages, as_seen, quantize, usable_rows

PATIENCE = 8.0  # calls without a row, after which a codeword is revived
START_ITERATIONS = 4
USAGE_DECAY = 0.99  # for a codebook that learns by gradient
_STRIDE = 2_654_435_761  # a prime above any number of rows, so its multiples visit each row once


class Codewords(NamedTuple):
    """What a layer has learned. It is changed in place."""

    values: Tensor  # [S, G, K, d]
    counts: Tensor  # [S, G, K]: the moving average of the rows that a call gives to each
    idle: Tensor  # [S, G, K]: calls since its last row
    calls: Tensor  # seeds the choice of rows


class Batch:
    """The usable rows of one call on all ranks of ``group``, which is None for this process alone.

    Those of all ranks are numbered in one run, and ``places [stages, 2]`` has for each stage this
    rank's first number and how many there are in all.
    """

    def __init__(self, ends: Tensor, stages: int, used: int, group: Any) -> None:
        """This rank has rows for the first ``used`` of ``stages``. ``ends`` is a ``Summary``'s."""
        self.group, self.ends, self.places, self.stages = group, ends, None, stages
        if group is not None:
            rank = dist.get_rank(group)
            sizes = self.ends.new_zeros(dist.get_world_size(group), stages)
            sizes[rank, :used] = ends[-1:].sum()
            dist.all_reduce(sizes, group=group)
            self.places = torch.stack([sizes[:rank].sum(0), sizes.sum(0)], 1)

    def means(self, inputs: Tensor, clusters: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each codeword's mean row as this rank's term of a sum, and its rows on all ranks."""
        means, own = (
            x.unflatten(1, (self.stages, k)).transpose(0, 1)
            for x in torch.ops.torchpq._centroid_means(
                inputs.flatten(0, 1), clusters.flatten(0, 1), self.stages * k
            )
        )
        if self.group is None:
            return means, own
        counts = self.summed(own.clone(memory_format=torch.contiguous_format))
        return means * (own / counts.clamp_min(1)).unsqueeze(-1), counts

    def drawn(self, rows: Tensor, turns: Tensor) -> Tensor:
        """A row of any rank for each of ``turns``: distinct ones, while there are any."""
        own = self.ends[-1]
        before, total = (0, own) if self.places is None else self.places[0]
        total = total.clamp_min(1)
        # Inductor would multiply an arange by a bare number in 32 bits.
        places = turns * (_STRIDE % total) % total - before
        chosen = torch.searchsorted(self.ends, places, right=True).clamp_max(len(rows) - 1)
        return self.summed(rows[chosen] * ((places >= 0) & (places < own)).unsqueeze(-1))

    def summed(self, term: Tensor) -> Tensor:
        if self.group is not None:
            term = term.contiguous()
            dist.all_reduce(term, group=self.group)
        return term


def _is_dense(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_contiguous()


def update_codebook(
    learned: Codewords,
    done: Stages,
    ends: Tensor,
    group: Any,
    decay: float | None,
    is_cosine: bool,
    revives: bool,
) -> None:
    """Moves each codeword towards the mean of its rows, and each dead one to a badly served row."""
    values, counts, idle, calls = learned
    stages, used, calls = values.size(0), done.errors.size(0), calls.view(1)
    patience = PATIENCE if revives else math.inf
    rule = 1 - (USAGE_DECAY if decay is None else decay), decay is not None, is_cosine
    if group is None:
        if used < stages:
            values, counts, idle = values[:used], counts[:used], idle[:used]
        rows = done.inputs, done.clusters, done.errors, ends
        if is_ordinary() and all(_is_dense(x) for x in (values, counts, idle)):
            torch.ops.torchpq._follow_rows_in_place(
                values, counts, idle, calls, *rows, patience, *rule
            )
            torch.autograd.graph.increment_version(learned)
            return
        moved = torch.ops.torchpq._follow_rows(
            values.float(), counts, idle, calls, *rows, patience, *rule
        )
    else:  # the same steps, between which the ranks add up their terms
        batch = Batch(ends, stages, used, group)
        means, hits = batch.means(done.inputs, done.clusters, counts.size(2))
        aged, is_dead, candidates, errors, has_rows = torch.ops.torchpq._find_revivals(
            hits, idle, done.errors, ends, calls, batch.places, patience
        )
        targets = batch.summed(
            torch.ops.torchpq._aim_codewords(
                means, is_dead, candidates, batch.summed(errors), done.inputs
            )
        )
        moved = torch.ops.torchpq._move_codewords(
            values.float(), targets, counts, hits, aged, is_dead, has_rows, *rule
        )
        moved = *moved, calls + has_rows[:1].long()
    for old, new in zip((values, counts, idle, calls), moved, strict=True):
        old.copy_(new)


def start_codebook(
    learned: Codewords, rows: Tensor, is_usable: Tensor, group: Any, is_cosine: bool
) -> Tensor:
    """A short k-means for each stage. Returns how many usable rows all ranks had.

    With too few rows some codewords repeat. They are never chosen, so later batches revive them.
    """
    if len(rows) == 0:  # it learns as a rank with a masked row
        rows, is_usable = rows.new_zeros(1, rows.size(1)), is_usable.new_zeros(1)
    (stages, groups, k), batch = learned.counts.shape, Batch(is_usable.cumsum(0), 1, 1, group)
    rows, turns = usable_rows(rows, is_usable), torch.arange(k, device=rows.device)
    for stage in range(stages):
        seen = as_seen(rows, groups, is_cosine)
        values = batch.drawn(seen, turns + stage * k).unflatten(1, (groups, -1)).transpose(0, 1)
        if is_cosine:
            values = unit(values.masked_fill(~values.any(-1, keepdim=True), 1))
        for _ in range(START_ITERATIONS):
            labels = torch.ops.torchpq._assign(seen, values).masked_fill(~is_usable[:, None], -1)
            means = batch.summed(batch.means(seen[None], labels[None], k)[0])[0]
            values = torch.where(means.any(-1, keepdim=True), means, values)
            values = unit(values) if is_cosine else values
        learned.values[stage] = values
        rows = rows - quantize(rows, values[None], is_usable, is_cosine, False).quantized
    learned.counts.zero_()
    learned.idle.fill_(PATIENCE)
    learned.calls.zero_()
    return batch.ends[-1] if batch.places is None else batch.places[0, 1]
