"""A compressed embedding table."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchpq._arguments import as_floats, as_ids, as_tensor, check_device, check_width, checked_int
from torchpq._inputs import chunks, finite_floats, first_bad_row
from torchpq.nn._decoding import decoded
from torchpq.nn._fitting import codebook_shape, learn_quantizer
from torchpq.nn._layers.coded_product import coded_product
from torchpq.nn._layers.replacing import check_plain_layer
from torchpq.nn._state.changes import will_write
from torchpq.nn._state.format import StateReader
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import Bits, Count, Row, Size

torch.fx.wrap("decoded")  # it looks at its tensors


@public
class PQEmbedding(Module):
    """Stands in for ``nn.Embedding``, with codes for rows and a trainable ``codebook``.

    Make one with :meth:`from_embedding`. The constructor gives an empty one to load a state into.
    The row at ``padding_idx`` is kept exactly and takes no gradient. Each of the ``num_embeddings``
    rows of width ``embedding_dim`` is ``m`` codes of ``bits`` bits.
    """

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    if TYPE_CHECKING:
        num_embeddings: int
        embedding_dim: int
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
        self._check_fitted()
        vectors = decoded(torch.ops.torchpq._take_rows(input, self.codes), self.codebook, self.bits)
        if self.padding is not None and self.padding_idx is not None:
            padding = self.padding.to(vectors.dtype)  # FSDP casts parameters alone
            return torch.where((input == self.padding_idx).unsqueeze(-1), padding, vectors)
        return vectors

    @property
    def weight(self) -> Tensor:
        """The whole table, decoded anew on each access."""
        return self.forward(torch.arange(self.num_embeddings, device=self.codes.device))

    @torch.jit.export
    def logits(self, h: Tensor) -> Tensor:
        """``h @ weight.T`` without the table, as ``[..., num_embeddings]``: a tied output layer."""
        self._check_fitted()
        check_device("h", h, self.codes.device)
        check_width("h", list(h.shape), self.embedding_dim)
        inputs = h.reshape(-1, self.embedding_dim)
        logits = coded_product(inputs, self.codebook, self.codes, self.bits)
        if self.padding is not None and self.padding_idx is not None:
            logits[:, self.padding_idx] = inputs @ self.padding.to(self.codebook.dtype)
        return logits.view(list(h.shape[:-1]) + [self.num_embeddings])  # noqa: RUF005

    def update(self, ids: Any, vectors: Any) -> None:
        """Encodes ``vectors [..., embedding_dim]`` into the distinct rows ``ids [...]``."""
        ids, vectors = as_ids("ids", ids, self.codes.device), as_tensor("vectors", vectors)
        if vectors.shape != (shape := (*ids.shape, self.embedding_dim)):
            raise ValueError(
                f"vectors must have shape {list(shape)} to match ids, got {list(vectors.shape)}"
            )
        ids, vectors = ids.flatten(), vectors.reshape(-1, self.embedding_dim)
        if len(outside := ids[(ids < 0) | (ids >= self.num_embeddings)]) > 0:
            raise IndexError(f"ids must be 0 to {self.num_embeddings - 1}, got {int(outside[0])}")
        distinct, counts = ids.unique(return_counts=True)
        if len(distinct) < len(ids):
            raise ValueError(f"ids must be distinct, but {int(distinct[counts > 1][0])} repeats")
        with self._editing():
            codes = self._encoded(vectors)
            will_write(self.codes, ids)
            self.codes.index_copy_(0, ids, codes)
            if self.padding is not None and len(at := (ids == self.padding_idx).nonzero()) > 0:
                will_write(self.padding)
                self.padding.copy_(vectors[int(at)])

    def append(self, vectors: Any) -> Tensor:
        """Encodes ``vectors [..., embedding_dim]`` into new rows, and returns their ids."""
        vectors, first = as_tensor("vectors", vectors), self.num_embeddings
        check_width("vectors", list(vectors.shape), self.embedding_dim)
        with self._editing():
            codes = self._encoded(vectors.reshape(-1, self.embedding_dim))
            self.codes = torch.cat([self.codes, codes])
            vars(self)["num_embeddings"] = len(self.codes)  # a user may not assign to it
        ids = torch.arange(first, self.num_embeddings, device=self.codes.device)
        return ids.view(vectors.shape[:-1])

    def _encoded(self, vectors: Tensor) -> Tensor:
        self._check_fitted()
        codebook, codes = as_tensor("codebook", self.codebook).detach(), []
        for start, chunk in chunks(vectors, self.codes.device, "encoding", False):
            chunk = as_floats("vectors", chunk)
            if (bad := first_bad_row(as_floats("vectors", chunk.to(codebook.dtype)))) >= 0:
                raise ValueError(f"row {start + bad} of vectors is not finite in {codebook.dtype}")
            codes.append(torch.ops.torchpq.pq_encode(chunk, codebook.float()))
        return torch.cat(codes)

    def _check_fitted(self) -> None:
        if not self._fitted:
            raise RuntimeError("this PQEmbedding is empty; use from_embedding or load a state dict")

    def _keeps_dtype(self, name: str) -> bool:
        return name == "codes"

    def _is_vital(self, name: str) -> bool:
        return name in ("codebook", "codes", "padding")

    def _load_header(self, state: StateReader) -> None:
        super()._load_header(state)
        if self.num_embeddings != len(self.codes):
            saved = state.tensor("codes", torch.uint8, [self.num_embeddings, self.codes.size(1)])
            self.codes = torch.empty_like(saved, device=self.codes.device)
