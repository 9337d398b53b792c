"""Real text embeddings: passages of the installed packages' Python sources, through a model."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = Path(torch.__file__).parents[1]
ROWS, QUERIES = 1_000_000, 10_000
CHARACTERS, TOKENS = 200, 64  # of one passage

Encoder = tuple[torch.nn.Module, Any]  # a BERT model and its `tokenizers.Tokenizer`


def load_encoder(name_or_folder: str) -> Encoder:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name_or_folder).backend_tokenizer
    return AutoModel.from_pretrained(name_or_folder), tokenizer


def _sources(entry: Path) -> list[Path]:
    return sorted(entry.rglob("*.py")) if entry.is_dir() else [entry] * (entry.suffix == ".py")


def _read(source: Path) -> str:
    return " ".join(source.read_text(errors="ignore").split())[:200_000]


def _passages(texts: Iterable[str], rows: int) -> list[str]:
    """Distinct and shuffled: at most `rows`, then the queries, which do not depend on `rows`."""
    distinct = list(
        dict.fromkeys(
            text[at : at + CHARACTERS]
            for text in texts
            for at in range(0, len(text) - CHARACTERS, CHARACTERS)
        )
    )
    order = np.random.default_rng(0).permutation(len(distinct))[: ROWS + QUERIES].tolist()
    return [distinct[number] for number in order[:-QUERIES][:rows] + order[-QUERIES:]]


def _tokenize(tokenizer: Any, passages: list[str]) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Every core has a process already.
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    return np.array([item.ids for item in tokenizer.encode_batch_fast(passages)], np.int32)


@torch.no_grad()
def embeddings(rows: int, load: Callable[[], Encoder]) -> tuple[Tensor, Tensor]:
    """The first `rows` unit vectors (fewer, where little is installed) and the queries.

    Other processes read while this one loads the model, and tokenise while it runs the model.
    """
    device, dtype, step = ("cuda", torch.half, 4096)
    if not torch.cuda.is_available():
        device, dtype, step = ("cpu", torch.float, 256)
    with multiprocessing.get_context("fork").Pool(torch.get_num_threads()) as pool:
        sources = chain.from_iterable(pool.map(_sources, sorted(PACKAGES.iterdir()), 1))
        texts = pool.imap(_read, sources, 64)
        model, tokenizer = load()
        model.to(device, dtype).eval()
        passages, parts = _passages(texts, rows), []
        batches = (passages[at : at + step] for at in range(0, len(passages), step))
        for tokens in pool.imap(partial(_tokenize, tokenizer), batches):
            ids = torch.from_numpy(tokens).to(device).long()
            is_token = ids != 0
            states = model(input_ids=ids, attention_mask=is_token).last_hidden_state.float()
            parts.append(torch.nn.functional.normalize((states * is_token[..., None]).sum(1)))
    x = torch.cat(parts)
    return x[:-QUERIES].to("cpu", copy=True), x[-QUERIES:].to("cpu", copy=True)
