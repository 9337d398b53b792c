"""Moves indexes to and from Faiss. Codes have the same bytes in both, so nothing is retrained."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpq.nn import HammingIndex, IVFPQIndex, PQIndex

_ID_MAPS = ("IndexIDMap", "IndexIDMap2", "IndexBinaryIDMap", "IndexBinaryIDMap2")
_FLAT = ("IndexFlat", "IndexFlatL2", "IndexFlatIP")
# Faiss reads an OPQMatrix back from a file as a LinearTransform.
_ROTATIONS = ("OPQMatrix", "LinearTransform", "RandomRotationMatrix")


def _faiss() -> Any:
    try:
        import faiss
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs Faiss: pip install faiss-cpu") from error
    return faiss


def _name(value: object) -> str:
    return type(value).__name__


def _require(holds: object, index: object, problem: str) -> None:
    if not holds:
        raise ValueError(f"this {_name(index)} cannot be converted: {problem}")


def _tensor(vector: Any) -> Tensor:
    return torch.from_numpy(_faiss().vector_to_array(vector))


def _fill(vector: Any, values: Tensor) -> None:
    _faiss().copy_array_to_vector(values.flatten().numpy(), vector)


def from_faiss(index: Any) -> PQIndex | IVFPQIndex | HammingIndex:
    """A copy, on the CPU, of a Faiss ``IndexPQ``, ``IndexIVFPQ`` or ``IndexBinaryFlat``.

    It may be wrapped in an ``IDMap``, an OPQ rotation and, for inner products, ``L2norm``, which
    gives the cosine metric. Ids and ``nprobe`` carry over. Anything else raises.
    """
    faiss = _faiss()
    if not isinstance(index, faiss.Index | faiss.IndexBinary):
        raise TypeError(f"index must be a Faiss index, got {_name(index)}")
    downcast = (
        faiss.downcast_index if isinstance(index, faiss.Index) else faiss.downcast_IndexBinary
    )
    core, id_maps = downcast(index), []
    transforms: list[Any] = []
    while _name(core) in (*_ID_MAPS, "IndexPreTransform"):
        if _name(core) in _ID_MAPS:
            id_maps.append(_tensor(core.id_map))
        else:
            chain = map(core.chain.at, range(core.chain.size()))
            transforms += map(faiss.downcast_VectorTransform, chain)
        core = downcast(core.index)

    module: PQIndex | IVFPQIndex | HammingIndex
    ids, lists = torch.arange(core.ntotal), None
    if _name(core) == "IndexBinaryFlat":
        module, codes = HammingIndex(core.d), _tensor(core.xb)
    elif _name(core) == "IndexPQ":
        _require(core.search_type == faiss.IndexPQ.ST_PQ, core, "its search_type is not ST_PQ")
        module, codes = _fitted_like(core, transforms), _tensor(core.codes)
    elif _name(core) == "IndexIVFPQ":
        module = _fitted_like(core, transforms)
        codes, ids, lists = _read_lists(core.invlists)
    else:
        raise TypeError(
            f"from_faiss takes IndexPQ, IndexIVFPQ or IndexBinaryFlat, got {_name(core)}"
        )
    for id_map in reversed(id_maps):
        ids = id_map[ids]
    module._add_codes(codes.view(len(ids), core.code_size), ids, lists)
    return module


def _fitted_like(core: Any, transforms: list[Any]) -> PQIndex | IVFPQIndex:
    faiss = _faiss()
    _require(all(part.is_trained for part in (core, *transforms)), core, "it is not trained")
    metric = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "ip"}.get(core.metric_type, "")
    _require(metric, core, f"its metric_type {core.metric_type} is neither L2 nor inner product")
    rotation = None
    for transform in transforms:
        if _name(transform) == "NormalizationTransform":
            problem = "a NormalizationTransform must be L2norm, before an inner-product index"
            _require(transform.norm == 2 and metric == "ip", core, problem)
            metric = "cosine"
        else:
            _require(rotation is None, core, f"it has a second transform, {_name(transform)}")
            rotation = _read_rotation(transform)

    pq, centroids = core.pq, None
    options: dict[str, Any] = {"metric": metric, "rotate": rotation is not None}
    module: PQIndex | IVFPQIndex
    if _name(core) == "IndexPQ":
        module = PQIndex(core.d, pq.M, pq.nbits, **options)
    else:
        quantizer = faiss.downcast_index(core.quantizer)
        _require(core.by_residual, core, "by_residual is off")
        _require(
            _name(quantizer) in _FLAT and quantizer.metric_type == core.metric_type,
            core,
            f"its quantizer must be an IndexFlat of the same metric, got {_name(quantizer)}",
        )
        module = IVFPQIndex(core.d, core.nlist, pq.M, pq.nbits, nprobe=core.nprobe, **options)
        centroids = torch.from_numpy(quantizer.reconstruct_n(0, core.nlist))
    codebook = _tensor(pq.centroids).view_as(module.codebook)
    module._set_fit(codebook=codebook, centroids=centroids, rotation=rotation)
    return module


def _read_rotation(transform: Any) -> Tensor:
    _require(_name(transform) in _ROTATIONS, transform, "of transforms, only OPQ and L2norm can")
    width = transform.d_in
    _require(
        transform.d_out == width, transform, f"it maps {width} to {transform.d_out} dimensions"
    )
    rotation = _tensor(transform.A).view(width, width)
    products = rotation.double() @ rotation.double().T
    is_rotation = torch.allclose(products, torch.eye(width).double(), atol=1e-3)
    _require(is_rotation and not transform.have_bias, transform, "it is not a pure rotation")
    return rotation


def _read_lists(invlists: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, ids and list numbers of all rows."""
    from faiss.contrib.inspect_tools import get_invlist

    ids, codes = zip(*(get_invlist(invlists, i) for i in range(invlists.nlist)), strict=True)
    lists = torch.repeat_interleave(torch.tensor([len(part) for part in ids]))
    return torch.from_numpy(np.concatenate(codes)), torch.from_numpy(np.concatenate(ids)), lists


def to_faiss(module: PQIndex | IVFPQIndex | HammingIndex) -> Any:
    """A Faiss CPU index with the same codes, ids and ``nprobe``.

    Rotation and the cosine metric become an ``IndexPreTransform``. A flat index whose ids are not
    its row numbers is wrapped in an ``IDMap2``. Fields stay behind, with a warning.
    """
    faiss = _faiss()
    if not isinstance(module, PQIndex | IVFPQIndex | HammingIndex):
        raise TypeError(f"to_faiss takes PQIndex, IVFPQIndex or HammingIndex, got {_name(module)}")
    _require(module.refine == 0, module, f"it has refine={module.refine}")
    state = {name: value.cpu() for name, value in module.state_dict().items()}
    codes, ids = state["codes"], state["ids"]
    if isinstance(module, HammingIndex):
        problem = "it centres or rotates its vectors, and IndexBinaryFlat takes only codes"
        _require("rotation" not in state and not state["center"].any(), module, problem)
        index = core = faiss.IndexBinaryFlat(8 * codes.size(1))
        _fill(core.xb, codes)
    else:
        _require(state["fitted"], module, "it is not fitted")
        _require(module._width == module.dim, module, f"it has rotate_to={module._width}")
        index = core = _quantized_core(module, state)
        for transform in _transforms(module, state):
            index = faiss.IndexPreTransform(index) if index is core else index
            index.prepend_transform(transform)

    layers = [core, index]
    if not isinstance(module, IVFPQIndex) and not torch.equal(ids, torch.arange(len(ids))):
        is_binary = isinstance(module, HammingIndex)
        index = faiss.IndexBinaryIDMap2(index) if is_binary else faiss.IndexIDMap2(index)
        _fill(index.id_map, ids)
        index.ntotal = len(ids)
        index.construct_rev_map()
    for layer in layers:  # Last, because an IDMap wraps only an index that says it is empty.
        layer.ntotal = len(ids)
    if module.fields:
        warnings.warn(
            f"Faiss has no fields, so {', '.join(module.fields)} stay behind; see get_fields",
            stacklevel=2,
        )
    return index


def _quantized_core(module: PQIndex | IVFPQIndex, state: dict[str, Tensor]) -> Any:
    faiss = _faiss()
    metric = faiss.METRIC_L2 if module.metric == "l2" else faiss.METRIC_INNER_PRODUCT
    if isinstance(module, PQIndex):
        core = faiss.IndexPQ(module.dim, module.m, module.bits, metric)
        _fill(core.codes, state["codes"])
    else:
        quantizer = faiss.IndexFlat(module.dim, metric)
        quantizer.add(state["centroids"].numpy())
        core = faiss.IndexIVFPQ(quantizer, module.dim, module.nlist, module.m, module.bits, metric)
        core.nprobe = module.nprobe
        bounds = zip(state["list_starts"].tolist(), state["list_ends"].tolist(), strict=True)
        for number, (start, end) in enumerate(bounds):
            ids, codes = (state[name][start:end].numpy() for name in ("ids", "codes"))
            core.invlists.add_entries(number, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(codes))
    _fill(core.pq.centroids, state["codebook"])
    core.is_trained = True
    if isinstance(module, IVFPQIndex):
        core.precompute_table()
    return core


def _transforms(module: PQIndex | IVFPQIndex, state: dict[str, Tensor]) -> list[Any]:
    """Innermost first."""
    faiss, transforms = _faiss(), []
    if "rotation" in state:
        transforms.append(rotation := faiss.OPQMatrix(module.dim, module.m))
        _fill(rotation.A, state["rotation"])
        rotation.is_trained = rotation.is_orthonormal = True
    if module.metric == "cosine":
        transforms.append(faiss.NormalizationTransform(module.dim))
    return transforms
