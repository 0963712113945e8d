"""`torch.sim`, with the parts of `torch.cuda` that torch, transformers and we use."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.simulated import NAME

generator = torch.Generator()
_initialized = True
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache


def _visible():
    return os.environ["SIMULATED_VISIBLE_DEVICES"].split(",")


def device_count():
    return len(_visible())


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it, torch 2.11 takes the device for unused, and `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def device(device):
    return torch.accelerator.device_index(_index(device))


def get_device_name(device=None):
    return "simulated accelerator"


def get_device_capability(device=None):
    return 9, 0


def get_device_properties(device=None):
    uuid = f"simulated-{_visible()[_index(device)]}"
    return SimpleNamespace(name=get_device_name(), uuid=uuid, total_memory=int(os.environ["SIMULATED_MEMORY"]))


def is_bf16_supported(including_emulation=True):
    """By default it is not, as it is not fast on most hosts."""
    return os.environ.get("SIMULATED_BFLOAT16") == "1"


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def manual_seed(seed):
    generator.manual_seed(seed ^ 0x5A5A)  # a GPU's stream is not the host's


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device(NAME, _index(device)))


class Event(torch.Event):
    def __new__(cls, enable_timing=False):
        return super().__new__(cls, NAME, enable_timing=enable_timing)


def stream(stream):
    return nullcontext() if stream is None else stream


_sync_debugging = SimpleNamespace(mode=0, waits=0)


def get_sync_debug_mode():
    return _sync_debugging.mode


def set_sync_debug_mode(mode):
    """CUDA warns at each wait. This does so afterwards, and once."""
    waits = sum(count for name, count in counts().items() if name.startswith("wait"))
    if _sync_debugging.mode == "warn" and waits > _sync_debugging.waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    _sync_debugging.mode, _sync_debugging.waits = mode, waits


def _tensors(nested):
    return [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor)]


class CUDAGraph(TorchDispatchMode):
    """As on a GPU, capturing changes no tensor, and nothing may reach the host. New tensors belong to the graph."""

    def __init__(self):
        super().__init__()
        self._calls, self._own = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        if func._schema.is_mutable and not all(x.is_cpu for x in given):
            target = kwargs.get("out", args[0])
            self._refuse(func, any(x.is_cpu and x.ndim for x in given))
            self.record(func, *args, **kwargs)
            return func(*args, **kwargs) if target.untyped_storage().data_ptr() in self._own else target
        made = func(*args, **kwargs)
        if all(x.is_cpu for x in (*given, *_tensors(made))):  # the host's own work, which a replay leaves out
            return made
        self._refuse(func, not _tensors(made) or any(x.is_cpu and x.ndim for x in (*given, *_tensors(made))))
        if not func.is_view:
            self._own |= {x.untyped_storage().data_ptr() for x in _tensors(made)}
            self.record(lambda: list(map(torch.Tensor.copy_, _tensors(made), _tensors(func(*args, **kwargs)))))
        return made

    def _refuse(self, func, reaches_the_host):
        if reaches_the_host:
            raise RuntimeError(f"{func} cannot be captured")

    def record(self, func, *args, **kwargs):
        self._calls.append((func, args, kwargs))

    def pool(self):
        return id(self)

    def __del__(self):
        synchronize()  # its memory is of a pool of its own, which no stream takes back early

    def replay(self):
        torch.ops.simulated.declare("graph replay", [], [])
        for func, args, kwargs in self._calls:
            func(*args, **kwargs)


@contextmanager
def graph(graph, stream, capture_error_mode, pool=None):
    assert stream.stream_id, "a graph cannot be captured on the default stream"
    synchronize()
    with stream, graph:
        yield
    synchronize()  # for the operators that ran to make its tensors


def peek(x):
    """What is in the device's memory just now, without waiting for anything."""
    return torch.ops.simulated.on_host(x).clone()


def counts():
    """So far, by "kernel NAME", "wait REASON", "collective NAME" and "upload bytes on a side stream" and the like."""
    return Counter(torch.ops.simulated.counts())
