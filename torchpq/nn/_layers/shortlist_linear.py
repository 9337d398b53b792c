"""An output layer that computes only the logits worth computing, after Marian's LSH shortlist."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchpq._arguments import as_id_set, as_tensor, check_device, check_width
from torchpq._inputs import chunk_rows
from torchpq._kmeans import seeded
from torchpq._ops import shortlist  # noqa: F401  (declares the ops)
from torchpq.nn._fitting import random_rotation
from torchpq.nn._layers.replacing import check_plain_layer
from torchpq.nn._layers.row_logits import is_read_in_place, row_logits, wants_gradient
from torchpq.nn._state.format import StateError, StateReader
from torchpq.nn._state.module import Module, public
from torchpq.nn._state.settings import Flag, Results, Size, Switch

# Hidden states are huge along directions in which all rows of the weight agree. Those decide no
# ranking, yet would decide every sign. So each principal direction of the rows is scaled up in the
# rows and down in the queries, by its variance to this power; inner products stay as they were.
# 1/2 would whiten the rows. On GPT-2 and SmolLM2, 0.3 to 0.4 finds the best row most often.
_WHITENING = 0.375
# A bias this far below the largest masks its row, and further depth must not drown the weights.
_BIAS_RANGE = 30.0


@public
class ShortlistLinear(Module):
    """Stands in for an output ``nn.Linear``: exact logits for ``k`` rows and ``-inf`` elsewhere.

    The rows are those whose hashes are nearest to the input's. Make one with :meth:`from_linear`.
    The constructor gives an empty one to load a state into.

    Args:
        in_features, out_features, has_bias: The shape of the ``nn.Linear``.
        hash_bits: The length of a row's hash. More bits miss fewer rows.

    Attributes:
        include: Rows that are always scored, in place of the worst, or ``None``.
        exact: Score every row, as a loss or constrained decoding needs.
    """

    __jit_unused_properties__ = ["include"]  # noqa: RUF012
    if TYPE_CHECKING:
        in_features: int
        out_features: int
        hash_bits: int
        k: int
        exact: bool
        _include: Tensor | None
        weight: Tensor
        bias: Tensor | None
        codes: Tensor
        projection: Tensor
        offset: Tensor

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        has_bias: Flag = True,
        *,
        hash_bits: Size = 1024,
        k: Results = 100,
        exact: Switch = False,
    ) -> None:
        super().__init__(locals())
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features)) if has_bias else None
        )
        codes = torch.zeros(out_features, (self.hash_bits + 7) // 8, dtype=torch.uint8)
        self.register_buffer("codes", codes)
        self.register_buffer("projection", torch.zeros(hash_bits, in_features, dtype=torch.float32))
        self.register_buffer("offset", torch.zeros(hash_bits, dtype=torch.float32))
        self.register_buffer("_include", None, persistent=False)  # a state holds it at any length

    @property
    def include(self) -> Tensor | None:
        return self._include

    @include.setter
    def include(self, rows: Any) -> None:
        self._include = None if rows is None else self._checked_rows(rows)

    def _checked_rows(self, rows: Any) -> Tensor:
        rows = as_id_set("include", rows, self.codes.device)
        if rows.dim() != 1:
            raise ValueError(f"include must be 1-D or None, got shape {list(rows.shape)}")
        if len(outside := rows[(rows < 0) | (rows >= self.out_features)]) > 0:
            raise ValueError(
                f"include must hold rows 0 to {self.out_features - 1}, got {int(outside[0])}"
            )
        return rows.unique()

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, hash_bits: int = 1024, k: int = 100, seed: int = 0
    ) -> "ShortlistLinear":
        """Hashes the rows of ``linear``. Its parameters are shared, so tied weights stay tied.

        The defaults find GPT-2's best token only 9 times in 10; for a language model, start from
        ``hash_bits=2048, k=1000``.
        """
        check_plain_layer("linear", linear, nn.Linear)
        if not isinstance(linear.weight, nn.Parameter):
            raise TypeError(
                "linear.weight is computed and cannot be shared; remove its parametrization or "
                "pruning first"
            )
        has_bias = linear.bias is not None
        with torch.device("meta"):
            module = cls(
                linear.in_features, linear.out_features, has_bias, hash_bits=hash_bits, k=k
            )
        module.weight, module.bias = linear.weight, linear.bias
        return module.rehash(seed=seed).train(linear.training)

    def rehash(self, *, seed: int = 0) -> "ShortlistLinear":
        """Hashes the rows again, by directions drawn from ``seed``. Call it after training them."""
        device = self.weight.device
        with self._editing(), torch.autocast(device.type, enabled=False):
            weight, bias = as_tensor("weight", self.weight), self.bias
            bias = weight.new_zeros(len(weight)) if bias is None else as_tensor("bias", bias)
            bias = bias.clamp_min(bias.max() - _BIAS_RANGE)
            step = chunk_rows(max(self.in_features, self.hash_bits), device)
            pieces = list(zip(weight.split(step), bias.split(step), strict=True))
            mean = sum(_joined(*piece).sum(0) for piece in pieces) / self.out_features
            scatter = torch.zeros([self.in_features + 1] * 2, dtype=torch.float64, device=device)
            for piece in pieces:
                rows = _joined(*piece) - mean
                scatter.addmm_(rows.T, rows)
            for_rows, for_queries = (
                side.to(device) for side in _projections(scatter.cpu(), self.hash_bits, seed)
            )
            hashes = [
                torch.ops.torchpq.lsh_encode((_joined(*piece) - mean).float() @ for_rows.T)
                for piece in pieces
            ]
            self.codes = torch.cat(hashes)
            self.projection, self.offset = for_queries[:, :-1].clone(), for_queries[:, -1].clone()
            self._fitted = True
        return self

    def forward(self, input: Tensor) -> Tensor:
        """Logits ``[..., out_features]``, which are ``-inf`` outside each input's shortlist."""
        self._check_input(input)
        weight, bias = self.weight, self.bias
        if self.exact:
            return nn.functional.linear(input, weight, bias)
        # A trace may later be differentiated, whatever its example was.
        is_plain = self._include is None and not torch.jit.is_tracing()
        if is_plain and is_read_in_place(input, weight) and not wants_gradient(input, weight, bias):
            hashed = self._hashed(input)
            return torch.ops.torchpq._shortlist_logits(
                input, hashed, self.codes, weight, bias, self.k
            )
        logits, ids = self.shortlist(input)
        shape = list(input.shape[:-1]) + [self.out_features]  # noqa: RUF005
        return logits.new_full(shape, float("-inf")).scatter_(-1, ids, logits)

    @torch.jit.export
    def shortlist(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and ascending row numbers, ``[..., min(k, rows)]``, for the inputs ``h``."""
        self._check_input(h)
        if self.exact:
            logits = nn.functional.linear(h, self.weight, self.bias)
            return logits, torch.arange(self.out_features, device=h.device).expand_as(logits)
        distances, ids = torch.ops.torchpq.hamming_topk(
            self._hashed(h.detach().float()), self.codes, min(self.k, self.out_features), False
        )
        if self._include is not None:
            ids = _including(self._include, distances, ids, self.out_features)
        return row_logits(h, self.weight, self.bias, ids), ids

    def _check_input(self, h: Tensor) -> None:
        if not self._fitted:
            raise RuntimeError("this layer is not hashed; use from_linear or load a state dict")
        if not torch.jit.is_tracing():  # a trace would warn about each size that is compared
            check_device("the input", h, self.codes.device)
            check_width("the input", list(h.shape), self.in_features)

    def _hashed(self, h: Tensor) -> Tensor:
        projection, offset = self.projection.float(), self.offset.float()  # a script may be cast
        return torch.ops.torchpq._hash_inputs(h, projection, offset)

    def _keeps_dtype(self, name: str) -> bool:
        return name in ("codes", "projection", "offset")

    def _content_keys(self) -> list[str]:
        return ["include"]

    def _contents(self) -> dict[str, Tensor]:
        nothing = self.codes.new_empty(0, dtype=torch.int64)
        return {"include": nothing if self.include is None else self.include}

    def _implied_by(self, state: StateReader) -> dict[str, Tensor]:
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        return {"include": nothing} if state.integer("format_version", 1) < 2 else {}

    def _load_contents(self, state: StateReader, assign: bool) -> None:
        rows = state.tensor("include", torch.int64, [None])
        try:
            self.include = rows if len(rows) > 0 else None
        except ValueError as error:
            raise StateError(error) from None


@torch.jit.script_if_tracing
def _including(include: Tensor, distances: Tensor, ids: Tensor, rows: int) -> Tensor:
    """The ascending ``include``, and the nearest others among ``ids`` in the slots left."""
    count, k = include.size(0), ids.size(-1)
    if count > k:
        raise ValueError(f"include names {count} rows, more than k={k}; raise k")
    if count == 0:
        return ids
    is_included = include[torch.searchsorted(include, ids).clamp_max(count - 1)] == ids
    ranks = (distances.long() * rows + ids).masked_fill(is_included, 1 << 62)
    others = ranks.topk(k - count, largest=False, sorted=False).values % rows
    return torch.cat([others, include.expand_as(ids[..., :count])], -1).sort().values


def _joined(weight: Tensor, bias: Tensor) -> Tensor:
    """Float64 rows that end in their bias, for inputs that end in a 1."""
    return torch.cat([weight.double(), bias.double()[:, None]], 1)


def _projections(scatter: Tensor, hash_bits: int, seed: int) -> tuple[Tensor, Tensor]:
    """Float32 ``[hash_bits, width]`` for the centred rows, and its dual for the queries."""
    if not bool(scatter.isfinite().all()):
        raise ValueError("the layer's weight and bias must be finite, apart from biases of -inf")
    variances, directions = torch.linalg.eigh(scatter)
    scales = (variances / variances.max().clamp_min(1e-300)).clamp_min(1e-10) ** _WHITENING
    rotation = random_rotation(hash_bits, len(scatter), seeded(seed), scatter.device).double()
    return (rotation / scales @ directions.T).float(), (rotation * scales @ directions.T).float()
