"""Compressed vector search as PyTorch ops and layers."""

from torchpq._library import build_info, library_path

__all__ = ["build_info", "library_path"]
