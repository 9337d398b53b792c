"""The benchmark harness, on sizes far too small to measure anything."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import torchpq

pytest.importorskip("cv2")
from benchmarks import __main__ as command
from benchmarks import (
    attention,
    contenders,
    data,
    filtered,
    gradients,
    high_recall,
    kv_cache,
    measure,
    peers,
    studies,
    text,
    training,
    trials,
)
from benchmarks.contenders import Load, Ours
from benchmarks.rows import ROWS, Row, Target

SCALAR = data.Layout(32, codes="SQ", metric="cosine")
TINY = {
    "search": (trials.search, ("tiny", data.Layout(8, 8, 4, nprobe=4), 20, 5)),
    "flat": (trials.search, ("tiny", data.Layout(0, 4), 20, 5)),
    "tuned": (trials.search_at_recall, ("tiny", SCALAR, 0.9, Load(20))),
    "single": (trials.search_at_recall, ("tiny", SCALAR, 0.9, Load(20, 1, one_thread=True))),
    "hamming": (trials.hamming, (500, 64, 9, 5)),
    "encode": (trials.encode, (600, 16, 4, torch.float32)),
    "decode": (trials.decode, (600, 16, 4, torch.float16)),
    "backward": (gradients.search_and_backward, ("tiny", data.Layout(8, 4, metric="ip"), 20, 5)),
    "embedding": (gradients.embedding, (300, 8, 2, 50, True)),
    "shortlist": (gradients.shortlist, (16, 90, 64, 9, 3)),
    "attention": (attention.attention_step, (2, 128)),
    "l2norm": (trials.reduce_rows, ("l2norm", 9, 100, torch.float16)),
    "argmax": (trials.reduce_rows, ("argmax", 9, 100, torch.float32)),
}


@pytest.fixture
def corpus(device):
    x = torch.nn.functional.normalize(torch.randn(2400, 16, device=device))
    return data.Corpus(*x.tensor_split([2000]), judged=50)


@pytest.fixture
def run(monkeypatch, tmp_path, device, corpus):
    """Runs the command on TINY rows, and returns its exit status and its results."""
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Studies would take a GPU.
    monkeypatch.setattr(data, "corpus", lambda *_: corpus)
    monkeypatch.setattr(measure, "ceilings", lambda _: {"bytes": 1e12, "flops": 1e12})
    monkeypatch.setattr(measure, "BUDGET_SECONDS", {device: 0})
    for name, (trial, arguments) in TINY.items():
        monkeypatch.setitem(ROWS, name, Row(trial, arguments, Target(), Target(0), device=device))

    def run(*arguments):
        status = command.main([*arguments, "--json", str(tmp_path / "results.json")])
        return status, json.loads((tmp_path / "results.json").read_text())["results"]

    return run


def test_every_kind_of_row_reports(run, device):
    if device == "cpu":
        pytest.importorskip("faiss")
    status, results = run(*TINY, "--profile")
    assert status == 0
    assert all(result["ms"] > 0 and result["peak_bytes"] > 0 for result in results.values())
    assert results["flat"]["recall"] > 0.3
    assert results["hamming"]["ratio"] > 0
    assert results["hamming"]["kernels"]


def test_changes_are_timed_on_a_copy_of_the_index(run, device, corpus, monkeypatch):
    if device == "cpu":
        pytest.importorskip("faiss")
    layout = data.Layout(8, 8, 4)
    for name in ("U1", "U2", "U3"):
        row = Row(ROWS[name].trial, ("tiny", layout, *ROWS[name].arguments[2:]), Target(), Target())
        monkeypatch.setitem(ROWS, name, replace(row, device=device))
    before = data.index(layout, corpus).state_dict()
    status, results = run("U")
    assert (status, list(results)) == (0, ["U1", "U2", "U3"])
    assert bool(results["U1"]["ratio"]) == (device == "cpu")
    torch.testing.assert_close(data.index(layout, corpus).state_dict(), before)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_quantizers_step_is_checked_and_held_to_its_memory(run, device, monkeypatch, stages):
    row = Row(training.quantizer_step, (200, 8, 16, stages), Target(), Target(0), device=device)
    monkeypatch.setitem(ROWS, "V1", row)
    monkeypatch.setitem(ROWS, "V2", replace(row, limits={"peak_bytes": 200 * 8 * 4}))
    results = run("V1", "V2")[1]
    assert (results["V1"]["verdict"], results["V2"]["verdict"]) == ("met", "LIMIT")
    assert bool(results["V1"]["ratio"]) == bool(find_spec("vector_quantize_pytorch"))


def test_generate_is_timed_with_both_caches(run, device, monkeypatch):
    pytest.importorskip("transformers")
    sizes = dict.fromkeys(kv_cache.LLAMA_3_8B, 2) | {"hidden_size": 16, "vocab_size": 50}
    monkeypatch.setitem(kv_cache.STEP_WORK, device, (sizes, [(2, 100)]))
    status, results = run("generate")
    assert (status, list(results["generate 2 x 100"]["points"])) == (0, ["torchpq", "sdpa"])


def test_a_name_selects_no_longer_number():
    assert list(command.parse_arguments(["C1", "C6"]).names) == ["C1", "C6a", "C6b"]


def test_a_wrong_result_is_not_timed_and_the_next_row_runs(run, monkeypatch):
    monkeypatch.setattr(torchpq, "argmax", lambda x: x.argmin(-1))
    status, results = run("argmax", "l2norm", "--no-peers")
    assert status == 1
    assert list(results["argmax"]) == ["error"]
    assert results["l2norm"]["verdict"] == "met"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [({"required": Target(ms=0)}, "MISSED"), ({"recorded_recall": 1.1}, "RECALL")],
)
def test_a_missed_figure_fails_the_command(run, monkeypatch, change, verdict):
    monkeypatch.setitem(ROWS, "flat", replace(ROWS["flat"], **change))
    status, results = run("flat", "l2norm", "--no-peers")
    assert (status, results["flat"]["verdict"], results["l2norm"]["verdict"]) == (1, verdict, "met")


@pytest.mark.parametrize(
    ("layout", "kind", "size"),
    [
        (data.Layout(8, 4, 4, refine=4, metric="ip"), "IVFPQIndex", 2 + 32 + 4),
        (data.Layout(0, 6, refine=4, refine_bits=8, rotate_to=12), "PQIndex", 6 + 16 + 4),
        (data.Layout(0, bits=4, codes="SQ", metric="cosine"), "SQIndex", 8 + 4),
        (data.Layout(8, codes="Flat"), "IVFFlatIndex", 32),
    ],
    ids=str,
)
def test_a_layout_builds_its_class_and_its_bytes_are_counted(corpus, layout, kind, size):
    index = layout.build(corpus)
    assert (type(index).__name__, index.metric) == (kind, layout.metric or "l2")
    assert contenders.bytes_per_vector(index) == size
    trials.check_search(index, 3 * corpus.queries, 5)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"limits": {"bytes_per_vector": 20, "build_seconds": 1e9}}, "met"),
        ({"limits": {"bytes_per_vector": 19}}, "LIMIT"),
        ({"limits": {"build_seconds": 0}}, "LIMIT"),
        ({"arguments": ("tiny", replace(SCALAR, bits=4), 0.99, Load(20))}, "RECALL"),
    ],
)
def test_a_row_at_a_recall_is_held_to_it_and_to_its_limits(run, monkeypatch, change, verdict):
    monkeypatch.setitem(ROWS, "tuned", replace(ROWS["tuned"], **change))
    status, results = run("tuned", "--no-peers")
    assert (status, results["tuned"]["verdict"]) == (verdict != "met", verdict)


def test_settings_are_not_chosen_on_the_judged_queries(corpus):
    ours = Ours(corpus, SCALAR)
    settings = ours.tune(0.9)
    assert 0.9 < ours.recall(settings) < 0.97

    # Queries at centroids need fewer probes, so settings that looked at them would change.
    easy = ours.index.centroids[torch.arange(200) % 32]
    for number, is_the_same in enumerate((True, False)):
        queries = corpus.queries.clone()
        queries.chunk(2)[number].copy_(easy)
        other = Ours(replace(corpus, queries=queries), SCALAR)
        assert (other.tune(0.9) == settings) == is_the_same


def test_the_fastest_setting_is_the_least_that_reaches_the_recall(corpus, run):
    ours = Ours(corpus, replace(SCALAR, bits=4))
    nprobe = ours.fastest(Load(20), 0.7)["settings"]["nprobe"]
    assert ours.recall({"nprobe": nprobe - 1}) < 0.7 <= ours.recall({"nprobe": nprobe})
    assert ours.fastest(Load(20), 0.99) is None


def test_rows_that_differ_in_batch_alone_share_their_index_and_recall():
    assert len({ROWS[name].arguments[:3] for name in ("T1", "T3", "T4")}) == 1


def test_a_peer_that_fails_is_reported_and_the_others_count(run, monkeypatch):
    def broken(corpus):
        raise MemoryError("no room")

    def ourselves(corpus):
        return Ours(corpus, data.Layout(8, codes="Flat"))

    monkeypatch.setattr(peers, "kinds", lambda _: (broken, ourselves))
    status, results = run("tuned")
    (peer,) = results["tuned"]["tuned_peers"]
    assert status == 1
    assert "no room" in results["Building broken"]["error"]
    assert peer["recall"] >= 0.9
    assert results["tuned"]["ratio"] == pytest.approx(peer["ms"] / results["tuned"]["ms"])


def test_both_sides_are_timed_on_one_thread(monkeypatch, set_threads):
    monkeypatch.setattr(measure, "BUDGET_SECONDS", {"cpu": 0})
    faiss, seen = pytest.importorskip("faiss"), set()
    threads = faiss.omp_get_max_threads()
    set_threads(2)
    faiss.omp_set_num_threads(2)
    try:
        clock = ROWS["C9"].arguments[-1].clock
        clock(lambda: seen.add((torch.get_num_threads(), faiss.omp_get_max_threads())), "cpu")
        assert (seen, torch.get_num_threads()) == ({(1, 1)}, 2)
    finally:
        faiss.omp_set_num_threads(threads)


def test_the_frontier_is_measured_and_drawn(run, device, tmp_path):
    if device == "cpu":
        pytest.importorskip("faiss")
    status, results = run("frontier")
    assert status == 0
    assert ("frontier Faiss HNSW32,SQ8" in results) == (device == "cpu")
    for curve in results.values():
        assert curve["points"]
        assert all(point["recall"] >= float(asked) for asked, point in curve["points"].items())

    pytest.importorskip("matplotlib")
    from benchmarks import plots

    figure = plots.draw(json.loads((tmp_path / "results.json").read_text()))
    figure.savefig(tmp_path / "plot.png")
    assert len(figure.axes[0].lines) == len(results)


@pytest.fixture
def filtered_rows(monkeypatch, device):
    """The F rows on the tiny corpus, with no target."""
    names = [name for name in ROWS if name[0] == "F"]
    for name in names:
        _, _, recall, _, k, make, *options = ROWS[name].arguments
        options = [20] if isinstance(options[0], int) else options
        arguments = "tiny", SCALAR, recall and 0.9, 200, min(k, 50), make, *options
        row = replace(ROWS[name], arguments=arguments, required=Target(), device=device)
        monkeypatch.setitem(ROWS, name, row)
    return names


def test_filtered_rows_keep_their_recall_and_are_held_to_the_unfiltered_time(
    run, filtered_rows, monkeypatch
):
    status, results = run("F")
    assert (status, list(results)) == (0, filtered_rows)
    assert all(result["recall"] > 0.88 and result["slowdown"] > 0 for result in results.values())
    monkeypatch.setitem(ROWS, "F2", replace(ROWS["F2"], required=Target(slowdown=0)))
    assert run("F2")[1]["F2"]["verdict"] == "MISSED"


@pytest.mark.parametrize(
    ("dropped", "message"), [("where", "does not pass"), ("widens", "slots are empty")]
)
def test_a_filter_that_fails_is_not_timed(dropped, message, run, filtered_rows, monkeypatch):
    scope_of = torchpq.nn.IVFSQIndex._scope
    change = (
        {"widens": False} if dropped == "widens" else {"columns": [], "values": [], "tests": []}
    )
    monkeypatch.setattr(
        torchpq.nn.IVFSQIndex, "_scope", lambda *given: scope_of(*given)._replace(**change)
    )
    status, results = run("F3b")
    assert status == 1
    assert message in results["F3b"]["error"]


def test_shares_are_measured_and_drawn(run, device, monkeypatch, tmp_path):
    if device == "cpu":
        pytest.importorskip("faiss")
    monkeypatch.setattr(filtered, "SHARES", (1, 0.02, 1e-5))
    monkeypatch.setattr(filtered, "CLIFF", float("inf"))
    status, results = run("shares")
    assert (status, len(results)) == (0, 2 + (device == "cpu"))
    for name, curve in results.items():
        assert curve["points"]["1"]["recall"] > 0.9
        assert (curve["points"]["0.02"]["recall"] > 0.95) == ("torchpq" in name)
        assert not curve.get("violations")

    pytest.importorskip("matplotlib")
    from benchmarks import plots

    figure = plots.draw(json.loads((tmp_path / "results.json").read_text()))
    figure.savefig(tmp_path / "plot.png")
    assert [len(axes.lines) for axes in figure.axes] == [len(results) + 1] * 2


def test_a_choice_that_falls_short_is_flagged(run, monkeypatch):
    monkeypatch.setattr(high_recall, "SLOWDOWN", float("inf"))
    monkeypatch.setattr(high_recall, "BUILD_SECONDS", float("inf"))
    build_index = torchpq.build_index
    # A fifth of the rows go missing when the higher recall is asked for.
    monkeypatch.setattr(
        torchpq,
        "build_index",
        lambda x, metric, recall, **options: build_index(
            x if recall < 0.99 else x[:1600], metric, recall=max(recall, 0.98), **options
        ),
    )
    status, results = run("choices")
    assert status == 0
    assert results["choices text100k 0.95"]["violations"] == []
    assert results["choices text100k 0.99"]["violations"] == ["recall is over 0.01 short"]
    sweep = results["choices text100k 0.95"]["sweep"]
    assert len(sweep) > 10
    assert min(point["recall"] for point in sweep) >= 0.95


def test_a_size_that_fails_leaves_the_rest_of_a_sweep(run, monkeypatch):
    monkeypatch.setattr(studies, "BATCHES", [1, 30])
    monkeypatch.setattr(studies, "KS", [3, -1, 10])
    monkeypatch.setattr(studies, "SCALAR_WIDTHS", [8, 13])
    monkeypatch.setattr(
        studies,
        "synthetic",
        lambda device, dim=32, **_: data.Corpus(*data.embeddings(600, dim, device, 30)),
    )
    status, results = run("scalars")
    assert status == 1
    layouts = "IVF32,SQ8", "IVF32,SQ4", "SQ8", "SQ4"
    assert {name for name in results if "error" in results[name]} == {f"{n} k -1" for n in layouts}
    assert list(results["SQ4 k"]["points"]) == ["3", "10"]
    assert list(results["IVF32,SQ8 width, batch 1"]["points"]) == ["8", "13"]
    assert list(results["IVF32,PQ32x8 metric"]["points"]) == ["l2", "ip", "cosine"]


def test_a_cliff_is_flagged():
    points = {size: {"ms": 1, "torch_ms": 2, "cost": cost} for size, cost in enumerate((1, 2, 5))}
    ((_, result),) = studies.cliffs([("axis", points)])
    assert result["violations"] == ["2 costs 2.50x 1"]


def test_text_comes_from_a_file(monkeypatch, tmp_path):
    base, queries = torch.randn(30, 8), torch.randn(5, 8)
    torch.save((base, queries), tmp_path / "text.pt")
    monkeypatch.setattr(data, "text_source", tmp_path / "text.pt")
    torch.testing.assert_close(data.text_embeddings(20), (base[:20], queries))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_prefill_checks_and_times_both_sides(dtype, monkeypatch):
    monkeypatch.setattr(attention, "PREFILLS", [(3, 200, dtype)])
    ((_, result),) = attention.prefill("cpu")
    assert [point["ms"] > 0 for point in result["points"].values()] == [True, True]

    monkeypatch.setattr(torchpq, "pq_attention", lambda queries, *_: (queries, None))
    with pytest.raises(AssertionError):
        next(attention.prefill("cpu"))


def test_text_is_embedded_once_by_a_model_in_a_folder(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n:02}" for n in range(100))]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    passages = [" ".join(words[5 + n : 55 + n]) for n in range(12)]  # 200 characters with a space
    (tmp_path / "site" / "package").mkdir(parents=True)
    for name, held in {"a.py": passages[:8], "package/b.py": passages[5:]}.items():
        (tmp_path / "site" / name).write_text("\n  ".join([*held, "pass"]))
    monkeypatch.setattr(text, "PACKAGES", tmp_path / "site")
    monkeypatch.setattr(text, "QUERIES", 3)
    monkeypatch.setattr(data, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(data, "text_source", str(tmp_path / "model"))

    with torch.no_grad():
        states = model.eval()(**tokenizer(passages, return_tensors="pt")).last_hidden_state
    wanted = torch.nn.functional.normalize(states.sum(1))[np.random.default_rng(0).permutation(12)]
    made = data.text_embeddings(5)
    torch.testing.assert_close(made, (wanted[:5], wanted[-3:]), rtol=0, atol=2e-3)
    monkeypatch.delattr(text, "embeddings")
    torch.testing.assert_close(data.text_embeddings(5), made, rtol=0, atol=0)
