"""Each example runs on a real pretrained model or real photographs, at a tiny size."""

from importlib import import_module

import pytest

pytestmark = pytest.mark.slow


def run(example, arguments):
    return import_module(f"examples.{example}").main(arguments.split())


def test_semantic_search():
    recalls = run("semantic_search", "--passages 400")
    assert 0.3 < recalls["Hamming"] < recalls["PQ48"] < recalls["the same, refine=4"]
    assert recalls["the same, refine=4"] > 0.97


def test_recommender():
    inside, afterwards = run("recommender", "--articles 400 --readers 50").values()
    assert inside["filled"] > max(0.95, afterwards["filled"])
    assert inside["recall"] > max(0.9, afterwards["recall"])


def test_deduplicate():
    result = run("deduplicate", "--passages 800 --threshold 0.8")
    assert 5 < result["removed"] <= result["found"]
    assert result["right"] > 0.9 * max(result["found"], result["true"])


def test_train_retriever():
    results = run("train_retriever", "--pairs 400 --bytes 2 --epochs 3")
    assert results["exact"] > 0.6
    assert results["training after"] > results["training before"] + 0.03


def test_kv_cache():
    """The fit keeps its full size, as the quality depends on it."""
    stock, coded = run("kv_cache", "--model distilbert/distilgpt2 --context 600").values()
    assert coded["perplexity"] == pytest.approx(stock["perplexity"], rel=0.03)
    assert coded["bytes"] < stock["bytes"] / 5


def test_shortlist():
    result = run("shortlist", "--model distilbert/distilgpt2 --tokens 256")
    assert result["agreement"] > 0.97
    assert result["shortlist_text"] == result["dense_text"]


def test_vq_vae(tmp_path):
    results = run("vq_vae", f"--stages 1 4 --codewords 32 --steps 200 --picture {tmp_path}/a.png")
    one, four = results.values()
    assert four["error"] < one["error"] < 0.02
    assert (one["in use"] >= 30, four["in use"] >= 120) == (True, True)
    assert (tmp_path / "a.png").stat().st_size > 0
