"""One index over several processes, and indexes inside ``DistributedDataParallel``."""

from torchpq.distributed._ddp import exclude_index_buffers
from torchpq.distributed._sharded_index import ShardedIndex

__all__ = ["ShardedIndex", "exclude_index_buffers"]
