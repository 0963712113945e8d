"""`torch.sim`, with the parts of `torch.cuda` that torch, transformers and we use."""

import os
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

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


class CUDAGraph(TorchDispatchMode):
    """As on a GPU, capturing changes no tensor, and nothing may reach the host. New tensors belong to the graph."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            self._calls.append((func, args, kwargs))
            return kwargs.get("out", args[0])
        made = func(*args, **kwargs)
        if not isinstance(made, torch.Tensor) or made.is_cpu:
            raise RuntimeError(f"{func} cannot be captured")
        if not func.is_view:
            self._calls.append((lambda: made.copy_(func(*args, **kwargs)), (), {}))
        return made

    def __del__(self):
        synchronize()  # its memory is of a pool of its own, which no stream takes back early

    def replay(self):
        torch.ops.simulated.declare("graph replay", [], [])
        for func, args, kwargs in self._calls:
            func(*args, **kwargs)


@contextmanager
def graph(graph, stream, capture_error_mode):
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
