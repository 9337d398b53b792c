"""PQCache and the "torchpq" attention give the logits of a cache of decoded tokens."""

import copy
from functools import partial

import pytest
import torch

from kv.models import (
    SINKS,
    WINDOW,
    built,
    every_family,
    feed,
    fitted,
    generate,
    padding,
    small_cache,
    text,
    transformers,
)
from nn.helpers import assert_same
from ops.scans import counting
from torchpq.hf import PQCache, fit_kv_codec

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)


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


def test_the_attention_serves_other_caches_as_sdpa_does():
    model, _ = fitted()
    tokens, mask = text(3, 16), padding(16, "cpu")[:3]
    found = generate(model, None, tokens, mask)
    model.set_attn_implementation("sdpa")
    assert_same(found, generate(model, None, tokens, mask))
