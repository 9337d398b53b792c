"""How a codebook starts and follows its rows. Nothing here waits for a GPU or draws from torch's
generator, and all ranks of a group reach the same bits.

Tensors of all stages are ``[S, G, K, ...]``; a stage's errors are ``[N, G]``, and stages.py has the
other layouts.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchpq.nn._geometry import unit
from torchpq.nn._layers.vector_quantizer.stages import as_seen, quantize_stage

# A codeword is revived after this many calls without a row. A call with fewer rows than there are
# codewords counts for its share, so that small batches do not take a large codebook for dead.
PATIENCE = 8.0
CANDIDATES = 8  # rows, of which a dead codeword takes the one with the largest error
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
    """The rows of one call on all ranks of ``group``, which is None for this process alone."""

    def __init__(self, skipped: Tensor, stages: int, used: int, group: Any) -> None:
        """This rank has rows for the first ``used`` of ``stages``."""
        self.group, self.ends = group, skipped.logical_not().flatten().cumsum(0)
        self.own = self.total = self.ends[-1]
        if group is not None:
            rank = dist.get_rank(group)
            sizes = self.ends.new_zeros(dist.get_world_size(group), stages, 1, 1)
            sizes[rank, :used] = self.own
            dist.all_reduce(sizes, group=group)
            self.own, self.before, self.total = sizes[rank], sizes[:rank].sum(0), sizes.sum(0)
        self.stages = used if group is None else stages

    def means(self, inputs: list[Tensor], labels: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
        """Each codeword's mean row as this rank's term of a sum, and its rows on all ranks."""
        pairs = [
            torch.ops.torchpq._centroid_means(*it, k) for it in zip(inputs, labels, strict=True)
        ]
        means, own = (self._stacked(list(parts)) for parts in zip(*pairs, strict=True))
        if self.group is None:
            return means, own
        counts = self.summed(own.clone())
        return means * (own / counts.clamp_min(1)).unsqueeze(-1), counts

    def drawn(self, inputs: list[Tensor], turns: Tensor) -> Tensor:
        """A row's slice for each of ``turns [S, G, T]``, as this rank's term of a sum.

        Consecutive turns get rows that lie far apart, and distinct ones while there are any.
        """
        places = turns * _STRIDE % self.total.clamp_min(1)
        if self.group is not None:
            places = places - self.before
        rows = torch.searchsorted(self.ends, places, right=True).clamp_max(len(self.ends) - 1)
        groups = turns.size(1)
        if groups > 1:
            rows = rows * groups + torch.arange(groups, device=rows.device).unsqueeze(-1)
        slices = [
            torch.nn.functional.embedding(own, x.reshape(-1, x.size(1) // groups))
            for x, own in zip(inputs, rows.unbind(), strict=False)
        ]
        if self.group is None:
            return self._stacked(slices)
        return self._stacked(slices) * ((places >= 0) & (places < self.own)).unsqueeze(-1)

    def worst(self, errors: list[Tensor], turns: Tensor, wanted: Tensor) -> Tensor:
        """For each of ``turns``, of which ``wanted`` count, the turn of a row that is badly served.

        It is the worst of up to ``CANDIDATES``, and no two that count share a candidate.
        """
        each = (self.total // wanted.clamp_min(1)).clamp(1, CANDIDATES).unsqueeze(-1)
        rivals = turns.unsqueeze(-1) * each + torch.arange(CANDIDATES, device=turns.device) % each
        found = self.summed(self.drawn(errors, rivals.flatten(2))).view(rivals.shape)
        return rivals.gather(-1, found.argmax(-1, keepdim=True)).squeeze(-1)

    def summed(self, term: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(term, group=self.group)
        return term

    def _stacked(self, parts: list[Tensor]) -> Tensor:
        parts += [torch.zeros_like(parts[0]) for _ in range(self.stages - len(parts))]
        return torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0)


def update_codebook(
    learned: Codewords,
    inputs: list[Tensor],
    labels: list[Tensor],
    errors: list[Tensor],
    batch: Batch,
    decay: float | None,
    is_cosine: bool,
    revives: bool,
) -> None:
    """Moves each codeword towards the mean of its rows, and each dead one to a bad row."""
    values, counts, idle = (tensor[: batch.stages] for tensor in learned[:3])
    stages, k = counts.size(0), counts.size(2)
    means, hits = batch.means(inputs, labels, k)
    weight = 1 - (USAGE_DECAY if decay is None else decay)
    rate = (batch.total > 0).float() * weight
    counts.lerp_(hits, rate)
    idle.add_((batch.total.float() / k).clamp_max(1)).masked_fill_(hits > 0, 0)
    learned.calls.add_(batch.total.any())

    is_dead = idle >= PATIENCE
    turns = is_dead.cumsum(-1)
    is_dead &= turns <= batch.total * revives
    # Stages get different rows, as a row that is one stage's codeword leaves the next nothing.
    seeds = torch.arange(0, stages * k, k, device=idle.device) + learned.calls * 7919 % 2**26
    rows = batch.drawn(inputs, batch.worst(errors, turns + seeds.view(-1, 1, 1), turns[..., -1:]))
    targets = batch.summed(torch.where(is_dead.unsqueeze(-1), rows, means))
    if is_cosine:  # a zero codeword would be nearer than any at a wide angle
        has_direction = targets.any(-1)
        is_dead, hits = is_dead & has_direction, hits * has_direction
    if decay is None:
        values.copy_(torch.where(is_dead.unsqueeze(-1), targets, values))
    else:
        steps = (rate * hits / counts.clamp_min(1e-30)).masked_fill_(is_dead, 1)
        values.lerp_(targets, steps.unsqueeze(-1))
    counts.masked_fill_(is_dead, weight)  # it holds one row
    idle.masked_fill_(is_dead, 0)


def start_codebook(
    learned: Codewords, rows: Tensor, skipped: Tensor, batch: Batch, is_cosine: bool
) -> None:
    """A short k-means for each stage, with ``batch`` made for one stage.

    With too few rows some codewords repeat. They are never chosen, so later batches revive them.
    """
    stages, groups, k = learned.counts.shape
    turns = torch.arange(k, device=rows.device).expand(1, groups, k)
    for stage in range(stages):
        seen = as_seen(rows, groups, is_cosine)
        values = batch.summed(batch.drawn([seen], turns + stage * k))[0]
        if is_cosine:
            values = unit(values.masked_fill(~values.any(-1, keepdim=True), 1))
        for _ in range(START_ITERATIONS):
            labels = torch.ops.torchpq._assign(seen, values).masked_fill(skipped, -1)
            means = batch.summed(batch.means([seen], [labels], k)[0])[0]
            values = torch.where(means.any(-1, keepdim=True), means, values)
            values = unit(values) if is_cosine else values
        learned.values[stage] = values
        rows = rows - quantize_stage(seen, values, skipped)[0]
    learned.counts.zero_()
    learned.idle.fill_(PATIENCE)
    learned.calls.zero_()
