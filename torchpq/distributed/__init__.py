"""One index over several processes, indexes under DDP, and checkpoints of whole models."""

from torchpq.distributed._checkpoints import load, save
from torchpq.distributed._ddp import exclude_index_buffers
from torchpq.distributed._sharded_index import ShardedIndex

__all__ = ["ShardedIndex", "exclude_index_buffers", "load", "save"]
