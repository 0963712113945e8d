"""What PyTorch lets one do to a laid-out model that could not be right. Each raises, and leaves the model usable."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.errors import ShardwrightError
from shardwright.parallel.activation import tiling
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.runtime import private
from shardwright.runtime.memory import usage

RETIRED = "_shardwright_retired"  # on a parameter that a layout has replaced
# By package or class. Others work value by value, or through operations that DTensor carries out whole.
UNFIT_OPTIMIZERS = {
    **dict.fromkeys(("bitsandbytes", "apex", "deepspeed"), "its kernels read a tensor's memory directly"),
    "LBFGS": "it joins all the gradients into one vector",
    "Adafactor": "it keeps sums over whole rows and columns",
    "Rprop": "it writes through masks",
    "SparseAdam": "it takes sparse gradients alone",
}
_states: "weakref.WeakSet[ParallelState]" = weakref.WeakSet()
# For each optimizer: how many parameters it had, and the models that they belong to.
_trains: "weakref.WeakKeyDictionary[Any, tuple[int, weakref.WeakSet[ParallelState]]]" = weakref.WeakKeyDictionary()


def refusal(message: str) -> Callable[..., None]:
    """Returns a function that raises this message, to put in the place of a method."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ShardwrightError(message)

    return refuse


def install(state: ParallelState) -> None:
    """Installs all the guards for one model."""
    model = state.spec.model

    model.__reduce_ex__ = lambda protocol: state.__reduce__()  # before pickle meets any wrapper of ours
    model.resize_token_embeddings = refusal(
        "a laid-out model cannot be resized; call resize_token_embeddings before sw.parallelize"
    )

    def checkpoint_blocks(*args: Any, **kwargs: Any) -> None:
        if not state.activity.checkpoints_blocks:
            state.activity.checkpoints_blocks = True
            tiling.apply(state)
            if state.mesh.device.type == "cpu":
                usage.favour_size()

    model.gradient_checkpointing_enable = model.activation_checkpointing_enable = checkpoint_blocks
    _states.add(state)
    _trains.clear()
    _watch_optimizers()
    if state.mesh.world.size > 1:
        _watch_wrappers()
        # Each of TRL's trainers tags its model as it is made, which is before it can do anything wrong.
        model.add_model_tags = partial(_tag_unless_trl, model.add_model_tags)
    if state.mesh.pipeline.size > 1:
        _watch_norms()


def trl_advice(name: str) -> str:
    """Returns what to use in place of one of TRL's trainers or configs, given its class's name."""
    objective = {"SFT": "sft", "DPO": "dpo", "KTO": "kto", "GKD": "distill", "Distillation": "distill"}
    objective |= {"Reward": "reward", "GRPO": "grpo"}
    if (kind := objective.get(name.removesuffix("Trainer").removesuffix("Config"))) is None:
        return (
            "write its loss for sw.forward_backward(model, batch, loss_fn=...), or give TRL a model from transformers"
        )
    return f"run `shardwright train MODEL --data DATA --objective {kind}`, which does that job under any layout"


def _tag_unless_trl(tag: Callable[[Any], None], tags: Any) -> None:
    for frame in inspect.stack(0):
        kinds = type(frame.frame.f_locals.get("self")).__mro__
        if name := next((kind.__name__ for kind in kinds if kind.__module__.startswith("trl.")), None):
            raise ShardwrightError(f"TRL's {name} cannot train a model that is laid out over ranks; {trl_advice(name)}")
    tag(tags)


def retire(parameters: Iterable[nn.Parameter], model: nn.Module) -> None:
    """Marks those that the model no longer has."""
    for parameter in set(parameters) - set(model.parameters()):
        setattr(parameter, RETIRED, True)
        parameter.grad = None


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Any, *_: Any) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _trains.get(optimizer, (None,))[0] != count:
        held = {p for group in optimizer.param_groups for p in group["params"]}
        if any(hasattr(p, RETIRED) and p.requires_grad and p.grad is None for p in held):
            raise ShardwrightError(
                "the optimizer was made before sw.parallelize, and holds parameters that the model no longer has; "
                "make it afterwards"
            )
        states = weakref.WeakSet(s for s in _states if any(w.parameter in held for w in s.params))
        if any(state.is_split for state in states):
            verify_optimizer(optimizer)
        _trains[optimizer] = count, states
    for state in _trains[optimizer][1]:
        state.activity.optimizer_steps += 1


def verify_optimizer(optimizer: Any) -> None:
    """Refuses an optimizer that cannot step weights that are split over ranks."""
    for kind in type(optimizer).__mro__:
        if cause := UNFIT_OPTIMIZERS.get(kind.__module__.partition(".")[0]) or UNFIT_OPTIMIZERS.get(kind.__name__):
            raise ShardwrightError(
                f"{type(optimizer).__name__} cannot take weights that are split over ranks, because {cause}; use "
                'torch\'s AdamW, sw.make_optimizer(model, "muon" or "adamw8bit", lr=...), or the layout ddp'
            )


@cache
def _watch_wrappers() -> None:
    def refuse(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel):
            state = getattr(child, ATTRIBUTE, None)
            if state is not None and state.mesh.world.size > 1:
                raise ShardwrightError(
                    f"a laid-out model sums its own gradients, and cannot go into {type(parent).__name__}; use "
                    "sw.Trainer in place of transformers' Trainer, or call sw.forward_backward"
                )

    register_module_module_registration_hook(refuse)


def version(state: ParallelState) -> tuple[int, int]:
    """Returns a value that changes whenever the weights do. Fused optimizers leave no trace, so steps are counted."""
    return state.activity.optimizer_steps, sum(private.write_count(w.parameter) for w in state.params)


def verify_at_backward(state: ParallelState, output: Tensor) -> None:
    """Makes the backward of `output` raise if the weights have changed since its forward.

    The backward gathers the weights again, and so must find them as they were.
    """
    before = version(state)

    def verify(_: Tensor) -> None:
        if version(state) != before:
            raise ShardwrightError(
                "the weights have changed since sw.token_logprobs, so its gradient would be wrong; call backward "
                "before the optimizer's step, or detach what you keep"
            )

    if output.requires_grad:
        output.register_hook(verify)


@cache
def _watch_norms() -> None:
    def refuse(grads: list[Tensor]) -> None:
        given = set(map(id, grads))
        for state in _states:
            if state.mesh.pipeline.size > 1 and any(id(w.parameter.grad) in given for w in state.params):
                raise ShardwrightError(
                    "under pp, torch's clip_grad_norm_ would take one stage's norm; use "
                    "sw.clip_grad_norm(model, max_norm)"
                )

    private.watch_clipping(refuse)
