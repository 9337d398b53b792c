"""The files that Faiss writes open with its reconstructions' neighbours, or are refused by name."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import torchpq
from faiss_indexes import DIM, IDS, IP, L2, QUERIES, X, faiss, trained
from torchpq.nn import FlatIndex, IVFFlatIndex, IVFPQIndex, PQIndex, from_state_dict

COUNT = 301  # fills no whole block of FastScan
# Off the origin and with a range for each channel, so that a lost bias or range shows.
DATA = X[:COUNT] * np.linspace(0.5, 2, DIM, dtype=np.float32) + 1
CONVERTS = {
    FlatIndex: [
        "Flat", "SQfp16", "SQbf16", "HNSW8", "HNSW8,SQfp16", "PCA8,Flat", "PCAR8,SQfp16",
        "PCA8,Flat,RFlat",
    ],
    IVFFlatIndex: [
        "IVF4,Flat", "IVF4,SQfp16", "PCA8,IVF4,Flat", "IVF4_HNSW8,Flat", "IVF16(RCQ2x2),Flat",
        "PCA8,IVF4,SQfp16,RFlat",
    ],
    PQIndex: [
        "SQ8", "SQ6", "SQ4", "HNSW8,SQ8", "PQ4x4fs", "PQ8x4fs_64", "PQ1x4fs", "IVF4,PQ4x4fs",
        "OPQ4_8,PQ4x4np", "PCA8,PQ4x4np", "PCA15,SQ4", "PCA16,SQ8", "Pad20,PQ5x4fs",
        "PQ4x4fs,RFlat", "PCA8,PQ4x4np,Refine(SQ8)", "RR20,PQ4x4np,RFlat",
    ],
    IVFPQIndex: [
        "IVF4,SQ8", "IVF4,SQ4", "IVF4,PQ4x4fsr", "IVF4,PQ8x4fsr_64", "OPQ4_8,IVF4_HNSW8,PQ4x8np",
        "PCAR8,IVF4,SQ8", "RR16,PCA8,IVF4,PQ4x4np", "IVF16(PQ4x3np),PQ4x4np",
        "IVF16(PQ4x4fs),PQ4x4np", "IVF16(IVF2,PQ4x4fs,RFlat),SQ4", "IVF4,PQ4x4np,Refine(SQfp16)",
        "OPQ4_8,IVF4,PQ4x4fsr,RFlat",
    ],
}  # fmt: skip


def filled(description, metric=L2):
    index = trained(description, metric, DATA)
    index.add(DATA)
    return index


@pytest.fixture
def written(tmp_path):
    def write(index):
        is_binary = isinstance(index, faiss.IndexBinary)
        (faiss.write_index_binary if is_binary else faiss.write_index)(index, str(tmp_path / "x"))
        return tmp_path / "x"

    return write


def assert_searches(module, vectors, ids=None):
    """With all rows in reach, it finds the best of ``vectors``, and gives their scores."""
    ids = np.arange(len(vectors)) if ids is None else ids
    vectors, queries = torch.from_numpy(vectors).double(), torch.from_numpy(QUERIES).double()
    if module.metric == "cosine":
        vectors, queries = normalize(vectors), normalize(queries)
    is_l2 = module.metric == "l2"
    exact = torch.cdist(queries, vectors).square() if is_l2 else queries @ vectors.T
    module = from_state_dict(module.state_dict())
    module.refine *= COUNT
    scores, found = module(QUERIES, 8, nprobe=1000)
    rows = (found[..., None] == torch.from_numpy(ids)).byte().argmax(-1)
    tolerance = 1e-2 if module.refine else 1e-4  # float16 values
    for expected in (exact.topk(8, largest=not is_l2).values, exact.gather(1, rows)):
        torch.testing.assert_close(scores.double(), expected, rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("metric", [L2, IP], ids=["l2", "ip"])
@pytest.mark.parametrize(
    ("description", "kind"), [(name, kind) for kind, names in CONVERTS.items() for name in names]
)
def test_a_file_gives_the_neighbours_of_its_reconstructions(description, kind, metric, written):
    index = filled(description, metric)
    module = torchpq.from_faiss(written(index))
    assert (type(module), module.metric) == (kind, "l2" if metric == L2 else "ip")
    assert_searches(module, index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize(
    "description",
    ["L2norm,Flat", "L2norm,PCA8,IVF4,Flat", "L2norm,OPQ4_8,IVF4,SQ8", "RR16,L2norm,SQ4"],
)
def test_l2norm_gives_the_cosine(description, written):
    index = filled(description, IP)
    module = torchpq.from_faiss(written(index))
    assert module.metric == "cosine"
    assert_searches(module, index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize(
    ("description", "metric", "kind"),
    [
        ("OPQ4_20,IVF4,PQ4x4np", IP, IVFPQIndex),
        ("OPQ4_20,IVF4,PQ4x4np", L2, IVFFlatIndex),
        ("L2norm,RR20,PQ4x4np", IP, FlatIndex),
        ("IMI2x2,PQ4x4np", L2, IVFPQIndex),
        ("HNSW8_PQ4x4np", L2, PQIndex),
    ],
)
def test_indexes_whose_conversion_depends_on_the_metric(description, metric, kind, written):
    index = filled(description, metric)
    module = torchpq.from_faiss(written(index))
    assert type(module) is kind
    assert_searches(module, index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize(
    ("description", "kind"),
    [("IVF4,PQ4x4np", PQIndex), ("IVF4,SQ8", PQIndex), ("IVF4,SQfp16", IVFFlatIndex)],
)
def test_lists_without_residuals(description, kind, written):
    index = faiss.index_factory(DIM, description)
    index.by_residual = False
    index.train(DATA)
    index.add(DATA)
    module = torchpq.from_faiss(written(index))
    assert (type(module), getattr(module, "dtype", torch.float16)) == (kind, torch.float16)
    assert_searches(module, index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize(
    "kind", ["4bit_uniform", "8bit_uniform", "8bit_direct", "8bit_direct_signed"]
)
def test_scalar_codes_with_one_range(kind, written):
    index = faiss.IndexScalarQuantizer(DIM, getattr(faiss.ScalarQuantizer, "QT_" + kind))
    index.train(DATA)
    index.add(np.abs(DATA))
    assert_searches(torchpq.from_faiss(written(index)), index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize("metric", [L2, IP], ids=["l2", "ip"])
def test_narrowing_twice_shifts_the_reconstructions_but_keeps_the_neighbours(metric, written):
    index = filled("PCA12,RR8,IVF4,SQ8", metric)
    expected = faiss.knn(QUERIES, index.reconstruct_n(0, COUNT), 5, metric)[1]
    assert torchpq.from_faiss(written(index))(QUERIES, 5, nprobe=4)[1].tolist() == expected.tolist()


def test_an_l2_quantizer_under_the_inner_product(written):
    index = faiss.IndexIVFPQ(faiss.IndexFlatL2(DIM), DIM, 4, 4, 4, IP)
    index.train(DATA)
    index.add(DATA)
    module = torchpq.from_faiss(written(index))
    assert (type(module), module.metric) == (IVFPQIndex, "ip")
    assert_searches(module, index.reconstruct_n(0, COUNT))


@pytest.mark.parametrize(
    "description",
    ["IDMap2,Flat", "IDMap,HNSW8", "IDMap2,PCA8,IVF4,PQ4x4fsr,RFlat", "IVF4,PQ4x4fs", "IVF4,SQ8"],
)
def test_ids_carry_over(description, written):
    index = trained(description, L2, DATA)
    index.add_with_ids(DATA, IDS[:COUNT])
    vectors = filled(description.removeprefix("IDMap2,").removeprefix("IDMap,")).reconstruct_n()
    assert_searches(torchpq.from_faiss(str(written(index))), vectors, IDS[:COUNT])


@pytest.mark.parametrize(
    "description", ["PCA8,IVF12,Flat", "PCA8,IVF12,SQ8", "PCA8,IVF12,PQ8x4np,Refine(SQfp16)"]
)
def test_few_probes_and_later_adds_go_as_in_faiss(description, written):
    index = filled(description)
    faiss.extract_index_ivf(index).nprobe = 2
    if "Refine" in description:
        index.k_factor = 3
    module = torchpq.from_faiss(written(index))
    assert module(QUERIES, 5)[1].tolist() == index.search(QUERIES, 5)[1].tolist()
    near = DATA[:20] * 0.9
    index.add(near)
    module.add(near)
    assert module(near, 1)[1].tolist() == index.search(near, 1)[1].tolist()


def test_a_refinement_keeps_its_precision(written):
    index = filled("PQ4x4np,Refine(SQfp16)")
    stored = torchpq.from_faiss(written(index)).reconstruct(np.arange(COUNT), refined=True)
    np.testing.assert_allclose(stored, index.reconstruct_n(0, COUNT), rtol=0, atol=1e-6)
    index = trained("PQ4x4np,RFlat", L2, DATA + 5000)
    index.add(DATA + 5000)
    stored = torchpq.from_faiss(written(index)).reconstruct(np.arange(COUNT), refined=True)
    np.testing.assert_allclose(stored, DATA + 5000, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "description", ["Flat", "PQ4x4fs,RFlat", "PCA8,IVF4,SQfp16", "IVF4,PQ4x4fsr"]
)
def test_an_empty_index_can_be_filled(description, written):
    module = torchpq.from_faiss(written(trained(description, L2, DATA)))
    assert module.ntotal == 0
    ids = module.add(DATA)
    assert_searches(module, module.reconstruct(ids, refined=module.refine > 0).numpy())


def signs_of_faiss(x):
    codes = np.empty((len(x), DIM // 8), np.uint8)
    faiss.real_to_binary(x.size, faiss.swig_ptr(x), faiss.swig_ptr(codes))
    return codes


@pytest.mark.parametrize(
    "description", ["BFlat", "BIVF4", "BHNSW8", "BHash4", "BHash2x4", "floats"]
)
def test_binary_files(description, written):
    codes = signs_of_faiss(X[:COUNT])
    if description == "floats":
        index = faiss.IndexBinaryFromFloat(faiss.IndexFlatL2(DIM))
    else:
        index = faiss.index_binary_factory(DIM, description)
    index.train(codes)
    index = faiss.IndexBinaryIDMap2(index)
    index.add_with_ids(codes, IDS[:COUNT])
    module = torchpq.from_faiss(written(index))
    assert module.reconstruct(IDS[:COUNT]).tolist() == codes.tolist()


def test_floats_are_hashed_in_the_order_of_the_stored_bits(written):
    index = faiss.IndexBinaryFlat(DIM)
    index.add(signs_of_faiss(X))
    expected, path = index.search(signs_of_faiss(QUERIES), 8)[0].tolist(), written(index)
    module = from_state_dict(torchpq.from_faiss(path, bit_order="little").state_dict())
    assert module(QUERIES, 8)[0].tolist() == expected
    assert module(signs_of_faiss(QUERIES), 8)[0].tolist() == expected
    assert torchpq.from_faiss(path)(QUERIES, 8)[0].tolist() != expected
    with pytest.raises(ValueError, match='bit_order must be "big" or "little"'):
        torchpq.from_faiss(path, bit_order="lsb")
    with pytest.raises(ValueError, match="for binary indexes"):
        torchpq.from_faiss(filled("Flat"), bit_order="little")


@pytest.mark.parametrize(
    ("description", "metric", "error", "cause"),
    [
        ("LSH", L2, TypeError, "IndexLSH"),
        ("RQ2x4", L2, TypeError, "IndexResidualQuantizer"),
        ("IVF4,FlatDedup", L2, TypeError, "IndexIVFFlatDedup"),
        ("PCA8,IVF4,PQ2+2", L2, TypeError, "IndexIVFPQR"),
        ("ITQ8,Flat", L2, ValueError, "ITQTransform"),
        ("PCAW8,Flat", L2, ValueError, "PCAMatrix.*whitens"),
        ("L2norm,PQ4x4np", L2, ValueError, "NormalizationTransform"),
        ("PCA8,L2norm,Flat", IP, ValueError, "PCAMatrix.*before L2norm"),
        ("Flat", faiss.METRIC_L1, ValueError, "neither L2 nor inner product"),
    ],
)
def test_other_indexes_are_refused_by_name(description, metric, error, cause, written):
    with pytest.raises(error, match=cause):
        torchpq.from_faiss(written(trained(description, metric, DATA)))


def test_a_quantizer_without_readable_centroids_is_refused(written):
    index = faiss.IndexIVFFlat(faiss.index_factory(DIM, "IDMap,Flat"), DIM, 4)
    index.quantizer.add_with_ids(DATA[:4], np.arange(4))
    index.is_trained = True
    with pytest.raises(ValueError, match=r"its quantizer \(IndexIDMap"):
        torchpq.from_faiss(written(index))


def test_contents_that_no_index_can_hold_are_refused(written):
    with pytest.raises(ValueError, match=r"IndexIVFScalarQuantizer.*not trained"):
        torchpq.from_faiss(written(faiss.index_factory(DIM, "IVF4,SQ8")))
    index = filled("IVF4,Flat")
    index.replace_invlists(None)
    with pytest.raises(ValueError, match="without its lists"):
        torchpq.from_faiss(written(index))
    index = faiss.index_factory(DIM, "IDMap,Flat")
    index.add_with_ids(DATA[:2], np.array([7, 7]))
    with pytest.raises(ValueError, match="7 repeats"):
        torchpq.from_faiss(written(index))
    index.add_with_ids(DATA[:1] * np.nan, np.array([9]))
    with pytest.raises(ValueError, match="id 9 is not finite"):
        torchpq.from_faiss(written(index))


@pytest.mark.parametrize("description", ["Flat", "IDMap2,PCA8,IVF4_HNSW4,PQ4x4fs,RFlat", "binary"])
def test_a_file_that_is_cut_short_is_refused(description, written):
    if description == "binary":
        index = faiss.IndexBinaryFlat(DIM)
        index.add(signs_of_faiss(DATA))
    else:
        index = trained(description, L2, DATA)
        index.add_with_ids(DATA, IDS[:COUNT]) if "IDMap" in description else index.add(DATA)
    path = written(index)
    whole = path.read_bytes()
    for size in [*range(1, len(whole), len(whole) // 60), 4, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is cut short"):
            torchpq.from_faiss(path)


def test_lists_in_a_file_of_their_own(written, tmp_path):
    index, data = trained("IVF4,SQ8", L2, DATA), tmp_path / "lists.ivfdata"
    lists = faiss.OnDiskInvertedLists(4, index.code_size, str(data))
    index.replace_invlists(lists)
    index.add(DATA)
    assert_searches(torchpq.from_faiss(written(index)), index.reconstruct_n(0, COUNT))
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"lists\.ivfdata', is cut short"):
        torchpq.from_faiss(tmp_path / "x")


def test_a_file_that_is_no_index_is_refused(tmp_path):
    path = tmp_path / "knn.index"
    with pytest.raises(FileNotFoundError, match=r"knn\.index"):
        torchpq.from_faiss(path)
    for data, cause in [
        (b"", "is empty"),
        (b"version https://git-lfs", "is no index.*git-lfs"),
        (b"\x93NUMPY\x01\x00", "is no index.*NUMPY"),
        (b"IBM mainframes", "is no index"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=rf"knn\.index' {cause}"):
            torchpq.from_faiss(path)
