"""Folds the transforms before a Faiss index into its contents."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchpq._faiss.bindings import library, name_of, require, tensor_of
from torchpq._faiss.contents import Contents
from torchpq.nn._geometry import rotated, unrotated


def behind(transform: Any, contents: Contents) -> Contents:
    """The same rows, as vectors of the transform's input."""
    require(transform.is_trained, transform, "it is not trained")
    if name_of(transform) == "NormalizationTransform":
        problem = "it must be L2norm, before an inner-product index"
        require(transform.norm == 2 and contents.metric == "ip", transform, problem)
        return replace(contents, metric="cosine")

    matrix, bias = _affine(transform)
    keeps_lengths = _is_identity(matrix.T, matrix)
    problem = "it whitens or scales, and only rotations and projections convert"
    require(keeps_lengths or _is_identity(matrix, matrix.T), transform, problem)
    problem = "it centres or shortens the vectors before L2norm"
    require(contents.metric != "cosine" or (keeps_lengths and not bias.any()), transform, problem)

    def undone(vectors: Tensor | None) -> Any:
        return None if vectors is None else unrotated(vectors.float() - bias, matrix)

    contents = replace(contents, dim=transform.d_in, refinement=undone(contents.refinement))
    if contents.codebook is None:  # an index of whole vectors has no rotation
        return replace(contents, rows=undone(contents.rows), centroids=undone(contents.centroids))
    # No index has a bias, so what the codes stand for loses it.
    shift, codebook = rotated(bias, contents.rotation), contents.codebook
    rotation = matrix if contents.rotation is None else unrotated(contents.rotation, matrix)
    if contents.centroids is None:
        codebook = codebook - shift.view(len(codebook), 1, -1)
        return replace(contents, rotation=rotation, codebook=codebook)
    return replace(contents, rotation=rotation, centroids=contents.centroids - shift)


def _affine(transform: Any) -> tuple[Tensor, Tensor]:
    """It maps ``x`` to ``x @ matrix.T + bias``."""
    no_bias = torch.zeros(transform.d_out, dtype=torch.float32)
    if name_of(transform) == "RemapDimensionsTransform":
        return (tensor_of(transform.map)[:, None] == torch.arange(transform.d_in)).float(), no_bias
    problem = "of transforms, only OPQ, PCA, RR, Pad and L2norm can"
    require(isinstance(transform, library().LinearTransform), transform, problem)
    # A PCAMatrix may keep rows beyond those that it uses.
    matrix = tensor_of(transform.A).view(-1, transform.d_in)[: transform.d_out]
    return matrix, tensor_of(transform.b) if transform.have_bias else no_bias


def _is_identity(left: Tensor, right: Tensor) -> bool:
    product = left.double() @ right.double()
    return torch.allclose(product, torch.eye(len(product), dtype=torch.float64), atol=1e-3)


def scoring_reconstructions(contents: Contents) -> Contents:
    """Contents whose scores are those of their reconstructions.

    Codes are scored in the rotated space. If that is wider than the input, a decoded vector has a
    part that rotating back loses, and which must not count in a distance or a length.
    """
    rotation, codebook, centroids = contents.rotation, contents.codebook, contents.centroids
    if rotation is None or codebook is None:
        return contents
    is_used = rotation.any(1)
    if _is_identity(rotation[is_used], rotation[is_used].T):  # that part is padding, if anything
        codebook = codebook * is_used.view(len(codebook), 1, -1)
        centroids = None if centroids is None else centroids * is_used
        return replace(contents, codebook=codebook, centroids=centroids)
    is_harmless = contents.metric == "ip" or contents.refinement is not None
    return contents if is_harmless else contents.decoded()
