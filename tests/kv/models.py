"""Small language models with random weights. Importing this skips without transformers."""

import copy
from functools import cache

import pytest
import torch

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
every_family = pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2"])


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
