"""A product quantizer that trains inside a model."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchpq._arguments import as_floats, as_tensor, check_device, check_width
from torchpq._kmeans import looked_up
from torchpq.nn import _fitting
from torchpq.nn._decoding import decoded
from torchpq.nn._geometry import rotated, unrotated
from torchpq.nn._layers.masking import checked_mask
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import Bits, Flag, Size, Weight


@public
class ProductQuantizer(Module):
    """Replaces each of ``m`` sub-vectors by the nearest of its ``2**bits`` trainable codewords.

    Call :meth:`fit` first, or initialise ``codebook`` yourself.

    Args:
        dim: The width of the vectors, a multiple of ``m``.
        rotate: Let ``fit`` learn a rotation (OPQ) that makes the codes more accurate.
        commitment: The weight of the part of the loss that pulls inputs to their codewords.
    """

    if TYPE_CHECKING:
        dim: int
        m: int
        bits: int
        rotate: bool
        commitment: float
        rotation: Tensor | None

    def __init__(
        self, dim: Size, m: Size, bits: Bits = 8, *, rotate: Flag = False, commitment: Weight = 0.25
    ) -> None:
        super().__init__(locals())
        shape = _fitting.codebook_shape("dim", self.dim, self.m, self.bits)
        self.codebook = nn.Parameter(torch.zeros(shape))
        self.register_buffer("rotation", _fitting.identity(self.dim, self.dim) if rotate else None)

    @torch.no_grad()
    def fit(
        self, x: Any, *, weights: Any = None, seed: int = 0, progress: bool | None = None
    ) -> "ProductQuantizer":
        """Learns the codebook by k-means on a sample of ``x [N, dim]``, a tensor or NumPy array.

        ``weights`` are ``[N]``, or ``[N, m]`` for each sub-vector. A failed call changes nothing.
        ``seed`` fixes the sample and the start; ``progress`` forces or hides the bar.
        """
        codebook, rotation = _fitting.learn_quantizer(
            x, self.codebook, self.rotate, weights, seed, progress
        )
        self._set_fit(codebook=codebook, rotation=rotation)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Quantizes ``x [..., dim]``.

        Returns the quantized values, through which gradients pass straight to ``x``; the int64
        codeword indices ``[..., m]``; and the loss that draws codewords and ``x`` together.
        Where ``mask [...]`` is false, the value is zero, the index -1, and ``x`` has no effect.
        """
        x = self._checked("x", x, self.dim)
        if mask is not None:
            mask = checked_mask(mask, x)
            x = x.masked_fill(~mask, 0)
        indices = torch.ops.torchpq.unpack_codes(self.encode(x), self.m, self.bits)
        nearest = unrotated(looked_up(self.codebook.float(), indices), self.rotation)
        if mask is not None:
            nearest, indices = nearest.masked_fill(~mask, 0), indices.masked_fill(~mask, -1)
        exact = x.float()
        codebook_loss = _mean_square(nearest - exact.detach(), mask)
        loss = codebook_loss + self.commitment * _mean_square(exact - nearest.detach(), mask)
        quantized = nearest.detach() + (exact - exact.detach())
        return quantized.to(x.dtype) if x.is_floating_point() else quantized, indices, loss

    @torch.jit.export
    def encode(self, x: Tensor) -> Tensor:
        """The packed uint8 codes ``[..., ceil(m * bits / 8)]`` of ``x [..., dim]``."""
        x = rotated(as_floats("x", self._checked("x", x, self.dim).detach()), self.rotation)
        return torch.ops.torchpq.pq_encode(x, as_floats("codebook", self.codebook.detach()))

    @torch.jit.export
    def decode(self, codes: Tensor) -> Tensor:
        """The vectors ``[..., dim]`` that ``codes`` stand for, differentiable in the codebook."""
        codes, codebook = self._as_tensor("codes", codes), self.codebook
        if codes.dtype != torch.uint8:
            raise TypeError("codes must be uint8, from encode or torchpq.pack_codes(indices, bits)")
        codes = self._checked("codes", codes, (self.m * self.bits + 7) // 8)
        return unrotated(decoded(codes, codebook, self.bits), self.rotation).to(codebook.dtype)

    def _as_tensor(self, name: str, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and not isinstance(x, Tensor):
            return as_tensor(name, x).to(self.codebook.device)
        return x

    def _checked(self, name: str, x: Tensor, width: int) -> Tensor:
        x = self._as_tensor(name, x)
        if torch.jit.is_tracing():  # a trace would warn about each value that is compared
            return x
        check_width(name, list(x.shape), width)
        check_device(name, x, self.codebook.device)
        if not self._fitted and not torch.compiler.is_compiling():
            if not bool(self.codebook.any()):
                raise RuntimeError(
                    "this quantizer is not fitted; call fit(x), load a state dict, or initialise "
                    "its codebook"
                )
            self._fitted = True
        return x

    def _keeps_dtype(self, name: str) -> bool:
        return name == "rotation"


def _mean_square(errors: Tensor, mask: Tensor | None) -> Tensor:
    """Over the rows that ``mask`` keeps. The others must be zero."""
    if mask is None:
        return errors.square().mean()
    return errors.square().sum() / (mask.sum().clamp_min(1) * errors.size(-1))
