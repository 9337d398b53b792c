"""Coupled Quantization (Zhang et al., 2024) of GPT-2's keys and values.

Neighbouring channels share an 8-bit code. Codebooks come from k-means weighted by squared
gradients, so they are finest where the loss cares most. Attention reads the keys' codes directly.
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor

import torchpq
from examples import text
from torchpq.nn import ProductQuantizer


def attend_to_codes(
    layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """Causal attention over unpadded [batch, heads, tokens, channels] tensors."""
    keys, values = layer.quantizers
    _, heads, tokens, channels = key.shape
    query, key, value = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
    key_codes, value_codes = keys.encode(key), values.encode(value)  # all that a cache would hold

    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(2, (heads, -1)).transpose(1, 2)

    tables = torchpq.adc_table(query, keys.codebook, "ip")
    scores = torchpq.adc_scan(by_head(tables), by_head(key_codes)) / channels**0.5
    future = torch.ones(tokens, tokens, dtype=torch.bool, device=key.device).triu(1)
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    return (weights @ by_head(values.decode(value_codes))).transpose(1, 2), None


def calibrate(model: torch.nn.Module, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Activations and their squared gradients, [layers, key or value, tokens, width]."""
    outputs: list[Tensor] = []
    hooks = [
        block.attn.c_attn.register_forward_hook(lambda _, __, output: outputs.append(output))
        for block in model.transformer.h
    ]

    def keys_and_values(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).detach().unflatten(2, (3, -1)).transpose(1, 2)[:, 1:]

    activations, importances = [], []
    for window in windows[:, None]:
        gradients = torch.autograd.grad(model(window, labels=window).loss, outputs)
        activations.append(keys_and_values(outputs))
        importances.append(keys_and_values(list(gradients)).square())
        outputs.clear()
    for hook in hooks:
        hook.remove()
    return torch.cat(activations, 2), torch.cat(importances, 2)


def fit_quantizer(x: Tensor, importance: Tensor | None, coupled: int) -> ProductQuantizer:
    width = x.shape[1]
    weights = None if importance is None else importance.unflatten(1, (-1, coupled)).sum(-1)
    return ProductQuantizer(width, width // coupled).to(x.device).fit(x, weights=weights)


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: Tensor) -> float:
    return torch.stack([model(w, labels=w).loss for w in windows[:, None]]).mean().exp().item()


def main(argv: list[str] | None = None) -> dict[int, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; default: Python's reference")
    parser.add_argument("--model", default="openai-community/gpt2", help="of the GPT-2 family")
    parser.add_argument("--window", type=int, default=256, help="tokens")
    parser.add_argument("--windows", type=int, default=16, help="to fit on, and to test on")
    parser.add_argument("--unweighted", action="store_true", help="plain k-means")
    options = parser.parse_args(argv)

    model = transformers.GPT2LMHeadModel.from_pretrained(options.model).to(text.DEVICE).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode("\n".join(text.paragraphs(options.text)), verbose=False)
    needed = 2 * options.windows * options.window
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens):,} tokens, and {needed:,} are needed")
    fitting, testing = torch.tensor(tokens[:needed], device=text.DEVICE).view(2, -1, options.window)

    results = {32: perplexity(model, testing)}
    print(f"bits a channel  perplexity\n{'uncompressed':>14}  {results[32]:10.2f}")
    activations, importances = calibrate(model, fitting)
    transformers.AttentionInterface.register("codes", attend_to_codes)
    model.set_attn_implementation("codes")
    for coupled in (2, 4, 8):
        for number, block in enumerate(model.transformer.h):
            block.attn.quantizers = [
                fit_quantizer(x, None if options.unweighted else importance, coupled)
                for x, importance in zip(activations[number], importances[number], strict=True)
            ]
        results[8 // coupled] = perplexity(model, testing)
        print(f"{8 // coupled:14}  {results[8 // coupled]:10.2f}")
    return results


if __name__ == "__main__":
    main()
