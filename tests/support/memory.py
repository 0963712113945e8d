import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensor_peak(work):
    """The most bytes that tensors made by `work` hold at once. Unlike resident memory, it is the same on every run."""
    live, peak = {}, [0, 0]

    def freed(key):
        peak[0] -= live.pop(key)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for x in tree_leaves(result):
                if type(x) is torch.Tensor and not x.is_meta and id(storage := x.untyped_storage()) not in live:
                    live[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, freed, id(storage))
                    peak[0] += storage.nbytes()
                    peak[1] = max(peak)
            return result

    with Watch():
        work()
    return peak[1]
