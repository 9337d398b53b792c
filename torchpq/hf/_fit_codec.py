"""Fits a ``KVCodec`` so that its errors fall where the model's loss feels them least."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchpq._arguments import checked_int
from torchpq._kmeans import Lloyd, looked_up, seeded
from torchpq._progress import tracked
from torchpq.hf._calibration import SINKS, pieces, record, recording
from torchpq.nn import KVCodec

CODEWORDS = 256
ITERATIONS = 15
# Added to the eigenvalues of the gradients' moment, as a share of their mean. It bounds the
# transform's condition, and keeps directions that this text happens not to use.
DAMPING = 0.01


class _Sample:
    """One layer's keys, or its values. Tensors have the heads first."""

    def __init__(self) -> None:
        self.states: list[Tensor] = []
        self.importances: list[Tensor] = []  # the length of each token's gradient
        self.moment: Any = 0

    def add(self, states: Tensor, gradients: Tensor) -> None:
        gradients = gradients.double()
        self.states.append(states.contiguous())
        self.importances.append(gradients.norm(dim=-1))
        self.moment = self.moment + gradients.mT @ gradients

    def fit(self, bits: int, are_keys: bool, rng: np.random.Generator) -> dict[str, Tensor]:
        """One layer's part of the codec's buffers."""
        x, dsub = torch.cat(self.states, 1).double(), 8 // bits
        heads, count, dim = x.shape
        transform = _transform(x, self.moment, dsub)
        parts = (x @ transform).view(heads, count, dim // dsub, dsub).transpose(0, 1)
        # Rare tokens count for more than their number, as other kinds of text have more of them.
        rarity = 1 + _relative((parts - parts.mean(0)).square().sum(-1), 0)
        weights = _relative(torch.cat(self.importances, 1), 1).T[..., None] * rarity
        lloyd = Lloyd(
            parts.flatten(1).float(), heads * dim // dsub, rng, weights.flatten(1).float()
        )
        codebook = lloyd.improve(lloyd.spread_start(CODEWORDS), ITERATIONS)
        mean = parts.mean(0)
        stretch = torch.ones_like(mean)
        if are_keys:
            decoded = looked_up(codebook, lloyd.assign(codebook)).view(parts.shape)
            stretch = _stretch(parts - mean, decoded - mean, bits)
        # Moved so that stretching the codewords about zero stretches them about the mean.
        offset = mean / stretch - mean
        return {
            "codebook": codebook.unflatten(0, (heads, -1)) + offset[:, :, None],
            "transform": transform,
            "offset": offset.view(heads, 1, dim),
            "basis": stretch.view(heads, dim, 1) * torch.linalg.inv(transform),
        }


def _stretch(centred: Tensor, decoded: Tensor, bits: int) -> Tensor:
    """Codewords are means, so they shrink each channel, which flattens attention's peaks.

    Undoing all of that would also raise the noise. This much was best on held-out text.
    """
    shrinkage = centred.square().sum(0) / (centred * decoded).sum(0)
    return shrinkage.nan_to_num(1).clamp(1, 2).sqrt() * (1 + 0.16 / 4**bits)


def _relative(x: Tensor, dim: int) -> Tensor:
    return x / x.mean(dim, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)


def _transform(x: Tensor, moment: Tensor, dsub: int) -> Tensor:
    """``[heads, dim, dim]``, after which a squared error is what it costs the loss.

    To second order an error ``e`` costs ``e @ moment @ e``, so a root of the moment comes first.
    The principal axes of the result are then dealt out so that all sub-vectors are as hard to code.
    """
    costs, axes = torch.linalg.eigh(moment)
    root = axes * (_relative(costs.clamp_min(0), 1) + DAMPING).sqrt()[:, None]
    centred = (x - x.mean(1, keepdim=True)) @ root
    spreads, axes = torch.linalg.eigh(centred.mT @ centred)
    order = torch.tensor([_balanced(head, dsub) for head in spreads.cpu().numpy()], device=x.device)
    transform = root @ axes.take_along_dim(order[:, None], 2)
    # Near 1, codewords are safe in float16.
    size = (x @ transform).square().mean((1, 2), keepdim=True).sqrt()
    return transform / size.where(size > 0, 1)


def _balanced(spreads: np.ndarray, dsub: int) -> list[int]:
    """Ascending ``spreads`` in groups of ``dsub`` with like products, as in Ge et al.'s OPQ."""
    logs = np.log(spreads.clip(1e-300))
    groups = np.empty((len(spreads) // dsub, 0), dtype=int)
    for largest_first in np.arange(len(spreads))[::-1].reshape(dsub, -1):
        groups = np.column_stack([groups[logs[groups].sum(1).argsort()], largest_first])
    return groups.flatten().tolist()


def fit_kv_codec(
    model: PreTrainedModel,
    input_ids: Any,
    *,
    bits: int = 2,
    seed: int = 0,
    progress: bool | None = None,
    max_length: int | None = None,
) -> KVCodec:
    """Learns the codec for a :class:`PQCache`, on the model's device. The model stays as it was.

    Args:
        model: A causal language model. It runs forward and backward over the text once.
        input_ids: Unpadded tokens of the kinds of text to come: ``[T]``, ``[N, T]``, or a list of
            texts of any lengths. About 12,000 are enough, and the texts may be short.
        bits: 4, 2 or 1 for each channel.
        seed: Of k-means.
        progress: Whether to show bars; by default only on a terminal.
        max_length: The longest context to serve; by default the longest that the model takes.
    """
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise TypeError(
            f"model must be a transformers causal language model, got {type(model).__name__}"
        )
    if model.config.is_encoder_decoder:
        raise NotImplementedError("a PQCache cannot serve cross-attention")
    bits, rng = KVCodec._SETTINGS["bits"].checked("bits", bits), seeded(seed)
    max_length = None if max_length is None else checked_int("max_length", max_length, 16)
    with torch.inference_mode(False), torch.no_grad():
        parts = pieces(model, input_ids, max_length)
        if (count := sum(len(part.tokens) - SINKS for part in parts)) < CODEWORDS:
            raise ValueError(
                f"input_ids must have at least {CODEWORDS} tokens beyond the first {SINKS} of each "
                f"text, got {count}"
            )
        samples: list[_Sample] = []
        with recording(model):
            for number in tracked(range(len(parts)), "reading", progress):
                recorded = record(model, parts[number])
                samples = samples or [_Sample() for _ in recorded]
                for sample, pair in zip(samples, recorded, strict=True):
                    sample.add(*pair)
        return _fitted(samples, bits, rng, progress).to(model.device)


def _fitted(
    samples: list[_Sample], bits: int, rng: np.random.Generator, progress: bool | None
) -> KVCodec:
    shapes = [sample.moment.shape for sample in samples]
    if shapes[2:] != shapes[:-2]:
        raise NotImplementedError("a PQCache cannot serve layers of different shapes")
    (heads, key_dim, _), (_, value_dim, _) = shapes[:2]
    codec = KVCodec(len(samples) // 2, heads, key_dim, value_dim, bits)
    for number in tracked(range(len(samples)), "codebooks", progress):
        layer, side = number // 2, ("key", "value")[number % 2]
        for name, tensor in samples[number].fit(bits, side == "key", rng).items():
            getattr(codec, f"{side}_{name}")[layer] = tensor
    codec._set_fit()
    return codec
