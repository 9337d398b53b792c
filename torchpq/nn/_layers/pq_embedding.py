"""A compressed embedding table."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torchpq._arguments import as_tensor, checked_int
from torchpq._inputs import chunks, finite_floats
from torchpq.nn._fitting import codebook_shape, learn_quantizer
from torchpq.nn._geometry import decoded
from torchpq.nn._layers.replacing import check_plain_layer
from torchpq.nn._state.format import StateReader
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import Bits, Count, Row, Size


@public
class PQEmbedding(Module):
    """Stands in for ``nn.Embedding``, with fixed codes and a trainable ``codebook``.

    Make one with :meth:`from_embedding`. The constructor gives an empty one to load a state into.
    The row at ``padding_idx`` is kept exactly and takes no gradient.
    """

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    if TYPE_CHECKING:
        num_embeddings: int
        m: int
        bits: int
        padding_idx: int | None
        codes: Tensor
        padding: Tensor | None

    def __init__(
        self,
        num_embeddings: Count,
        embedding_dim: Size,
        m: Size,
        bits: Bits = 8,
        *,
        padding_idx: Row = None,
    ) -> None:
        rows = checked_int("num_embeddings", num_embeddings, 1)
        if padding_idx is not None:
            padding_idx = checked_int("padding_idx", padding_idx, -rows, rows - 1) % rows
        super().__init__(locals())
        shape = codebook_shape("embedding_dim", int(embedding_dim), self.m, self.bits)
        self.codebook = nn.Parameter(torch.zeros(shape))
        codes = torch.zeros(rows, (self.m * self.bits + 7) // 8, dtype=torch.uint8)
        self.register_buffer("codes", codes)
        self.register_buffer("padding", None if padding_idx is None else torch.zeros(embedding_dim))

    @classmethod
    @torch.no_grad()
    def from_embedding(
        cls,
        embedding: nn.Embedding,
        m: int,
        bits: int = 8,
        *,
        seed: int = 0,
        progress: bool | None = None,
    ) -> "PQEmbedding":
        """Compresses each row of ``embedding`` to ``m`` codes, on its device and in its dtype."""
        check_plain_layer("embedding", embedding, nn.Embedding)
        weight, padding_idx = as_tensor("weight", embedding.weight.detach()), embedding.padding_idx
        if embedding.max_norm is not None:
            weight = weight.renorm(embedding.norm_type, 0, embedding.max_norm)
        module = cls(len(weight), weight.size(1), m, bits, padding_idx=padding_idx).to(
            weight.device, weight.dtype
        )
        module.codebook.requires_grad_(embedding.weight.requires_grad)

        # Rounded to the table's dtype first, so that the codes name the nearest stored codewords.
        codebook, _ = learn_quantizer(weight, module.codebook, False, None, seed, progress)
        codebook = codebook.to(weight.dtype).float()
        codes = [
            torch.ops.torchpq.pq_encode(finite_floats(chunk, start), codebook)
            for start, chunk in chunks(weight, weight.device, "encoding", progress)
        ]
        padding = None if padding_idx is None else weight[padding_idx]
        module._set_fit(codebook=codebook, codes=torch.cat(codes), padding=padding)
        return module.train(embedding.training)

    def forward(self, input: Tensor) -> Tensor:
        """The vectors ``[..., embedding_dim]`` of the integer indices ``input``."""
        if not self._fitted:
            raise RuntimeError("this PQEmbedding is empty; use from_embedding or load a state dict")
        vectors = decoded(nn.functional.embedding(input, self.codes), self.codebook, self.bits)
        if self.padding is not None and self.padding_idx is not None:
            padding = self.padding.to(vectors.dtype)  # FSDP casts parameters alone
            return torch.where((input == self.padding_idx).unsqueeze(-1), padding, vectors)
        return vectors

    @property
    def weight(self) -> Tensor:
        """The whole table, decoded anew on each access."""
        return self.forward(torch.arange(self.num_embeddings, device=self.codes.device))

    def _keeps_dtype(self, name: str) -> bool:
        return name == "codes"

    def _is_vital(self, name: str) -> bool:
        return name in ("codebook", "codes", "padding")

    def _load_header(self, state: StateReader) -> None:
        super()._load_header(state)
        if self.num_embeddings != len(self.codes):
            saved = state.tensor("codes", torch.uint8, [self.num_embeddings, self.codes.size(1)])
            self.codes = torch.empty_like(saved, device=self.codes.device)
