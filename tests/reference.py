"""Every op in plain float64 PyTorch, under its own name and signature, on the tensors' device."""

import math

import torch
from torch.nn.functional import pad

INT32_MAX = 2**31 - 1


def pieces(x, cost_per_row):
    """Splits x so that a temporary of `cost_per_row` elements for each row stays small."""
    budget = 2**26 if x.is_cuda else 2**18
    return x.split(max(1, budget // max(1, cost_per_row)))


def bits_of(ksub):
    return ksub.bit_length() - 1


def _pack_bits(bits, places):
    octets = pad(bits, (0, -bits.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (octets << torch.tensor(places, dtype=torch.uint8, device=bits.device)).sum(-1).byte()


def _unpack_bits(codes):
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    return (codes[..., None] >> places & 1).flatten(-2)


def pack_codes(indices, bits):
    stream = indices.int()[..., None] >> torch.arange(bits, device=indices.device).int() & 1
    return _pack_bits(stream.flatten(-2).byte(), list(range(8)))


def unpack_codes(codes, m, bits):
    first_bit = torch.arange(m, device=codes.device) * bits
    padded = pad(codes, (0, 2)).int()
    window = sum(padded[..., first_bit // 8 + byte] << 8 * byte for byte in range(3))
    return window >> first_bit % 8 & 2**bits - 1


def lsh_encode(x):
    return _pack_bits((x > 0).byte(), list(range(7, -1, -1)))


def pq_decode(codes, codebook):
    m, ksub, _ = codebook.shape
    indices = unpack_codes(codes, m, bits_of(ksub))
    return codebook[torch.arange(m, device=codes.device), indices].flatten(-2)


def _decoded_heads(codes, codebooks):
    heads = [pq_decode(codes[:, head], book.double()) for head, book in enumerate(codebooks)]
    return torch.stack(heads, 1)


def _within(starts, ends, codes):
    tokens = torch.arange(codes.shape[2], device=codes.device)
    return ((tokens >= starts[:, None]) & (tokens < ends[:, None]))[:, None]


def _attention(queries, keys, values, sees, scale):
    group, outside = queries.shape[1] // keys.shape[1], ~sees[:, None]
    logits = queries.double() @ keys.repeat_interleave(group, 1).mT * scale
    logits = logits.masked_fill(outside, -math.inf)
    weights = logits.softmax(-1).masked_fill(outside, 0)
    return weights @ values.repeat_interleave(group, 1), logits.logsumexp(-1)


def pq_attention(
    queries, key_codes, value_codes, key_codebook, value_codebook, starts, ends, scale=None
):
    keys, values = map(_decoded_heads, (key_codes, value_codes), (key_codebook, value_codebook))
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    return _attention(queries, keys, values, _within(starts, ends, key_codes), scale)


def _attend_to_cache(
    queries, key_codes, value_codes, key_codebook, value_codebook, starts, ends,
    key_basis, value_basis, keys, values, sees, scale,
):  # fmt: skip
    def whole(codes, codebook, basis, exact):
        return torch.cat([_decoded_heads(codes, codebook) @ basis.double(), exact.double()], 2)

    keys = whole(key_codes, key_codebook, key_basis, keys)
    values = whole(value_codes, value_codebook, value_basis, values)
    sees = torch.cat([_within(starts, ends, key_codes).expand(-1, sees.shape[1], -1), sees], 2)
    return _attention(queries, keys, values, sees, scale)[0]


def sq_encode(x, bits=8):
    """In float32, as the choice of a level is. Four bits take the best of eight clippings."""
    x, top = x.float()[..., None, :], 2 ** (bits - 1) - 1
    clippings = 1 - torch.arange(8 if bits == 4 else 1, device=x.device) / 16
    scales = (x.abs().amax(-1).double() / top).float() * clippings
    levels = (x / scales[..., None]).nan_to_num(0).round().clamp(-top - 1, top)
    best = (levels * scales[..., None].double() - x).square().sum(-1).argmin(-1, keepdim=True)
    levels = levels.take_along_dim(best[..., None], -2)[..., 0, :]
    return pack_codes(levels.int() % 2**bits, bits), scales.take_along_dim(best, -1)[..., 0]


def sq_decode(codes, scales, dim, bits=8):
    half = 2 ** (bits - 1)
    return ((unpack_codes(codes, dim, bits) + half) % 2**bits - half) * scales.float()[..., None]


def adc_table(queries, codebook, metric="l2"):
    parts = queries.double().unflatten(-1, (len(codebook), 1, -1))
    return (parts * codebook if metric == "ip" else (parts - codebook).square_()).sum(-1)


def adc_scan(table, codes):
    m, ksub = table.shape[-2:]
    indices = unpack_codes(codes, m, bits_of(ksub)).unsqueeze(-3)
    dims = max(table.dim(), indices.dim())
    table, indices = (x[(None,) * (dims - x.dim())] for x in (table.double(), indices))
    return sum(table[..., i, :].take_along_dim(indices[..., i], -1) for i in range(m))


def _assign(x, codebook):
    labels = []
    for part in pieces(x.reshape(-1, x.shape[-1]), codebook.numel()):
        distances = adc_table(part, codebook)
        least = distances.nan_to_num(math.inf, math.inf).amin(-1, keepdim=True)
        labels.append((distances == least).byte().argmax(-1))
    return torch.cat(labels).view(*x.shape[:-1], len(codebook)).int()


def pq_encode(x, codebook):
    return pack_codes(_assign(x, codebook), bits_of(codebook.shape[1]))


def _residuals(x, centroids):
    lists = _assign(x, centroids[None])[..., 0]
    return lists, x.double() - centroids.double()[lists.flatten()].view(x.shape)


def _centroid_means(x, labels, k, weights=None):
    m = labels.shape[1]
    parts = x.double().unflatten(1, (m, -1))
    weights = ((labels >= 0) & (labels < k)).double() * (1 if weights is None else weights)
    clusters = (labels.clamp(0, k - 1) + torch.arange(m, device=x.device) * k).flatten()
    totals = parts.new_zeros(m * k).index_add_(0, clusters, weights.flatten())
    sums = parts.new_zeros(m * k, parts.shape[2])
    sums.index_add_(0, clusters, (parts * weights[..., None]).flatten(0, 1))
    return (sums / totals[:, None]).nan_to_num(0).unflatten(0, (m, k)), totals.view(m, k)


def l2norm(x, squared=False):
    squares = x.double().square().sum(-1)
    return squares if squared else squares.sqrt()


def argmax(x):
    return x.double().argmax(-1)


def scores(queries, points, metric="l2"):
    """[Q, N]. l2 is summed from differences, so it is as good far from the origin as near it."""
    queries, points = queries.double(), points.double()
    if metric == "ip":
        return queries @ points.T
    if metric == "cosine":  # The queries come normalised.
        lengths = points.norm(dim=1)
        return queries @ points.T / lengths.masked_fill(lengths == 0, 1)
    parts = pieces(queries, points.numel())
    return torch.cat([(part[:, None] - points).square_().sum(-1) for part in parts])


def ivf_scores(queries, probes, centroids, residuals, list_starts, list_ends, metric="l2"):
    """[Q, N], NaN for the rows that a query does not probe."""
    result = queries.new_full((len(queries), len(residuals)), math.nan, dtype=torch.float64)
    for number in probes[probes >= 0].unique().tolist():
        start, end = int(list_starts[number]), int(list_ends[number])
        probing = (probes == number).any(1).nonzero()[:, 0]
        own, centroid, rows = queries[probing].float(), centroids[number], residuals[start:end]
        if metric != "l2":
            result[probing, start:end] = scores(own, centroid.double() + rows, metric)
        else:  # The contract subtracts the centroid first, in float32.
            result[probing, start:end] = scores(own - centroid, rows)
    return result


def hamming_distances(queries, codes):
    ours, theirs = _unpack_bits(queries).double(), _unpack_bits(codes).double()
    return ours.sum(1, keepdim=True) + theirs.sum(1) - 2 * ours @ theirs.T


def top_k(all_scores, k, metric="l2", mask=None):
    """The best k of each row that are neither NaN nor masked, ties to the lowest row."""
    sign = 1 if metric == "l2" else -1
    keys = sign * all_scores + 0.0  # A radix sort may tell -0.0 from 0.0; the sum has only 0.0.
    keys = keys.masked_fill(keys.isnan() if mask is None else keys.isnan() | ~mask, math.nan)
    keys, rows = pad(keys, (0, max(0, k - keys.shape[-1])), value=math.nan).sort(stable=True)
    keys, rows = keys[..., :k], rows[..., :k]
    return sign * keys.masked_fill(keys.isnan(), math.inf), rows.masked_fill(keys.isnan(), -1)


def knn(queries, points, k, metric="l2", mask=None):
    return top_k(scores(queries, points, metric), k, metric, mask)


def pq_search(queries, codebook, codes, k, metric="l2", mask=None):
    return knn(queries, pq_decode(codes, codebook), k, metric, mask)


def ivfpq_search(
    queries, probes, centroids, codebook, codes, list_starts, list_ends, k, metric="l2", mask=None
):
    residuals = pq_decode(codes, codebook)
    probed = ivf_scores(queries, probes, centroids, residuals, list_starts, list_ends, metric)
    return top_k(probed, k, metric, mask)


def _probe_and_search(
    queries,
    centroids,
    codebook,
    codes,
    ids,
    list_starts,
    list_ends,
    nprobe,
    k,
    metric="l2",
    mask=None,
):
    probes = knn(queries, centroids, nprobe, metric)[1]
    lists = centroids, codebook, codes, list_starts, list_ends
    scores, rows = ivfpq_search(queries, probes, *lists, k, metric, mask)
    return scores, rows, ids[rows].masked_fill(rows < 0, -1)


def _normalize(x):
    lengths = x.double().norm(dim=-1, keepdim=True)
    return x / lengths.masked_fill(lengths == 0, 1)


def _rotate(x, rotation):
    return x.double() @ rotation.double().T


def index_scores(queries, rows, centroids, list_starts, list_ends, nprobe, count, metric, offsets):
    """[Q, N] for the search of an index, whose `rows` are relative to `offsets` [L, D]."""
    if list_starts is None:
        probes = torch.zeros(len(queries), 1, dtype=torch.int64, device=queries.device)
        list_starts, list_ends = torch.tensor([[0], [count]])
    else:
        probes = knn(queries, centroids, nprobe, metric.replace("cosine", "ip"))[1]
    offsets = rows.new_zeros(len(list_starts), rows.shape[1]) if offsets is None else offsets
    return ivf_scores(queries, probes, offsets, rows, list_starts, list_ends, metric)


def fine_values(vectors, vector_scales):
    values = vectors.view(torch.int8) if vectors.dtype == torch.uint8 else vectors
    return values.float() * vector_scales.float()[:, None]


def candidate_scores(queries, rows, values, center, metric):
    """[Q, N] against `center + values`, NaN but for each query's `rows`."""
    one_list = (
        rows.new_zeros(len(rows), 1),
        center[None],
        values,
        *torch.tensor([[0], [len(values)]]),
    )
    is_chosen = torch.zeros(len(rows), len(values) + 1, dtype=torch.bool, device=rows.device)
    is_chosen.scatter_(1, rows.where((rows >= 0) & (rows < len(values)), len(values)), True)
    return ivf_scores(queries, *one_list, metric).where(is_chosen[:, :-1], math.nan)


def _refine(queries, rows, vectors, vector_scales, vector_center, k, metric="l2"):
    queries = _normalize(queries) if metric == "cosine" else queries
    values = fine_values(vectors, vector_scales)
    return top_k(candidate_scores(queries, rows, values, vector_center, metric), k, metric)


def _second_stage(queries, first_stage, ids, k, metric, refine=0, **fine):
    scores, found = first_stage(k * max(1, refine))
    if refine > 0:
        scores, found = _refine(queries, found, k=k, metric=metric, **fine)
    return scores, found, pad(ids, (0, 1), value=-1)[found]


LIST_ARGUMENTS = "centroids", "list_starts", "list_ends", "nprobe", "count"


def _search_index(queries, rows, offsets, metric="l2", mask=None, rotation=None, **rest):
    placed = _normalize(queries) if metric == "cosine" else queries
    placed = placed if rotation is None else _rotate(placed, rotation)
    lists = [rest.pop(name) for name in LIST_ARGUMENTS]
    all_scores = index_scores(placed, rows, *lists, metric, offsets)
    return _second_stage(
        queries, lambda k: top_k(all_scores, k, metric, mask), metric=metric, **rest
    )


def _search_points(queries, points, **rest):
    return _search_index(queries, points, None, **rest)


def _search_pq_codes(queries, codebook, codes, **rest):
    return _search_index(queries, pq_decode(codes, codebook), rest["centroids"], **rest)


def _search_scalar_codes(queries, codes, scales, bits, **rest):
    rows = sq_decode(codes, scales, queries.shape[-1], bits)
    return _search_index(queries, rows, rest["centroids"], **rest)


def _search_bits(queries, hashed, codes, mask, rotation, **rest):
    count = [rest.pop(name) for name in LIST_ARGUMENTS][-1]
    return _second_stage(
        queries, lambda k: hamming_topk(hashed, codes[:count], k, True, mask[:count]), **rest
    )


def _counting(search):
    def count(thresholds, **rest):
        scores, rows, _ = search(k=len(rest["ids"]), **rest)
        sign = 1 if rest["metric"] == "l2" else -1
        return ((sign * scores <= sign * thresholds.double()[:, None]) & (rows >= 0)).sum(1)

    return count


_count_points = _counting(_search_points)
_count_pq_codes = _counting(_search_pq_codes)
_count_scalar_codes = _counting(_search_scalar_codes)
_count_bits = _counting(_search_bits)


def hamming_topk(queries, codes, k, sorted=True, mask=None):
    parts = pieces(queries, 2 * len(codes))
    found = [top_k(hamming_distances(part, codes), k, mask=mask) for part in parts]
    distances, rows = (torch.cat(halves) for halves in zip(*found, strict=True))
    distances = distances.clamp(max=INT32_MAX).int()
    if sorted:
        return distances, rows
    order = rows.masked_fill(rows < 0, len(codes)).argsort(stable=True)
    return distances.gather(1, order), rows.gather(1, order)
