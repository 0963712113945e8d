"""Run stock Hugging Face models across many devices, with the numbers of one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwright.errors import ShardwrightError
from shardwright.runtime.launch.launcher import launch

if TYPE_CHECKING:
    from shardwright.api import (
        Completion,
        ShardingMap,
        autoshard,
        check,
        clip_grad_norm,
        data_rank,
        distribute,
        forward_backward,
        generate,
        load,
        load_checkpoint,
        load_state,
        logits,
        make_optimizer,
        offloaded,
        parallelize,
        plan,
        quantize,
        save,
        save_state,
        token_logprobs,
        train,
    )
    from shardwright.trainer import Trainer

__all__ = [
    "Completion",
    "ShardingMap",
    "ShardwrightError",
    "Trainer",
    "autoshard",
    "check",
    "clip_grad_norm",
    "data_rank",
    "distribute",
    "forward_backward",
    "generate",
    "launch",
    "load",
    "load_checkpoint",
    "load_state",
    "logits",
    "make_optimizer",
    "offloaded",
    "parallelize",
    "plan",
    "quantize",
    "save",
    "save_state",
    "token_logprobs",
    "train",
]


# The first import of a subpackage binds its name here, which would hide the call of the same name. So it happens now.
for _name in ("generate", "plan"):
    import_module(f"shardwright.{_name}")
    del globals()[_name]


def __getattr__(name: str) -> Any:
    # torch and transformers take seconds to import, which `--help` and a launching process do not need.
    if name in __all__:
        return getattr(import_module("shardwright.trainer" if name == "Trainer" else "shardwright.api"), name)
    raise AttributeError(f"module 'shardwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
