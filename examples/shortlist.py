"""Swaps a language model's output layer for a vocabulary shortlist, and measures what changes."""

import argparse
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.measure import wall_time
from examples.text import DEVICE, paragraphs
from torchpq.nn import ShortlistLinear

WINDOW = 256


@torch.no_grad()
def main(argv: list[str] | None = None) -> dict:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hash-bits", type=int, default=2048)
    parser.add_argument("--k", type=int, default=1000)
    parser.add_argument("--prompt", default="The best way to learn a programming language is")
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    dense = model.to(DEVICE).eval().get_output_embeddings()
    layer = ShortlistLinear.from_linear(dense, hash_bits=args.hash_bits, k=args.k)
    print(layer)

    text = "\n\n".join(paragraphs(args.text))
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : args.tokens]
    windows = tokens.to(DEVICE).split(WINDOW)
    states = [model.base_model(window[None]).last_hidden_state[0] for window in windows]
    agrees = torch.cat([layer(h).argmax(-1) == dense(h).argmax(-1) for h in states])
    result = {"agreement": agrees.float().mean().item(), "speedup": {}}
    print(f"Top-1 agreement on {len(agrees):,} tokens: {result['agreement']:.2%}\n")

    print(f"batch  dense, ms  shortlist, ms  speed-up   ({DEVICE})")
    for batch in (1, 4, 16, 64, 256):
        h = states[0][:batch]
        before, after = (wall_time(partial(head, h), DEVICE) for head in (dense, layer))
        result["speedup"][len(h)] = before / after
        print(f"{len(h):5}  {before * 1e3:9.2f}  {after * 1e3:13.2f}  {before / after:7.1f}x")

    prompt = tokenizer(args.prompt, return_tensors="pt").to(DEVICE)
    for name, head in (("dense", dense), ("shortlist", layer)):
        model.set_output_embeddings(head)
        output = model.generate(
            **prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        result[f"{name}_text"] = tokenizer.decode(output[0])
        print(f"\n{name}: {result[f'{name}_text']!r}")
    return result


if __name__ == "__main__":
    main()
