"""Layers that stand in a model where PyTorch's own would."""
