"""The private ops of a ``ShortlistLinear``'s inference."""

from torchpq._ops.declaration import declare

declare(
    "_hash_inputs",
    "uint8 [..., ceil(W / 8)]",
    projection="float [W, D]",
    x="float [..., D]",
    offset="float [W]",
)
declare(
    "_shortlist_logits",
    "float [..., N]",
    weight="float [N, W]",
    codes="uint8 [N, B]",
    x="float [..., W]",
    hashed="uint8 [..., B]",
    bias="float [N]",
)
