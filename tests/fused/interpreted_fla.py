"""Lets the real flash-linear-attention run on CPU tensors, in Triton's interpreter."""

import sys
from contextlib import nullcontext
from functools import cache

import torch

from tests.simulated import interpreter


class _Counter(int):
    """A loop's variable is a Python int in the interpreter, and fla casts it as it would a tensor."""

    def to(self, _):
        return int(self)


@cache
def enable():
    from transformers.integrations import hub_kernels
    from triton.runtime.autotuner import Autotuner

    def with_largest_tiles(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        configs = self.prune_configs(kwargs)
        best = max(configs, key=lambda one: sum(x for x in one.kwargs.values() if isinstance(x, int)))
        return self.fn.run(*args, **kwargs, **best.all_kwargs())

    interpreter.prepare()
    Autotuner.run = with_largest_tiles  # there is nothing to time
    torch.cpu.device = lambda *_: nullcontext()
    import fla.ops.gated_delta_rule  # noqa: F401

    hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] += ("cpu",)
    for name in [name for name in sys.modules if name.startswith(("fla.ops.common", "fla.ops.gated_delta_rule"))]:
        sys.modules[name].range = lambda *ends: map(_Counter, range(*ends))
