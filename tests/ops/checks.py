"""Comparisons with the reference that allow float32 rounding and nothing else."""

import math

import torch
from torch.nn.functional import pad

import reference

ROUNDING = 2.0**-24
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def holds_integers(*tensors):
    return all(bool(((x == x.round()) | x.isnan()).all()) for x in tensors)


def rounding_slack(magnitudes, terms, integers):
    """The most that float32 can lose in a sum of `terms` products whose sizes total `magnitudes`.

    It loses nothing of integers while that total is below 2**24, so those must match exactly.
    """
    slack = magnitudes * ((terms + 4) * ROUNDING) + 1e-37
    exact = ~magnitudes.isfinite() | ((magnitudes < 2**24) & integers)
    return slack.masked_fill_(exact, 0)


def _differs(got, wanted, slack):
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return ~(same | ((got.double() - wanted.double()).abs() <= slack))


def _around(row, slot):
    values = row[max(0, slot - 2) : slot + 4].tolist()
    return " ".join(f"{value:.9g}" if row.is_floating_point() else str(value) for value in values)


def _report(what, wrong, **shown):
    """Fails with the first wrong place of `wrong` [rows, slots], and its neighbours in `shown`."""
    __tracebackhide__ = True
    wrong_rows = wrong.any(1).nonzero()[:, 0].tolist()
    slot = int(wrong[wrong_rows[0]].byte().argmax())
    raise AssertionError(
        f"{what}: {len(wrong_rows)} of {len(wrong)} wrong {wrong_rows[:4]}, first at slot {slot}; "
        + "; ".join(f"{name} {_around(x[wrong_rows[0]], slot)}" for name, x in shown.items())
    )


def assert_within(got, wanted, slack=0, what="rows"):
    """Equal but for `slack`; NaN equals NaN. Takes a tensor or a tuple of them."""
    __tracebackhide__ = True
    if isinstance(got, tuple):
        for number, pair in reversed(list(enumerate(zip(got, wanted, strict=True)))):
            assert_within(*pair, slack, f"output {number}, {what}")
        return
    wanted = torch.as_tensor(wanted, device=got.device)
    assert got.shape == wanted.shape, f"shape {list(got.shape)}, wanted {list(wanted.shape)}"
    wrong = _differs(got, wanted, slack)
    if wrong.any():
        shape = (-1, got.shape[-1] if got.dim() > 1 else 1)
        _report(what, wrong.reshape(shape), got=got.reshape(shape), wanted=wanted.reshape(shape))


def assert_top_k(found, all_scores, slack, k, metric):
    """`found` is the top k of some float32 scores within `slack` of `all_scores` (NaN: barred)."""
    __tracebackhide__ = True
    scores, rows = found
    assert (scores.dtype, rows.dtype) == (torch.float32, torch.int64)
    assert scores.shape == rows.shape == (len(all_scores), k)
    if k == 0:
        return
    sign, count = 1 if metric == "l2" else -1, all_scores.shape[1]
    keys, real = sign * scores.double(), (rows >= 0) & (rows < count)
    all_keys = pad(sign * all_scores, (0, 1), value=math.inf)  # The last column is the empty slot.
    slack, places = pad(slack, (0, 1)), rows.masked_fill(~real, count)
    due = torch.arange(k, device=rows.device) < (~all_scores.isnan()).sum(1, keepdim=True)

    def precedes(key, row, other_key, other_row):
        return (key < other_key) | ((key == other_key) & (row < other_row))

    in_order = precedes(keys[:, :-1], rows[:, :-1], keys[:, 1:], rows[:, 1:])
    ordered, order = rows.sort()
    repeated = torch.zeros_like(real).scatter_(1, order[:, 1:], ordered.diff() == 0)
    left_out = (all_keys + slack).scatter_(1, places, math.nan)
    numbers = torch.arange(count + 1, device=rows.device)
    missed = precedes(left_out, numbers, keys[:, -1:], rows[:, -1:]).any(1, keepdim=True)
    faults = {
        "wrong empty slots": torch.where(due, ~real, rows != -1),
        "barred row": all_keys.gather(1, places).isnan(),
        "wrong score": _differs(keys, all_keys.gather(1, places), slack.gather(1, places)),
        "negative distance": (scores < 0) & (metric == "l2"),
        "repeated row": repeated & real,
        "out of order": pad(~in_order, (1, 0)) & real,
        "better row missed": missed.expand_as(rows),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            best, best_rows = reference.top_k(all_scores, k, metric)
            if fault == "better row missed":
                wrong = wrong & (rows != best_rows)
            shown = {"rows": rows, "wanted": best_rows, "scores": scores, "of wanted": best}
            _report(f"{fault}, queries", wrong, **shown)


def assert_nearest(labels, x, codebook):
    """`labels` [N, M] name the nearest codewords, or ones that only rounding tells from them."""
    __tracebackhide__ = True
    wanted = reference._assign(x, codebook).long()
    m, ksub, dsub = codebook.shape

    def distances(indices):
        codewords = codebook[torch.arange(m, device=x.device), indices.clamp(0, ksub - 1)]
        return (x.double().unflatten(1, (m, dsub)) - codewords).square().sum(-1)

    ours, least = distances(labels.long()), distances(wanted)
    slack = 2 * rounding_slack(least, dsub, holds_integers(x, codebook))
    wrong = (labels != wanted) & ~(ours - least < slack) | (labels < 0) | (labels >= ksub)
    if wrong.any():
        _report("rows", wrong, codes=labels, wanted=wanted, distances=ours, least=least)
