"""torchpq in Hugging Face models.

Importing this lets ``from_pretrained`` load its modules, and registers the ``"torchpq"`` attention.
"""

from torchpq.hf._cache import PQCache
from torchpq.hf._fit_codec import fit_kv_codec
from torchpq.hf._pretrained import prepare

__all__ = ["PQCache", "fit_kv_codec", "prepare"]
