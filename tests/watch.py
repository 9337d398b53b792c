"""Records the ops that a piece of code dispatches."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """`ops` names them all in order, and `work` those that are no views. `largest` and
    `largest_work` are the most elements that one of each returned."""

    def __init__(self):
        super().__init__()
        self.ops, self.largest = [], 0
        self.work, self.largest_work = [], 0

    @property
    def names(self):
        return set(self.ops)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)]
        self.ops.append(op.overloadpacket.__name__)
        self.largest = max([self.largest, *sizes])
        if not op.is_view:
            self.work.append(self.ops[-1])
            self.largest_work = max([self.largest_work, *sizes])
        return result
