"""Real English text from Python and torch themselves, and a sentence encoder to embed it with."""

import ast
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _prose(text: str) -> list[str]:
    """The paragraphs that are sentences, not code, tables or lists of arguments."""
    paragraphs = (" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
    return [
        paragraph
        for paragraph in paragraphs
        if len(paragraph) >= 30
        and not re.search(r">>>|---|::|^\w+:", paragraph)
        and sum(c.isalpha() or c == " " for c in paragraph) > 0.9 * len(paragraph)
    ]


def paragraphs(path: Path | None = None) -> list[str]:
    """The distinct prose paragraphs of a text file, or of Python's language reference."""
    text = path.read_text() if path else "\n\n".join(topics.values())
    return list(dict.fromkeys(_prose(text)))


def docstrings(count: int) -> list[tuple[str, str]]:
    """Up to `count` (summary, description) pairs from torch's and NumPy's source, shuffled."""
    files = sorted(path for pkg in (torch, numpy) for path in Path(pkg.__path__[0]).rglob("*.py"))
    random.Random(0).shuffle(files)
    summaries: dict[str, str] = {}
    for path in files:
        try:
            tree = ast.parse(path.read_bytes())
        except SyntaxError:  # written for a newer Python
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                parts = _prose(ast.get_docstring(node) or "")
                if len(parts) > 1:
                    summaries.setdefault(" ".join(parts[1:]), parts[0])
        if len(set(summaries.values())) >= count:
            break
    pairs = list({summary: body for body, summary in summaries.items()}.items())
    random.Random(0).shuffle(pairs)
    return pairs[:count]


class Encoder:
    """Unit vectors: the mean of a pretrained model's token states."""

    def __init__(self, name: str = ENCODER) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name).to(DEVICE).eval()

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        by_length = torch.tensor([len(text) for text in texts]).argsort()
        means = []
        for batch in tqdm(by_length.split(64), "embedding", leave=False, disable=None):
            tokens = self.tokenizer(
                [texts[i] for i in batch],
                padding=True,
                truncation=True,
                max_length=96,
                return_tensors="pt",
            ).to(DEVICE)
            states = self.model(**tokens).last_hidden_state
            means.append((states * tokens.attention_mask[..., None]).sum(1))
        return normalize(torch.cat(means))[by_length.argsort()]
