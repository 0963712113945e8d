from collections import Counter

from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Bytes that torch's functional collectives send, whoever calls them, as a ring algorithm would."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        kind = next((k for k in ("all_gather", "all_reduce", "reduce_scatter", "all_to_all") if k in str(func)), None)
        if kind and "functional" in str(func):
            n = (_resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]).size()
            self.sent[kind] += round(args[0].nbytes * (n - 1) * {"all_gather": 1, "all_reduce": 2 / n}.get(kind, 1 / n))
        return func(*args, **(kwargs or {}))
