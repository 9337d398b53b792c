"""The rules that the op library cannot register through the stable ABI."""

import torch

from torchpq import _library  # noqa: F401  (defines the ops)
from torchpq._fake import FAKE_KERNELS
from torchpq._vmap import OWN_DIMS, vmap_rule

_rules = torch.library.Library("torchpq", "FRAGMENT")

for _name, _kernel in FAKE_KERNELS.items():
    torch.library.register_fake(f"torchpq::{_name}", _kernel, lib=_rules)
    # Without this, outputs get a grad_fn that warns in backward.
    _rules.impl(_name, torch.library.fallthrough_kernel, "Autograd")

for _name in OWN_DIMS:
    torch.library.register_vmap(f"torchpq::{_name}", vmap_rule(_name), lib=_rules)
