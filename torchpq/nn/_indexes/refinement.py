"""The vectors that an index refines by. A row stands for ``center + scale * values``, so that data
far from the origin, tiny or huge keeps its precision. Values are float16, or 8-bit scalar codes."""

import torch
from torch import Tensor


def _power_of_two_below(x: Tensor) -> Tensor:
    x = x.clamp_min(1.2e-38)
    return x / (2 * torch.frexp(x)[0])


def center_near(mean: Tensor, x: Tensor) -> Tensor:
    """The float64 ``mean``, rounded to a fraction of the spread of some rows ``x [N, D]``.

    Taking such a round number away leaves data that float16 holds exactly, such as bytes, exact.
    """
    step = _power_of_two_below((x - mean.float()).abs().mean(dtype=torch.float64) / 2)
    return (mean / step).round() * step


def encoded_vectors(x: Tensor, center: Tensor, bits: int) -> dict[str, Tensor]:
    x = x - center
    if bits == 8:
        values, scales = torch.ops.torchpq.sq_encode(x, 8)
    else:
        scales = _power_of_two_below(x.abs().amax(-1))  # which rounds nothing
        values = (x / scales.unsqueeze(-1)).half()
    return {"vectors": values, "vector_scales": scales}


def decoded_vectors(values: Tensor, scales: Tensor, center: Tensor) -> Tensor:
    if values.is_floating_point():
        return center + scales.unsqueeze(-1) * values
    return center + torch.ops.torchpq.sq_decode(values, scales, center.size(0), 8)
