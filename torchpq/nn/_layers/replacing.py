"""What the layers that replace one of PyTorch's ask of it."""

from typing import Any

from torch import nn


def check_plain_layer(name: str, layer: Any, kind: type[nn.Module]) -> None:
    """Raises unless the weights of ``layer`` are all there is to it."""
    if not isinstance(layer, kind):
        raise TypeError(f"{name} must be an nn.{kind.__name__}, got {type(layer).__name__}")
    if type(layer).forward is not kind.forward:
        raise TypeError(
            f"{name} is a {type(layer).__name__}, whose own forward would be lost; fold what that "
            f"does, such as scaling, into the weight of a plain nn.{kind.__name__}"
        )
