"""The ops of layers and gradients in plain float64 PyTorch, as `reference` has the others."""

import math

import torch
from torch.nn.functional import normalize, pad

import reference

CANDIDATES = 8


def _take_rows(ids, table):
    return table[ids.long()]


def _row_products(x, rows, weight, bias):
    products = (x.double()[..., None, :] * weight[rows]).sum(-1)
    return products if bias is None else products + bias[rows]


def _score_gradients(queries, upstream, rows, codebook, centroids, lists, metric, scales, bits):
    queries = queries.detach().double().requires_grad_()
    book = (queries if codebook is None else codebook).detach().double().requires_grad_()
    if codebook is not None:
        vectors = reference.pq_decode(rows, book)
    elif rows.dtype == torch.uint8:
        ones = torch.ones_like(rows[..., 0])
        vectors = reference.sq_decode(rows, ones, queries.shape[-1], bits).double()
    else:
        vectors = rows.double()
    vectors = vectors if scales is None else vectors * scales[..., None]
    if centroids is not None:
        vectors = vectors + centroids[0 if lists is None else lists]
    if metric == "cosine":
        vectors = normalize(vectors, dim=-1) * vectors.any(-1, keepdim=True)
    asked = queries[..., None, :]
    scores = ((asked - vectors).square() if metric == "l2" else asked * vectors).sum(-1)
    total = (scores * (1 if upstream is None else upstream)).sum()
    return torch.autograd.grad(total, [queries, book], materialize_grads=True)


def _query_gradients(queries, upstream, rows, codebook, centroids, lists, metric, scales, bits):
    winners = rows, codebook, centroids, lists
    return _score_gradients(queries, upstream, *winners, metric, scales, bits)[0]


def _codebook_gradients(queries, upstream, rows, codebook, centroids, lists, metric):
    return _score_gradients(queries, upstream, rows, codebook, centroids, lists, metric, None, 8)[1]


def _hash_inputs(x, projection, offset):
    return reference.lsh_encode(x.double() @ projection.double().T + offset)


def _shortlist_logits(x, hashed, codes, weight, bias, k):
    rows = reference.hamming_topk(hashed, codes, min(k, len(codes)))[1]
    logits = x.new_full((*x.shape[:-1], len(codes)), -math.inf)
    return logits.scatter(-1, rows, _row_products(x, rows, weight, bias).to(x.dtype))


def _quantize_stages(x, codebooks, mask, is_cosine, kept):
    stages, groups, size, dsub = codebooks.shape
    is_open = torch.ones_like(x[:, 0], dtype=torch.bool) if mask is None else mask
    is_usable = is_open & (x.float().square().sum(1) < math.inf)
    left = x.double().where(is_usable[:, None], 0).unflatten(1, (groups, dsub))
    steps, every_group = [], torch.arange(groups, device=x.device)
    for book in codebooks.double():
        seen = normalize(left, dim=-1) if is_cosine else left
        labels = reference._assign(seen.flatten(1), book).long()
        chosen = book[every_group, labels] * is_usable[:, None, None]
        steps.append((seen, labels.where(is_usable[:, None], -1), chosen))
        left = left - chosen
    seen, labels, chosen = map(torch.stack, zip(*steps, strict=True))
    firsts = size * torch.arange(stages, device=x.device).view(-1, 1, 1)
    return (
        chosen.sum(0).flatten(1) + (0 * x).where(is_open[:, None], 0),
        labels.transpose(0, 1).flatten(1),
        (labels + firsts).where(labels >= 0, -1),
        (seen - chosen).square().sum(-1),
        seen[-kept:].flatten(2),
        (seen - chosen).sum(0).flatten(1),
        is_usable,
    )


def _summarize_stages(errors, is_usable, dim, weight):
    share = weight / (is_usable.sum().clamp_min(1).double() * len(errors) * dim)
    return is_usable.cumsum(0), errors.double().sum() * share, 2 * share


def _follow_rows(values, counts, idle, calls, inputs, clusters, errors, ends, patience, **rule):
    stages, _, size = counts.shape
    sums = reference._centroid_means(inputs.flatten(0, 1), clusters.flatten(0, 1), stages * size)
    means, hits = (x.unflatten(1, (stages, size)).transpose(0, 1) for x in sums)
    aged, is_dead, *drawn, has_rows = _find_revivals(
        hits, idle, errors, ends, calls, None, patience
    )
    targets = _aim_codewords(means, is_dead, *drawn, inputs)
    moved = _move_codewords(values, targets, counts, hits, aged, is_dead, has_rows, **rule)
    return *moved, calls + has_rows[0]


def _of_rows(table, rows):
    """`table [U, N, G, ...]` at `rows [S, G, ...]`, and zeros for -1 and for further stages."""
    stages, groups = (torch.arange(size, device=rows.device) for size in rows.shape[:2])
    padded = pad(table, (0, 0) * (table.dim() - 2) + (0, 1, 0, len(stages)))
    ones = [1] * (rows.dim() - 2)
    return padded[stages.view(-1, 1, *ones), rows, groups.view(-1, *ones)]


def _find_revivals(hits, idle, errors, ends, calls, places, patience):
    stages, _, size = hits.shape
    numbers = torch.arange(stages, device=hits.device).view(-1, 1, 1, 1)
    own = ends[-1:].sum() * (numbers < len(errors))
    before, total = (0, own) if places is None else places.T.reshape(2, -1, 1, 1, 1)
    aged = (idle[..., None].double() + (total / size).clamp_max(1)).where(hits[..., None] <= 0, 0)
    turns = (aged >= patience).cumsum(2)
    is_dead = (aged >= patience) & (turns <= total)
    each = (total // turns[:, :, -1:].clamp_min(1)).clamp(1, CANDIDATES)
    seeds = numbers * size + calls * 7919 % 2**26
    rivals = (turns + seeds) * each + torch.arange(CANDIDATES, device=hits.device) % each
    wanted = rivals * 2_654_435_761 % total.clamp_min(1) - before
    rows = torch.searchsorted(ends.contiguous(), wanted.contiguous(), right=True)
    rows = rows.where(is_dead & (wanted >= 0) & (wanted < own), -1)
    return aged[..., 0], is_dead[..., 0], rows, _of_rows(errors, rows), total.flatten() > 0


def _aim_codewords(means, is_dead, candidates, candidate_errors, inputs):
    rows = candidates.gather(3, candidate_errors.argmax(3, keepdim=True))[..., 0]
    slices = _of_rows(inputs.unflatten(2, (means.shape[1], means.shape[3])), rows)
    return slices.double().where(is_dead[..., None], means)


def _move_codewords(
    values, targets, counts, hits, idle, is_dead, has_rows, weight, follows, is_cosine
):
    rate = has_rows.double().view(-1, 1, 1) * weight
    counts = counts.double().lerp(hits.double(), rate)
    may_move = targets.any(-1) | (not is_cosine)
    is_dead = is_dead & may_move
    steps = (rate * hits / counts).where((rate * hits > 0) & may_move & follows, 0)
    values = values.double().lerp(targets.double(), steps.masked_fill(is_dead, 1)[..., None])
    return values, counts.masked_fill(is_dead, weight), idle.masked_fill(is_dead, 0)
