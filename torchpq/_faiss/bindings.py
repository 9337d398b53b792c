"""Faiss itself, which is imported on first use, and its C++ arrays."""

from typing import Any

import torch
from torch import Tensor


def library() -> Any:
    try:
        import faiss
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs Faiss: pip install faiss-cpu") from error
    return faiss


def name_of(value: object) -> str:
    """Classes are told apart by name, since a Faiss subclass may lay its rows out otherwise."""
    return type(value).__name__


def refusal(index: object, problem: str) -> ValueError:
    return ValueError(f"this {name_of(index)} cannot be converted: {problem}")


def require(holds: object, index: object, problem: str) -> None:
    if not holds:
        raise refusal(index, problem)


def downcast(index: Any) -> Any:
    """The result does not keep ``index`` alive."""
    faiss = library()
    is_binary = isinstance(index, faiss.IndexBinary)
    return faiss.downcast_IndexBinary(index) if is_binary else faiss.downcast_index(index)


def tensor_of(vector: Any) -> Tensor:
    return torch.from_numpy(library().vector_to_array(vector))


def fill(vector: Any, values: Tensor) -> None:
    library().copy_array_to_vector(values.flatten().numpy(), vector)
