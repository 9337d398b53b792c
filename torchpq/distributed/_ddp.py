"""Indexes inside ``DistributedDataParallel``."""

from torch import nn

from torchpq.nn._indexes.index import Index


def exclude_index_buffers(model: nn.Module) -> None:
    """Keeps ``DistributedDataParallel`` from overwriting each rank's indexes with rank 0's.

    ``model`` is the one that will be wrapped. A codebook that requires grad is still synchronised,
    so all ranks must share its fit, as those of a :class:`ShardedIndex` do.
    """
    names = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Index):
            tensors = (*module.named_buffers(prefix), *module.named_parameters(prefix))
            names.update(name for name, tensor in tensors if not tensor.requires_grad)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, sorted(names)
    )
