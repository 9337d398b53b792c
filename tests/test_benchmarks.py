"""The benchmark harness, on sizes far too small to measure anything."""

import json
from dataclasses import replace

import pytest
import torch

import torchpq

pytest.importorskip("cv2")
from benchmarks import __main__ as command
from benchmarks import data, measure, trials
from benchmarks.rows import ROWS, Row, Target

TINY = {
    "search": (trials.search, ("tiny", data.Layout(8, 8, 4, nprobe=4), 20, 5)),
    "flat": (trials.search, ("tiny", data.Layout(0, 4), 20, 5)),
    "hamming": (trials.hamming, (500, 64, 9, 5)),
    "encode": (trials.encode, (600, 16, 4, torch.float32)),
    "decode": (trials.decode, (600, 16, 4, torch.float16)),
    "l2norm": (trials.reduce_rows, ("l2norm", 9, 100, torch.float16)),
    "argmax": (trials.reduce_rows, ("argmax", 9, 100, torch.float32)),
}


@pytest.fixture
def run(monkeypatch, tmp_path, device):
    """Runs the command on TINY rows, and returns its exit status and its results."""
    corpus = data.Corpus(*torch.randn(2000, 16, device=device).tensor_split([1950]), judged=50)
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
