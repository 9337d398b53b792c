"""A language model whose cache keeps keys and values in 2 bits a channel."""

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

from examples import text
from torchpq.hf import PQCache, fit_kv_codec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Text is scored a few tokens a call, for speed. A call attends exactly to its own tokens, so the
# window is shortened: no token sees more exact ones than the 64 that it would in decoding.
CALL_TOKENS = 16
WINDOW = 64 - (CALL_TOKENS - 1)


@torch.no_grad()
def losses(model: torch.nn.Module, texts: Tensor, cache: transformers.Cache) -> Tensor:
    """The loss ``[N, T - 1]`` of each token of ``texts [N, T]``, given those before it."""
    parts = zip(
        texts[:, :-1].split(CALL_TOKENS, 1), texts[:, 1:].split(CALL_TOKENS, 1), strict=True
    )
    scored = ((model(part, past_key_values=cache).logits, wanted) for part, wanted in parts)
    return torch.cat([cross_entropy(x.float().mT, y, reduction="none") for x, y in scored], 1)


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; default: Python's reference")
    parser.add_argument("--model", default=MODEL, help="name or folder of a causal language model")
    parser.add_argument("--bits", type=int, default=2, choices=(4, 2, 1))
    parser.add_argument("--fit", type=int, default=12_288, help="tokens to fit on")
    parser.add_argument("--context", type=int, default=1000, help="further tokens, to test on")
    options = parser.parse_args(argv)

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = model.cuda() if text.DEVICE == "cuda" else model.float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode("\n".join(text.paragraphs(options.text)), verbose=False)
    if len(tokens) < (needed := options.fit + options.context):
        parser.error(f"the text has {len(tokens):,} tokens, and {needed:,} are needed")
    context = torch.tensor([tokens[options.fit : needed]], device=text.DEVICE)

    codec = fit_kv_codec(model, tokens[: options.fit], bits=options.bits)
    model.set_attn_implementation("torchpq")
    stock, coded = (
        transformers.DynamicCache(),
        PQCache(codec, window=WINDOW, max_length=needed - options.fit),
    )

    results = {}
    for name, cache in {"stock": stock, "coded": coded}.items():
        perplexity = losses(model, context, cache).mean().exp().item()
        size = coded.nbytes if cache is coded else sum(k.nbytes + v.nbytes for k, v, *_ in cache)
        results[name] = {"perplexity": perplexity, "bytes": size}
        output = model.generate(
            context,
            attention_mask=torch.ones_like(context),
            past_key_values=cache,
            max_new_tokens=20,
            do_sample=False,
        )
        print(f"{name}: perplexity {perplexity:.2f}, {size / 2**20:.1f} MiB")
        print(f"  goes on: {tokenizer.decode(output[0, options.context :])!r}")
    return results


if __name__ == "__main__":
    main()
