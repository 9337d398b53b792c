"""Kinds of data to measure recall on. Rows come in random order, so any may serve as queries."""

import re
from functools import cache

import pytest
import torch

SLOW = pytest.mark.slow  # for the tests that call text(), which downloads a model


def recall(ids, truth):
    """The share of the true neighbours that are among ``ids``."""
    found = torch.as_tensor(ids).cpu()
    return (found[:, :, None] == truth.cpu()[:, None]).any(1).float().mean().item()


def gaussian(count=12_000):
    return torch.randn(count, 32)


def unequal_lengths(count=12_000):
    topics = torch.randn(100, 32)[torch.randint(100, (count,))]
    return (torch.randn(count, 32) + topics) * torch.rand(count, 1).exp()


@cache
def sift():
    for package in ("cv2", "skimage"):
        pytest.importorskip(package)
    from benchmarks import corpora

    return corpora.sift(32_000, 0)


@cache
def text():
    """Some 2,000 embeddings: the first words of each sentence of Python's language reference."""
    pytest.importorskip("transformers")
    from examples.text import Encoder, paragraphs

    try:
        encoder = Encoder()
    except OSError:
        pytest.skip("needs a pretrained model")
    sentences = (part for text in paragraphs() for part in re.split(r"(?<=[.;:]) ", text))
    passages = list(dict.fromkeys(" ".join(sentence.split()[:10]) for sentence in sentences))
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    return encoder(passages).cpu()[order]
