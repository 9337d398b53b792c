"""What a PQCache cannot serve is refused by name, and leaves it usable."""

import copy
from functools import partial

import pytest
import torch

from kv.models import built, every_family, feed, fitted, small_cache, text, transformers
from nn.helpers import assert_same
from torchpq.hf import PQCache, fit_kv_codec
from torchpq.nn import KVCodec

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("other", ["sdpa", "eager"])
@every_family
def test_another_attention_is_refused(family, other):
    model, codec = fitted(family)
    model.set_attn_implementation(other)
    with pytest.raises(RuntimeError, match=r'needs model.set_attn_implementation\("torchpq"\)'):
        model(text(1, 4), past_key_values=PQCache(codec))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"sliding_window": 8}, "sliding"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding"),
        ("gemma2", {}, "soft cap"),
    ],
)
def test_models_that_cannot_be_served(family, changes, message):
    model, held = built(family, **changes), PQCache(fitted()[1])
    with pytest.raises(NotImplementedError, match=message):
        fit_kv_codec(model, text(300))
    assert model.config._attn_implementation != "torchpq"
    model.set_attn_implementation("torchpq")
    with pytest.raises(NotImplementedError, match=message):
        model(text(1, 4), past_key_values=held)
    assert held.get_seq_length() == 0


def test_cross_attention_is_refused():
    model, codec = built("gpt2", add_cross_attention=True), fitted("gpt2")[1]
    model.set_attn_implementation("torchpq")
    held = transformers.EncoderDecoderCache(transformers.DynamicCache(), PQCache(codec))
    with pytest.raises(NotImplementedError, match="cross-attention"):
        model(text(1, 4), encoder_hidden_states=torch.randn(1, 3, 32), past_key_values=held)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"num_key_value_heads": 4},
        {"head_dim": 4},
    ],
    ids=str,
)
def test_a_codec_of_another_shape_is_refused(changes):
    model = built("llama", **changes)
    model.set_attn_implementation("torchpq")
    with pytest.raises(ValueError, match="the codec is for 2 layers of 2 heads, with keys 8"):
        model(text(1, 4), past_key_values=PQCache(fitted()[1]))


def test_a_refused_call_leaves_the_cache_as_it_was():
    model, codec = fitted()
    tokens, held = text(2, 24), small_cache(codec)
    feed(model, held, tokens[:, :20], 20)
    twin, call = copy.deepcopy(held), partial(model, tokens[:, 20:], past_key_values=held)
    causal = torch.ones(24, 24, dtype=torch.bool).tril()[None, None, 20:]
    for mask in (causal | True, causal.triu(15), causal.float().log() + torch.arange(24)):
        with pytest.raises(NotImplementedError, match="arbitrary mask"):
            call(attention_mask=mask)
    with pytest.raises(ValueError, match="attention_mask of tokens in a PQCache has changed"):
        call(attention_mask=(torch.arange(24) != 9).expand(2, -1))
    with pytest.raises(ValueError, match="holds 2 sequences, but the call has 1"):
        model(tokens[:1, 20:], past_key_values=held)
    assert_same(
        call(attention_mask=causal.float().log()).logits, feed(model, twin, tokens[:, 20:], 4)
    )


def test_an_interrupted_call_is_noticed_and_taken_back():
    model, codec = fitted()
    tokens, held = text(2, 24), small_cache(codec, window=30)
    feed(model, held, tokens[:, :20], 20)
    twin = copy.deepcopy(held)
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed(model, held, tokens[:, :3], 3)
    hook.remove()
    with pytest.raises(RuntimeError, match=r"an earlier call failed.*crop\(0\)"):
        feed(model, held, tokens[:, 20:], 4)
    held.crop(0)
    assert_same(*(feed(model, it, tokens[:, 20:], 4) for it in (held, twin)))


@pytest.mark.parametrize("new", [1, 40])
def test_gradients_through_codes_are_refused(new):
    model, codec = fitted()
    with torch.enable_grad():
        logits = feed(model, small_cache(codec), text(1, 20 + new), [20, new])
        with pytest.raises(NotImplementedError, match="no gradients"):
            logits.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"codec": {}}, TypeError, "codec must be a KVCodec"),
        ({"codec": KVCodec(1, 1, 8, 8)}, ValueError, "not fitted"),
        ({"sinks": -1}, ValueError, "sinks must be at least 0"),
        ({"window": 1.5}, TypeError, "window must be an integer"),
        ({"max_length": 0}, ValueError, "max_length must be at least 1"),
    ],
)
def test_bad_cache_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        PQCache(**{"codec": fitted()[1]} | arguments)
