"""torchpq in Hugging Face models. Importing this lets ``from_pretrained`` load its modules."""

from torchpq.hf._pretrained import prepare

__all__ = ["prepare"]
