"""PQCache and the "torchpq" attention, on small models with random weights."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch

from nn.helpers import assert_same
from ops.scans import counting
from torchpq.nn import KVCodec, from_state_dict

transformers = pytest.importorskip("transformers")
from torchpq.hf import PQCache, fit_kv_codec  # noqa: E402

WORDS, SINKS, WINDOW = 60, 2, 5
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
every_family = pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def built(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def text(*shape):
    return torch.randint(1, WORDS, shape)


@cache
def _fitted(family, bits):
    model = built(family)
    return model, fit_kv_codec(model, text(5, 120), bits=bits)


def fitted(family="llama", device="cpu", bits=2):
    model, codec = (copy.deepcopy(part).to(device) for part in _fitted(family, bits))
    model.set_attn_implementation("torchpq")
    return model, codec


def small_cache(codec, **changes):
    return PQCache(codec, **{"sinks": SINKS, "window": WINDOW} | changes)


class Decoding(transformers.DynamicCache):
    """The reference: a stock cache that overwrites tokens by what their codes stand for."""

    def __init__(self, codec, mask=None, sinks=SINKS, window=WINDOW):
        super().__init__()
        self.codec, self.mask, self.sinks, self.window = codec, mask, sinks, window
        self.coded = [0] * codec.layers

    def update(self, keys, values, number, *_, **__):
        states = super().update(keys, values, number)
        layer, length = self.layers[number], states[0].size(2)
        positions = torch.arange(length, device=keys.device)
        ranks = positions[None] + 1 if self.mask is None else self.mask[:, :length].cumsum(1)
        leaves = (positions >= self.coded[number]) & (positions < length - self.window)
        chosen = (leaves & (ranks > self.sinks))[:, None, :, None]
        decoded = self.codec.decode(number, *self.codec.encode(number, *states))
        layer.keys, layer.values = (
            new.to(old.dtype).where(chosen, old) for new, old in zip(decoded, states, strict=True)
        )
        self.coded[number] = max(self.coded[number], length - self.window)
        return states

    def crop(self, count):
        super().crop(count)
        self.coded = [min(coded, self.get_seq_length()) for coded in self.coded]


def feed(model, held, tokens, sizes, mask=None):
    """The logits of the real tokens, when `tokens` follow the cached ones in calls of `sizes`."""
    logits = []
    for part in tokens.split(sizes, 1):
        extra, end = {}, held.get_seq_length() + part.size(1)
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp_min(0)[:, end - part.size(1) : end]
            extra = {"attention_mask": mask[:, :end], "position_ids": positions}
        logits.append(model(part, past_key_values=held, **extra).logits)
    logits = torch.cat(logits, 1)
    return logits if mask is None else logits[mask[:, end - tokens.size(1) : end].bool()]


def generate(model, held, tokens, mask=None, **options):
    torch.manual_seed(1)
    mask = torch.ones_like(tokens) if mask is None else mask
    return model.generate(
        tokens, attention_mask=mask, past_key_values=held, max_new_tokens=14, **options
    )


def padding(length, device):
    """No padding; some on the left; nearly all on the left; holes."""
    mask = torch.ones(4, length, dtype=torch.int64, device=device)
    mask[1, :3] = mask[2, : length - 8] = mask[3, 1:4] = mask[3, 11:15] = 0
    return mask


SCHEDULES = {
    "decoding": [20] + [1] * 14,
    "token_by_token": [1] * 24,
    "short_chunks": [3, 4, 7, 2, 9, 1, 6],
    "long_chunks": [9, 40, 1, 33, 2],
}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
@every_family
def test_logits_are_those_of_the_decoded_cache(family, schedule, is_padded, device):
    model, codec = fitted(family, device)
    sizes = SCHEDULES[schedule]
    tokens = text(4, sum(sizes)).to(device)
    mask = padding(sum(sizes), device) if is_padded else None
    with counting() as counts:
        found = feed(model, small_cache(codec), tokens, sizes, mask)
    assert counts["splits"], "pq_attention did not run"
    assert_close(found, feed(model, Decoding(codec, mask), tokens, sizes, mask))
    uncompressed = feed(model, transformers.DynamicCache(), tokens, sizes, mask)
    assert (found - uncompressed).abs().max() > 0.01


@pytest.mark.parametrize(("sinks", "window"), [(0, 0), (0, 3), (3, 0), (12, 1)])
@pytest.mark.parametrize("bits", [4, 1])
def test_any_bits_sinks_and_window(bits, sinks, window, device):
    model, codec = fitted("llama", device, bits)
    sizes, tokens, mask = [2, 1, 1, 5, 1, 34, 1], text(4, 45).to(device), padding(45, device)
    assert_close(
        feed(model, PQCache(codec, sinks, window), tokens, sizes, mask),
        feed(model, Decoding(codec, mask, sinks, window), tokens, sizes, mask),
    )


@every_family
def test_a_window_longer_than_the_text_gives_the_stock_logits(family, device):
    model, codec = fitted(family, device)
    sizes, tokens, mask = [9, 1, 1, 8, 1], text(4, 20).to(device), padding(20, device)
    found = feed(model, PQCache(codec, window=10**9), tokens, sizes, mask)
    model.set_attn_implementation("sdpa")
    assert_same(found, feed(model, transformers.DynamicCache(), tokens, sizes, mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(dtype, device):
    model, codec = fitted("llama", device, 4)
    sizes, tokens = [20, 1, 1, 40, 1], text(2, 63).to(device)
    wanted = feed(model, small_cache(codec), tokens, sizes)
    with torch.autocast(device, dtype, enabled=dtype != torch.float64):
        mixed = feed(model, small_cache(codec), tokens, sizes)
    found = feed(model.to(dtype), small_cache(codec.to(dtype)), tokens, sizes)
    assert found.dtype == dtype
    for logits in (found, mixed):
        assert (logits - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 6},
    ],
    ids=str,
)
@every_family
def test_generate_with_left_padding(family, options, device):
    model, codec = fitted(family, device)
    tokens, mask = text(3, 16).to(device), padding(16, device)[:3]
    whole = torch.nn.functional.pad(mask, (0, 14), value=1)
    reference = Decoding(codec, whole.repeat_interleave(options.get("num_beams", 1), 0))
    assert_same(
        generate(model, small_cache(codec), tokens, mask, **options),
        generate(model, reference, tokens, mask, **options),
    )


def test_generate_with_drafts_that_are_taken_back(device):
    model, codec = fitted("llama", device)
    tokens = text(1, 6).repeat(1, 4).to(device)
    assert_same(
        generate(model, small_cache(codec), tokens, prompt_lookup_num_tokens=8),
        generate(model, Decoding(codec), tokens, prompt_lookup_num_tokens=8),
    )


def test_a_second_turn_that_masks_the_ends_of_the_first(device):
    """As for sequences that ended early, and were filled up with padding."""
    model, codec = fitted("llama", device)
    tokens, mask = text(3, 16).to(device), padding(16, device)[:3]
    turn = text(3, 6).to(device)
    later = torch.nn.functional.pad(mask, (0, 14 + 6 + 14), value=1)
    later[0, 19:32] = later[1, 28:30] = 0
    results = []
    for held in (small_cache(codec), Decoding(codec, later)):
        first = generate(model, held, tokens, mask)
        results.append(generate(model, held, torch.cat([first, turn], 1), later[:, :36]))
    assert_same(*results)


@pytest.mark.parametrize("dropped", [0, 2, 9, 19, 20])
def test_crop(dropped, device):
    model, codec = fitted("llama", device)
    tokens, others, mask = text(4, 20).to(device), text(4, 12).to(device), padding(20, device)
    mask = torch.nn.functional.pad(mask, (0, 12), value=1)
    results = []
    for held in (small_cache(codec), Decoding(codec, mask)):
        feed(model, held, tokens, [17, 1, 1, 1], mask)
        if dropped or isinstance(held, PQCache):
            held.crop(-dropped)
        assert held.get_seq_length() == 20 - dropped
        results.append(feed(model, held, others, [1, 3] + [1] * 8, mask))
    assert_close(*results)


def test_sequences_are_copied_repeated_and_selected(device):
    model, codec = fitted("llama", device)
    tokens, mask, held = text(4, 24).to(device), padding(24, device), small_cache(codec)
    feed(model, held, tokens[:, :20], [20], mask)
    twin = copy.deepcopy(held)
    wanted = feed(model, held, tokens[:, 20:], 1, mask).view(4, 4, -1)
    twin.batch_repeat_interleave(2)
    twin.batch_select_indices(torch.tensor([7, 2, 3], device=device))
    chosen = [3, 1, 1]
    assert_close(
        feed(model, twin, tokens[chosen, 20:], 1, mask[chosen]), wanted[chosen].flatten(0, 1)
    )
    held.reset()
    assert (held.get_seq_length(), held.nbytes) == (0, 0)
    assert_same(*(feed(model, it, tokens[:1], 8) for it in (held, small_cache(codec))))


@pytest.mark.parametrize(("max_length", "most_moves"), [(120, 0), (None, 10), (30, 7)])
def test_codes_stay_in_place_within_max_length(max_length, most_moves):
    model, codec = fitted()
    held, buffers = small_cache(codec, max_length=max_length), []
    feed(model, held, text(1, 10), 10)
    for _ in range(110):
        feed(model, held, text(1, 1), 1)
        buffers.append(held.layers[0].codes[0])
    moves = len({x.data_ptr() for x in buffers}) - 1
    assert (most_moves > 0) <= moves <= most_moves


def test_a_full_cache_is_a_seventh_of_float16():
    model = built("llama", head_dim=64, num_attention_heads=1, num_key_value_heads=1)
    held = PQCache(fit_kv_codec(model, text(300)), max_length=8192)
    model.half().set_attn_implementation("torchpq")
    feed(model, held, text(1, 80), [79, 1])
    early = held.nbytes
    feed(model, held, text(1, 8112), [1024] * 7 + [943, 1])
    dense = 2 * 2 * 8192 * 64 * 2
    assert dense / 8 < early <= held.nbytes <= dense / 7


@pytest.mark.cuda
def test_appending_a_token_does_not_wait():
    model, codec = fitted("llama", "cuda")
    tokens, mask, held = text(4, 40).cuda(), padding(40, "cuda"), small_cache(codec)
    feed(model, held, tokens[:, :20], 20, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for end in range(21, 41):
            model(tokens[:, end - 1 : end], attention_mask=mask[:, :end], past_key_values=held)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert held.get_seq_length() == 40


# What is refused.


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


def test_the_attention_serves_other_caches_as_sdpa_does():
    model, _ = fitted()
    tokens, mask = text(3, 16), padding(16, "cpu")[:3]
    found = generate(model, None, tokens, mask)
    model.set_attn_implementation("sdpa")
    assert_same(found, generate(model, None, tokens, mask))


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


# Fitting.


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
