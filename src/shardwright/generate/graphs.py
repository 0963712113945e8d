"""Replays decoding steps as CUDA graphs, one for each padded count of samples, so the host launches one call a step."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.generate.cache import packed
from shardwright.generate.scheduler import Step
from shardwright.runtime import private
from shardwright.runtime.comm import collectives
from shardwright.runtime.memory.transfer import upload

Forward = Callable[[Step, Tensor], Tensor]  # of a step and its uploaded arrays
EAGER_STEPS = 2  # of each size, before it is captured. The first compiles and tries kernels, and the second is watched


def padded(samples: int) -> int:
    """Returns the size of the graph that takes so many samples: a power of two, or from 64 on a multiple of that."""
    return 1 << (samples - 1).bit_length() if samples <= 64 else samples + -samples % 64


def has_users_hooks(model: nn.Module) -> bool:
    """Returns whether the model has hooks that a replay would leave out, or that might break a capture."""
    hooks = (getattr(hook, "func", hook) for module in model.modules() for hook in private.forward_hooks(module))
    packages = (str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks)
    return any(package not in ("shardwright", "transformers", "peft") for package in packages)


class Graphs:
    """Captures a forward only once it has been seen to run with no wait for the device and no collective.

    A capture that fails can leave the process unable to go on, so none is tried otherwise.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._cuda = device, torch.get_device_module(device)
        self._stream, self._runs = self._cuda.Stream(), dict[int, int]()
        self._captured: dict[int, tuple[Any, Tensor, Tensor]] = {}  # with its input and its output
        self.is_possible = True

    def run(self, forward: Forward, step: Step) -> Tensor:
        """Returns `forward` of a step that is padded, and that only decodes."""
        size, message = step.by_sample.shape[1], upload(packed(step), self._device)
        self._runs[size] = runs = self._runs.get(size, 0) + 1
        if runs <= EAGER_STEPS:
            return forward(step, message) if runs < EAGER_STEPS else self._watched(forward, step, message)
        if size not in self._captured:
            graph, given = self._cuda.CUDAGraph(), message.clone()
            # They never run at once, and each result is copied out, so they can share their memory.
            pool = next((other.pool() for other, _, _ in self._captured.values()), None)
            with self._cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                self._captured[size] = graph, given, forward(step, given)
        graph, given, result = self._captured[size]
        given.copy_(message)
        graph.replay()
        return result.clone()

    def _watched(self, forward: Forward, step: Step, message: Tensor) -> Tensor:
        mode, calls = self._cuda.get_sync_debug_mode(), collectives.calls.total()
        with warnings.catch_warnings(record=True, action="always") as caught:
            self._cuda.set_sync_debug_mode("warn")
            try:
                result = forward(step, message)
            finally:
                self._cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        self.is_possible = not waited and collectives.calls.total() == calls
        return result

    def close(self) -> None:
        """Gives the graphs' memory back."""
        if self._captured:
            self._captured.clear()
            torch.accelerator.empty_cache()
