"""A PQCache in a whole model: what it costs in perplexity, and the time of a step of `generate`.

transformers is imported late, as the other workloads do without it.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import measure

Result = dict[str, Any]
FIT_TOKENS, CONTEXT = 12_288, 8192
PEER_GROUP, PEER_RESIDUAL = 64, 128  # its exact tokens go round from 0 to 127: 64 on average
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
SMOL_LM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49_152,
}
# Without cuDNN, whose steps are slower here, as each has a new length.
STOCK_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The model, and each batch and context. The stock cache of the GPU's last takes 128 GiB.
STEP_WORK = {
    "cuda": (LLAMA_3_8B, [(1, 32_768), (8, 2048), (8, 8192), (8, 32_768), (32, 32_768)]),
    "cpu": (SMOL_LM2_135M, [(1, 512), (1, 2048), (1, 8192), (8, 8192)]),
}


def perplexity(device: str) -> Iterator[tuple[str, Result]]:
    """After a fit on prose, on more of that prose and on Python code."""
    import transformers

    from examples import kv_cache, text
    from torchpq.hf import PQCache, fit_kv_codec

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(kv_cache.MODEL, dtype=torch.float32, attn_implementation="torchpq").to(device)
    encode = partial(
        transformers.AutoTokenizer.from_pretrained(kv_cache.MODEL).encode, verbose=False
    )
    prose, code = encode("\n".join(text.paragraphs())), encode(inspect.getsource(argparse))
    texts = torch.tensor([prose[-CONTEXT:], code[-CONTEXT:]], device=device)

    def result(cache: Any, bits: Callable[[], float]) -> Result:
        losses = kv_cache.losses(model, texts, cache)
        by_length = {n: losses[:, :n].mean(1).exp().tolist() for n in (CONTEXT // 4, CONTEXT)}
        table = [f"{n} tokens: prose {a:.3f}, code {b:.3f}" for n, (a, b) in by_length.items()]
        note = f"{bits():.2f} bits a channel"
        return {"points": {}, "perplexities": by_length, "table": table, "note": note}

    stock = transformers.DynamicCache()
    yield "perplexity stock", result(stock, lambda: 32)
    channels = sum(keys.numel() + values.numel() for keys, values, *_ in stock)
    for bits in (4, 2, 1):
        codec = fit_kv_codec(model, prose[:FIT_TOKENS], bits=bits)
        cache = PQCache(codec, window=kv_cache.WINDOW, max_length=CONTEXT)
        yield f"perplexity {bits}", result(cache, lambda it=cache: 8 * it.nbytes / channels)
    # Its scale and zero count as two halves for each group.
    for bits in (4, 2) if find_spec("hqq") else ():
        cache = transformers.QuantizedCache(
            "hqq", model.config, bits, 1, 1, PEER_GROUP, PEER_RESIDUAL
        )
        size = bits + 32 / PEER_GROUP + 32 * PEER_RESIDUAL / 2 / CONTEXT
        yield f"perplexity QuantizedCache {bits}", result(cache, lambda it=size: it)


def generate(device: str) -> Iterator[tuple[str, Result]]:
    """Random weights and a cache of random states, which take as long as real ones."""
    import transformers

    from torchpq.hf import PQCache, fit_kv_codec

    sizes, loads = STEP_WORK[device]
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=2**16, eos_token_id=None)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    codec = fit_kv_codec(model, torch.randint(config.vocab_size, (512,)))
    for batch, tokens in loads:
        model.set_attn_implementation("torchpq")
        cache = PQCache(codec, max_length=tokens + 64)
        points = {"torchpq": {"ms": 1e3 * _step_seconds(model, cache, batch, tokens)}}
        del cache
        model.set_attn_implementation("sdpa")
        with suppress(torch.OutOfMemoryError), sdpa_kernel(STOCK_KERNELS):
            seconds = _step_seconds(model, transformers.DynamicCache(), batch, tokens)
            points["sdpa"] = {"ms": 1e3 * seconds}
        note = "" if "sdpa" in points else "the stock cache does not fit"
        yield f"generate {batch} x {tokens}", {"points": points, "note": note}


def _fill(model: Any, cache: Any, batch: int, tokens: int) -> None:
    """As a prefill would, but for the rest of the model."""
    from torchpq.hf._attention import Pending, attention

    config = model.config
    shape = batch, config.num_key_value_heads, tokens, config.head_dim
    states = torch.randn(shape, dtype=model.dtype, device=model.device)
    for number, layer in enumerate(model.model.layers):
        keys, values = cache.update(states, states, number)
        if isinstance(keys, Pending):
            attention(layer.self_attn, states, keys, values, None)


def _step_seconds(model: Any, cache: Any, batch: int, tokens: int) -> float:
    _fill(model, cache, batch, tokens)
    prompt = torch.ones(batch, tokens + 1, dtype=torch.int64, device=model.device)
    moments = []

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        measure.synchronize(model.device.type)
        moments.append(time.perf_counter())
        return scores

    model.generate(
        prompt,
        attention_mask=prompt,
        past_key_values=cache,
        max_new_tokens=12,
        logits_processor=[note_time],
    )
    return statistics.median(after - before for before, after in pairwise(moments))
