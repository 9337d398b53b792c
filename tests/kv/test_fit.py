"""`fit_kv_codec`: what it takes, and what it leaves alone."""

import copy

import numpy as np
import pytest
import torch

from kv.models import WORDS, built, feed, fitted, small_cache, text
from nn.helpers import assert_same
from torchpq.hf import fit_kv_codec
from torchpq.nn import from_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def test_fit_repeats_from_any_form_of_text_and_leaves_the_model(device):
    model, tokens = built("llama").to(device).train(), text(3, 100)
    model.model.layers[0].eval()
    before = copy.deepcopy(model)
    wanted = fit_kv_codec(model, tokens)
    assert wanted.key_codebook.device.type == device
    for given in (tokens.numpy().astype(np.int16), tokens.tolist(), [tokens[:2], tokens[2], [7]]):
        with torch.inference_mode():
            assert_same(fit_kv_codec(model, given).state_dict(), wanted.state_dict())
    assert not fit_kv_codec(model, tokens, seed=1).key_codebook.equal(wanted.key_codebook)
    assert [it.training for it in model.modules()] == [it.training for it in before.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.config._attn_implementation == before.config._attn_implementation


def test_more_bits_give_truer_logits():
    tokens, errors = text(4, 100), []
    for bits in (4, 2, 1):
        model, codec = fitted(bits=bits)
        found = feed(model, small_cache(codec), tokens, 10)
        errors.append((found - model(tokens).logits).norm() / found.norm())
    assert errors[0] < errors[1] / 2 < errors[2] / 2 < 0.5


def test_a_codec_opens_from_its_state():
    (model, codec), tokens = fitted(), text(2, 30)
    opened = from_state_dict(codec.state_dict())
    assert_same(*(feed(model, small_cache(it), tokens, 10) for it in (codec, opened)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "model must be a transformers causal"),
        ({"bits": 3}, ValueError, "bits must be 4, 2 or 1, got 3"),
        ({"input_ids": text(100)}, ValueError, "at least 256 tokens .* got 96"),
        ({"input_ids": []}, ValueError, "at least 256 tokens .* got 0"),
        ({"input_ids": text(300) + WORDS}, ValueError, "input_ids must be 0 to 59"),
        ({"input_ids": torch.rand(300)}, TypeError, "input_ids must hold int64"),
        ({"input_ids": text(2, 2, 300)}, ValueError, r"input_ids must have shape \[T\] or"),
    ],
)
def test_bad_fit_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fit_kv_codec(**{"model": built("llama"), "input_ids": text(300)} | arguments)
