"""The codebooks of a language model's keys and values."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchpq._arguments import as_floats, as_tensor, check_device
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import ChannelBits, Size


@public
class KVCodec(Module):
    """Codes the keys and values of each layer and head. :func:`torchpq.hf.fit_kv_codec` makes one.

    A key ``k`` is coded as ``k @ key_transform + key_offset``, in which ``8 / bits`` channels share
    a byte, and stands for its codewords times ``key_basis``. Values are coded alike.

    Args:
        layers: The model's layers.
        heads: Its key and value heads, which may be fewer than its query heads.
        key_dim: The width of a key, a multiple of ``8 / bits``.
        value_dim: That of a value.
        bits: 4, 2 or 1 for each channel.
    """

    if TYPE_CHECKING:
        layers: int
        heads: int
        key_dim: int
        value_dim: int
        bits: int
        key_codebook: Tensor
        key_transform: Tensor
        key_offset: Tensor
        key_basis: Tensor
        value_codebook: Tensor
        value_transform: Tensor
        value_offset: Tensor
        value_basis: Tensor

    def __init__(
        self, layers: Size, heads: Size, key_dim: Size, value_dim: Size, bits: ChannelBits = 2
    ) -> None:
        super().__init__(locals())
        zeros = partial(torch.zeros, self.layers, self.heads, dtype=torch.float32)
        dsub = 8 // self.bits
        for side, dim in (("key", self.key_dim), ("value", self.value_dim)):
            if dim % dsub != 0:
                raise ValueError(
                    f"{side}_dim must be a multiple of {dsub} at {self.bits} bits, got {dim}"
                )
            self.register_buffer(f"{side}_codebook", zeros(dim // dsub, 256, dsub))
            self.register_buffer(f"{side}_transform", zeros(dim, dim))
            self.register_buffer(f"{side}_offset", zeros(1, dim))
            self.register_buffer(f"{side}_basis", zeros(dim, dim))

    def forward(
        self,
        layer: int,
        queries: Tensor,
        key_codes: Tensor,
        value_codes: Tensor,
        starts: Tensor,
        ends: Tensor,
        scale: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """:func:`torchpq.pq_attention` over codes from :meth:`encode`, with a float32 output.

        ``layer`` chooses the codebooks and transforms. The other arguments are those of the op.
        """
        queries = as_floats("queries", self._checked("queries", queries, self.key_dim, True))
        batch, heads, count, _ = queries.shape
        rows = queries.detach().reshape(
            batch, self.heads, heads // self.heads * count, self.key_dim
        )
        output, lse = torch.ops.torchpq.pq_attention(
            (rows.float() @ self.key_basis[layer].mT).to(queries.dtype),
            self._as_tensor("key_codes", key_codes),
            self._as_tensor("value_codes", value_codes),
            self.key_codebook[layer],
            self.value_codebook[layer],
            self._as_tensor("starts", starts),
            self._as_tensor("ends", ends),
            scale,
        )
        output = output.float() @ self.value_basis[layer]
        return output.view(batch, heads, count, self.value_dim), lse.view(batch, heads, count)

    @torch.jit.export
    def encode(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The uint8 codes of a ``layer``'s ``keys`` and ``values``, both ``[B, heads, N, dim]``.

        Each result is ``[B, heads, N, dim * bits / 8]``.
        """
        keys = self._checked("keys", keys, self.key_dim, False)
        values = self._checked("values", values, self.value_dim, False)
        return (
            _encoded(
                keys, self.key_transform[layer], self.key_offset[layer], self.key_codebook[layer]
            ),
            _encoded(
                values,
                self.value_transform[layer],
                self.value_offset[layer],
                self.value_codebook[layer],
            ),
        )

    @torch.jit.export
    def decode(self, layer: int, key_codes: Tensor, value_codes: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 keys and values that a ``layer``'s codes from :meth:`encode` stand for."""
        keys = self._checked("key_codes", key_codes, self.key_dim * self.bits // 8, False)
        values = self._checked("value_codes", value_codes, self.value_dim * self.bits // 8, False)
        return (
            _decoded(keys, self.key_codebook[layer], self.key_basis[layer]),
            _decoded(values, self.value_codebook[layer], self.value_basis[layer]),
        )

    def _as_tensor(self, name: str, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and not isinstance(x, Tensor):
            return as_tensor(name, x).to(self.key_codebook.device)
        return x

    def _checked(self, name: str, x: Tensor, width: int, is_grouped: bool) -> Tensor:
        x = self._as_tensor(name, x)
        if not self._fitted:
            raise RuntimeError("this codec is not fitted; call fit_kv_codec, or load a state dict")
        has_heads = x.dim() == 4 and (
            x.size(1) % self.heads == 0 if is_grouped else x.size(1) == self.heads
        )
        if not has_heads or x.size(3) != width:
            heads = f"a multiple of {self.heads}" if is_grouped else str(self.heads)
            raise ValueError(
                f"{name} must have shape [B, {heads}, N, {width}], got {list(x.shape)}"
            )
        check_device(name, x, self.key_codebook.device)
        return x

    def _keeps_dtype(self, name: str) -> bool:
        return True


def _encoded(x: Tensor, transform: Tensor, offset: Tensor, codebook: Tensor) -> Tensor:
    """The heads side by side are one product quantizer."""
    rows = (x.detach().float() @ transform + offset).transpose(1, 2).flatten(2)
    codes = torch.ops.torchpq.pq_encode(rows, codebook.flatten(0, 1))
    return codes.unflatten(2, (x.size(1), codebook.size(1))).transpose(1, 2)


def _decoded(codes: Tensor, codebook: Tensor, basis: Tensor) -> Tensor:
    rows = torch.ops.torchpq.pq_decode(codes.transpose(1, 2).flatten(2), codebook.flatten(0, 1))
    return rows.unflatten(2, (codes.size(1), basis.size(1))).transpose(1, 2) @ basis
