"""Each kind of work: its call, checked here before anything is timed, and its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.testing import assert_close

import torchpq
from benchmarks import baselines, contenders, data, measure, peers
from benchmarks.contenders import Load, Ours, Point
from benchmarks.data import Layout
from benchmarks.measure import Call


@dataclass
class Trial:
    call: Call
    # Bytes, flops or bit pairs that the work needs; the slowest at its ceiling sets the floor.
    work: dict[str, float] = field(default_factory=dict)
    # Each makes a peer's call. None is made unless it will be timed.
    peers: dict[str, Callable[[], Call]] = field(default_factory=dict)
    recall: float | None = None
    peer_recall: Callable[[], float] | None = None
    clock: Callable[[Call, str], float] = measure.wall_time
    note: str = ""
    least_recall: float = 0
    baseline: Call | None = None  # the same search without its filter, or its backward
    # Peers at their fastest settings for that recall, which they time as they look for them.
    tuned_peers: Callable[[], list[Point]] = list
    costs: dict[str, float] = field(default_factory=dict)  # what a row may set limits to


def compiled(function: Callable[..., object], *arguments: Tensor) -> Callable[[], Call]:
    def make() -> Call:
        fused = torch.compile(function, dynamic=False)
        fused(*arguments)
        return lambda: fused(*arguments)

    return make


def check_search(index: data.Index, queries: Tensor, k: int) -> Tensor:
    """The ids found. Scores must be those of their vectors, whatever batch a query is part of."""
    scores, ids = index(queries, k)
    some = torch.linspace(0, len(queries) - 1, min(len(queries), 8)).long().tolist()
    real = ids[some] >= 0
    vectors = index.reconstruct(ids[some], **{"refined": True} if index.refine else {}).double()
    asked = queries[some, None].double()
    if index.metric == "cosine":
        asked = torch.nn.functional.normalize(asked, dim=-1)
    wanted = ((asked - vectors).square() if index.metric == "l2" else asked * vectors).sum(-1)
    # reconstruct adds centroid and residual in float32, which costs digits far from the origin.
    assert_close(scores[some].double()[real], wanted[real], rtol=1e-3, atol=1e-5)
    alone = torch.cat([index(queries[number, None], k)[0] for number in some])
    assert_close(scores[some], alone, rtol=1e-4, atol=1e-6)
    return ids


def scan_work(corpus: data.Corpus, layout: Layout, count: int, nprobe: int) -> dict[str, float]:
    rows, dim = corpus.base.shape
    scanned = count * rows * (nprobe / layout.nlist if layout.nlist else 1)
    return {"flops": 2 * scanned * dim, "bytes": min(scanned, rows) * layout.code_bytes(dim)}


def search(device: str, name: str, layout: Layout, count: int, k: int, batch: int = 0) -> Trial:
    """`count` queries through the whole module, `batch` to a call if that is given."""
    corpus = data.corpus(name, device)
    index, queries = data.index(layout, corpus), corpus.queries[:count]
    judged = corpus.queries[: max(count, corpus.judged)]
    found = check_search(index, judged, k)
    check_search(index, queries, k)
    truth, batches = data.truth(corpus, k), queries.split(batch or count)
    trial = Trial(
        lambda: [index(part, k) for part in batches],
        scan_work(corpus, layout, count, layout.nprobe),
        recall=baselines.recall(found, truth),
    )

    def faiss_search() -> Call:
        peer, arrays = data.faiss_index(layout, corpus), [part.numpy() for part in batches]
        return lambda: [peer.search(array, k) for array in arrays]

    def faiss_recall() -> float:
        _, ids = data.faiss_index(layout, corpus).search(judged.numpy(), k)
        return baselines.recall(torch.from_numpy(ids), truth)

    def dense_search() -> Call:
        peer = baselines.DenseSearch(corpus.base)
        return lambda: peer(queries, k)

    if device == "cpu":
        trial.peers, trial.peer_recall = {"Faiss": faiss_search}, faiss_recall
    elif not layout.nlist:
        trial.peers = {"torch": dense_search}
    return trial


def search_at_recall(device: str, name: str, layout: Layout, recall: float, load: Load) -> Trial:
    """A search at the least nprobe that reaches `recall`, beside peers that reach it too."""
    corpus = data.corpus(name, device)
    ours = contenders.built(Ours, corpus, layout)
    assert ours, f"{layout} could not be built"
    settings = ours.tune(recall)
    found, call = ours.recall(settings), ours.call(load, settings)
    check_search(ours.index, load.batches(corpus)[0], contenders.K)
    seconds = ours.warm_build_seconds
    chosen = "".join(f" {name}={value}" for name, value in settings.items())
    return Trial(
        call,
        scan_work(corpus, layout, load.count, settings.get("nprobe", 0)),
        recall=found,
        clock=load.clock,
        note=f"{layout}{chosen}, {ours.bytes_per_vector:.0f} B, built in {seconds:.2f} s",
        least_recall=recall,
        tuned_peers=lambda: [
            point for peer in peers.available(corpus) if (point := peer.fastest(load, recall))
        ],
        costs={"bytes_per_vector": ours.bytes_per_vector, "build_seconds": seconds},
    )


def random_bytes(device: str, *shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def hamming(device: str, rows: int, bits: int, count: int, k: int) -> Trial:
    queries, codes = random_bytes(device, count, bits // 8), random_bytes(device, rows, bits // 8)
    some = slice(None, None, max(1, count // 8))
    products = torch.cat(
        [baselines.signs(queries[some]) @ baselines.signs(part).T for part in codes.split(2**16)], 1
    )
    wanted = ((bits - products.int()) // 2).sort(stable=True)
    for got, best in zip(torchpq.hamming_topk(queries, codes, k), wanted, strict=True):
        assert_close(got[some], best[:, :k])

    def sign_product() -> Call:
        ours, theirs = baselines.signs(queries), baselines.signs(codes)
        return lambda: (ours @ theirs.T).topk(k)

    def faiss_search() -> Call:
        peer = data.load_faiss().IndexBinaryFlat(bits)
        peer.add(codes.numpy())
        return lambda: peer.search(queries.numpy(), k)

    return Trial(
        lambda: torchpq.hamming_topk(queries, codes, k),
        {"bit_pairs": count * rows * bits, "bytes": codes.nbytes},
        {"torch": sign_product} if device == "cuda" else {"Faiss": faiss_search},
    )


def encode(device: str, rows: int, dim: int, m: int, dtype: torch.dtype) -> Trial:
    x = torch.randn(rows, dim, dtype=dtype, device=device)
    codebook = torch.randn(m, 256, dim // m, dtype=dtype, device=device)
    some = slice(None, None, rows // 257)

    def errors(codes: Tensor) -> Tensor:
        differences = baselines.decode(codes, codebook).double() - x[some]
        return differences.unflatten(1, (m, -1)).square().sum(-1)

    wanted = errors(baselines.encode_by_differences(x[some], codebook))
    assert_close(errors(torchpq.pq_encode(x, codebook)[some]), wanted, rtol=2e-6, atol=0)

    def faiss_encode() -> Call:
        faiss = data.load_faiss()
        peer = faiss.ProductQuantizer(dim, m, 8)
        faiss.copy_array_to_vector(codebook.flatten().numpy(), peer.centroids)
        return lambda: peer.compute_codes(x.numpy())

    torch_peers = {
        "torch": lambda: lambda: baselines.encode_by_products(x, codebook),
        "torch.compile": compiled(baselines.encode_by_differences, x, codebook),
    }
    return Trial(
        lambda: torchpq.pq_encode(x, codebook),
        {"flops": 2 * x.numel() * 256, "bytes": x.nbytes + rows * m},
        torch_peers if device == "cuda" else {"Faiss": faiss_encode},
    )


def decode(device: str, rows: int, dim: int, m: int, dtype: torch.dtype) -> Trial:
    codes = random_bytes(device, rows, m)
    codebook = torch.randn(m, 256, dim // m, dtype=dtype, device=device)
    decoded = torchpq.pq_decode(codes, codebook)
    assert torch.equal(decoded, baselines.decode(codes, codebook)), "wrong vectors"
    return Trial(
        lambda: torchpq.pq_decode(codes, codebook),
        {"bytes": codes.nbytes + decoded.nbytes},
        {
            "torch": lambda: lambda: baselines.decode(codes, codebook),
            "torch.compile": compiled(baselines.decode, codes, codebook),
        },
    )


def build(device: str) -> Trial:
    corpus, layout = data.corpus("sift1m", device), data.IVF
    trial = search(device, "sift1m", layout, 1, 10)  # Judges the index that this call builds.
    peers = {"Faiss": lambda: lambda: layout.build_faiss(corpus)} if device == "cpu" else {}
    return Trial(lambda: layout.build(corpus), {}, peers, trial.recall, trial.peer_recall)


def kmeans(device: str, clusters: int, iterations: int, faiss_error: float) -> Trial:
    x = data.corpus("sift1m", device).base
    centroids, labels = torchpq.kmeans(x, clusters, iterations=iterations)
    error = (x - centroids[labels]).square().sum(1).mean().item()
    assert error <= 1.01 * faiss_error, f"mean squared error {error:.0f}, Faiss {faiss_error}"
    return Trial(
        lambda: torchpq.kmeans(x, clusters, iterations=iterations),
        {"flops": 2 * x.numel() * clusters * iterations},
        note=f"mean squared error {error:,.0f}, Faiss {faiss_error:,}",
    )


def reduce_rows(device: str, op: str, rows: int, width: int, dtype: torch.dtype) -> Trial:
    """l2norm or argmax. On the CPU the shape is cut to 64 MiB, by rows unless they are few."""
    if device == "cpu":
        elements = 2**26 // dtype.itemsize
        width = min(width, elements // min(rows, 8))
        rows = min(rows, elements // width)
    x = torch.randn(rows, width, dtype=dtype, device=device)
    ours = getattr(torchpq, op)

    def theirs() -> Tensor:
        return x.argmax(-1) if op == "argmax" else torch.linalg.vector_norm(x, dim=-1)

    got = ours(x)
    if op == "argmax":
        assert_close(got, theirs())
    else:
        wanted = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64)
        assert_close(got.double(), wanted, rtol=1e-5, atol=0)
    clock = measure.graph_time if device == "cuda" else measure.wall_time
    work = {"bytes": x.nbytes + got.nbytes}
    return Trial(lambda: ours(x), work, {"torch": lambda: theirs}, clock=clock)
