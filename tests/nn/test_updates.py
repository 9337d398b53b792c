import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import reference
from nn.helpers import (
    DIM,
    MAKERS,
    assert_same,
    assert_searches_right,
    decoded_rows,
    every_kind,
    filled,
    fitted,
    four_corners,
    lists_in,
    main_kinds,
    quantized_kinds,
    refining_rows,
    vectors,
)
from torchpq import _inputs
from torchpq.nn import HammingIndex


def held_bytes(index):
    return sum(buffer.untyped_storage().nbytes() for buffer in index.buffers())


def codes_by_id(index):
    state = index.state_dict()
    codes = state["points" if "points" in state else "codes"]
    return dict(zip(state["ids"].tolist(), codes.tolist(), strict=True))


@quantized_kinds
def test_add_stores_the_nearest_list_and_codewords(kind, device):
    index, x = fitted(kind, device), vectors(200, 1, device)
    assert index.add(x).tolist() == list(range(200))
    state = index.state_dict()
    x = (normalize(x) if index.metric == "cosine" else x)[state["ids"]]
    if index.refine:
        torch.testing.assert_close(refining_rows(state).float(), x, rtol=2**-11, atol=2**-12)
    if index.rotation is not None:
        x = x @ index.rotation.T
    if "centroids" in state:
        assert_same(lists_in(state), reference.knn(x, index.centroids, 1)[1][:, 0])
        x = x - index.centroids[lists_in(state)]
    assert_same(state["codes"], reference.pq_encode(x, index.codebook))


@quantized_kinds
def test_reconstruct(kind, device):
    index = filled(kind, device)
    state = index.state_dict()
    expected = decoded_rows(state).float()
    expected = normalize(expected) if index.metric == "cosine" else expected
    torch.testing.assert_close(index.reconstruct(state["ids"]), expected)
    first = state["ids"][0].item()
    padded = index.reconstruct([[first, -1], [-1, first]])
    torch.testing.assert_close(padded, torch.eye(2, device=device)[..., None] * expected[0])
    assert index.reconstruct(first).shape == (DIM,)
    assert index.reconstruct([]).shape == (0, DIM)
    for absent in (1, -2, 10**12):
        with pytest.raises(ValueError, match=f"id {absent} is not in the index"):
            index.reconstruct([0, absent])


@every_kind
def test_remove_leaves_the_other_ids_alone(kind, device):
    index = filled(kind, device)
    before = codes_by_id(index)
    assert index.remove(torch.tensor([0, 0, 1, -1, 10**15])) == 1
    assert index.remove(torch.arange(100, 700).view(2, -1)) == 200
    assert index.remove([]) == 0
    assert index.ntotal == 99
    assert codes_by_id(index) == {i: c for i, c in before.items() if 0 < i < 100 or i >= 700}
    assert_searches_right(index, vectors(5, 2, device), 120)


@every_kind
def test_replace_updates_present_ids_and_adds_the_others(kind, device):
    index, alone, x = filled(kind, device), fitted(kind, device), vectors(4, 5)
    before, ids = codes_by_id(index), torch.tensor([6, 5, 897, 2000])
    with pytest.raises(ValueError, match=r"id 6 is already in the index.*replace=True"):
        index.add(x, ids)
    assert_same(index.add(x, ids, replace=True), alone.add(x, ids))
    assert index.ntotal == 302
    assert codes_by_id(index) == before | codes_by_id(alone)


def test_automatic_ids_are_never_reused_until_reset(device):
    index, row = four_corners(device), torch.zeros(1, 2)
    index.remove([0])
    assert index.add(row).tolist() == [4]
    index.remove(index.add(row, [99]))
    assert index.add(row).tolist() == [100]
    index.reset()
    assert index.ntotal == 0
    assert index.add(row).tolist() == [0]
    index.add(row, [2**63 - 1])
    with pytest.raises(ValueError, match="overflow"):
        index.add(row)


@main_kinds
def test_add_keeps_leading_dimensions_and_shares_no_memory(kind, device):
    index, ids = fitted(kind, device), torch.arange(6, device=device).view(2, 3)
    returned = index.add(vectors(6, 1).view(2, 3, DIM).requires_grad_(), ids)
    assert_same(returned, ids)
    ids += 100
    returned += 200
    assert index.add(vectors(1, 1)[0]).item() == 6
    assert index.add(vectors(0, 1)).shape == (0,)
    assert sorted(codes_by_id(index)) == list(range(7))
    assert not any(buffer.requires_grad for buffer in index.buffers())


@pytest.mark.parametrize("kind", ["flat", "ivf-rotate-refine", "ivf-cosine-rotate"])
def test_arrays_as_users_bring_them(kind, device, tmp_path, monkeypatch, recwarn):
    x = torch.randint(0, 256, (120, DIM), dtype=torch.uint8).numpy()

    def state_from(rows):
        index = MAKERS[kind]().to(device).fit(rows)
        index.add(rows, np.arange(120, dtype=np.uint32)[::-1])
        return index.state_dict()

    expected = state_from(torch.from_numpy(x).float().to(device))
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setattr(_inputs, "chunk_rows", lambda *_: 50)
    backwards = x[::-1].astype(np.float32)[::-1]
    for rows in (np.load(tmp_path / "x.npy", mmap_mode="r"), x.astype(">f8"), backwards):
        assert_same(state_from(rows), expected)
    assert not recwarn


@pytest.mark.parametrize("code_bytes", [1, 3, 6, 12, 32])
def test_a_new_layout_keeps_rows_of_any_width(code_bytes, device):
    index = HammingIndex(8 * code_bytes).to(device)
    codes = torch.randint(256, (300, code_bytes), dtype=torch.uint8)
    for part in codes.split(100):
        index.add(part)
    assert_same(index.state_dict()["codes"], codes)


@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_uploads_do_not_overtake_a_busy_gpu(pinned, monkeypatch):
    index, expected, x = fitted("ivf", "cuda"), fitted("ivf", "cuda"), vectors(1000, 1, "cuda")
    expected.add(x)
    host = torch.zeros(x.shape, pin_memory=pinned)
    monkeypatch.setattr(_inputs, "chunk_rows", lambda *_: 100)

    def late(chunk):
        torch.cuda._sleep(10**7)
        return chunk.clone()

    late(x)
    host.copy_(x, non_blocking=True)
    assert_same(torch.cat([late(c) for _, c in _inputs.chunks(host, x.device, "", False)]), x)
    index.add(host)
    assert_same(index.state_dict(), expected.state_dict())


def test_fit_samples_from_all_of_a_sorted_stream(device, monkeypatch):
    monkeypatch.setattr(_inputs, "chunk_rows", lambda *_: 30_000)
    x = torch.arange(2).repeat_interleave(70_000)[:, None].expand(-1, 2) * 10
    index = four_corners(device)
    index.reset()
    assert index.fit(x).codebook.flatten(1).sort().values.tolist() == [[0, 10]] * 2


@every_kind
def test_fit_is_seeded_and_adds_nothing(kind, device):
    before = torch.get_rng_state()
    index = MAKERS[kind]().to(device).fit(vectors(400, 0))
    assert torch.equal(torch.get_rng_state(), before)
    assert index.ntotal == 0
    assert_same(index.state_dict(), fitted(kind, device).state_dict())
    if index.state_dict().keys() & {"codebook", "centroids", "rotation"}:
        with pytest.raises(AssertionError):
            assert_same(index.fit(vectors(400, 0), seed=1).state_dict(), fitted(kind).state_dict())


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_inner_product_files_a_vector_where_its_like_will_probe(device, scale):
    x = vectors(400, 0, device) * torch.rand(400, 1, device=device) * scale
    x[::4] = 0
    index = MAKERS["ivf-ip"]().to(device).fit(x)
    index.add(x := x[x.any(1)])
    index.nprobe = 1
    assert (index(x, 300)[1] == torch.arange(300, device=device)[:, None]).any(1).all()


def test_progress_bars_appear_only_on_request(capsys):
    fitted("ivf").fit(vectors(100, 0)).add(vectors(10, 0))
    assert not capsys.readouterr().err
    fitted("ivf").fit(vectors(100, 0), progress=True)
    assert "codebook" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["flat", "ivf"])
@pytest.mark.parametrize("drifting", [False, True])
def test_small_adds_seldom_copy_the_index(kind, drifting):
    index, x = fitted(kind), vectors(4000, 2)
    index.add(vectors(20_000, 1))
    if drifting:  # each stretch of adds goes to few lists
        x = x[x[:, 0].argsort()] * torch.tensor([5.0] + [0.1] * (DIM - 1))
    copies = 0
    for rows in x.split(4):
        before = index._storage.codes.rows
        index.add(rows)
        copies += index._storage.codes.rows is not before
    assert copies <= 10
    assert index.ntotal == 24_000


@pytest.mark.parametrize("kind", ["flat", "ivf"])
def test_memory_stays_near_that_of_codes_and_ids(kind, device):
    index = fitted(kind, device)
    for step in range(12):
        index.add(vectors(10_000, step))
        assert held_bytes(index) <= 1.3 * index.ntotal * (2 + 8)


@pytest.mark.parametrize("kind", ["flat", "ivf"])
def test_steady_turnover_holds_steady_memory(kind):
    index = fitted(kind)
    index.add(vectors(10_000, 1))
    for step in range(60):
        index.remove(torch.arange(500) + 500 * step)
        index.add(vectors(500, step) + step / 20)
        assert held_bytes(index) <= 1.3 * 10_000 * (2 + 8)
    assert sorted(codes_by_id(index)) == list(range(30_000, 40_000))


@main_kinds
def test_changes_in_inference_mode_leave_an_ordinary_module(kind, device):
    index = MAKERS[kind]().to(device)
    with torch.inference_mode():
        index.fit(vectors(400, 0)).add(vectors(50, 1))
        index.load_state_dict(index.state_dict())
        index.add(vectors(50, 2))
        assert_searches_right(index, vectors(3, 2, device))
        inside = MAKERS[kind]().to(device).fit(vectors(400, 0))
        inside.add(vectors(50, 1))
    assert not any(buffer.is_inference() for buffer in index.buffers())
    for module in (index, inside):
        module.add(vectors(1, 3))
        assert module.remove([0]) == 1
        assert_searches_right(module, vectors(3, 2, device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("scripted", [False, True])
def test_sparse_ids_are_told_from_all_their_neighbours(scripted, device):
    index, ids = fitted("ivf", device), 10**15 + 7 * torch.arange(50, device=device)
    index.add(vectors(50, 1), ids)
    index.nprobe = index.nlist
    index = torch.jit.script(index) if scripted else index
    others = torch.arange(-(2**18), 2**18, device=device)  # enough to share hashes with the ids
    assert index.remove(torch.cat([others, 10**14 + others, ids[::2]])) == 25
    found = index(vectors(1, 2, device), 50, torch.cat([others, ids[:10]]))[1]
    assert set(found[found >= 0].tolist()) == set(ids[1:10:2].tolist())
    assert index.remove(ids) == 25
