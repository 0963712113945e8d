"""The learning rate: a peak that suits the model, and its schedule."""

import math

import torch

from shardwright.config.train import OptimizerOptions, TrainOptions
from shardwright.families import peft
from shardwright.parallel.state import ParallelState
from shardwright.runtime import private
from shardwright.runtime.comm import control

SMALL_STEP = 2048  # tokens


def peak_rate(state: ParallelState, settings: TrainOptions) -> float:
    """Returns `--learning-rate`, or else a default for this model and batch.

    Adam moves each weight by about the rate, and families' weights differ in size by a factor of fifty.
    So the rate is a share of the root mean square of the blocks' matrices. A small batch's gradient is mostly noise,
    which Adam follows at full speed, so the share grows as the square root of a step's tokens, from 1e-4 to 1e-3.
    Losses on preferences, and on the model's own samples, have nothing that holds the text fluent, so they get TRL's.
    """
    if settings.learning_rate is not None:
        return settings.learning_rate
    if _is_unanchored(settings):
        return 1e-5 if peft.configs(state.spec.model) else 1e-6
    if peft.configs(state.spec.model):
        return 2e-4
    if settings.random_init:
        return 5e-4
    tokens = (settings.batch_size or 1) * (settings.length or 1)
    share = min(1e-3, 1e-4 * max(1.0, tokens / SMALL_STEP) ** 0.5)
    return float(f"{_root_mean_square(state) * share:.0e}")


def code_rate(settings: TrainOptions, steps: int) -> float | None:
    """Returns `--code-rate`, or its default, or None if quantized weights take the rate of the others.

    A code changes once its weight has moved half a spacing. Adam's noise adds up as the root of the sum of the squared
    rates, and is held to a quarter of that distance, so that only a gradient that keeps its sign changes a code.
    """
    if settings.code_rate or not settings.keep_quantized:
        return settings.code_rate
    if settings.learning_rate is not None or _is_unanchored(settings):
        return None
    warmup = warmup_steps(settings, steps)
    noise = math.sqrt(sum(rate_factor(settings, step, steps, warmup) ** 2 for step in range(steps)))
    return float(f"{1 / 8 / noise:.2g}")


def momentum(settings: TrainOptions) -> float:
    """Returns `--adam-beta1`, or its default.

    Under a code rate there is none. In a large batch many weights reach a border in the same step, and momentum would
    carry on over it those that the gradient is already turning back.
    """
    default = 0.0 if settings.code_rate else 0.9
    return default if settings.adam_beta1 is None else settings.adam_beta1


def _is_unanchored(settings: TrainOptions) -> bool:
    return settings.prefers or (settings.is_online and not (settings.keep_quantized and settings.teacher))


def _root_mean_square(state: ParallelState) -> float:
    """Of the blocks' matrices."""
    inside = tuple(f"{name}." for name in state.spec.blocks)
    mine = [
        private.local(w.parameter)
        for w in state.params
        if w.is_first_copy and len(w.shape) > 1 and w.name.startswith(inside)
    ]
    sums = sum(float(torch.linalg.vector_norm(x, dim=-1).square().sum()) for x in mine), sum(x.numel() for x in mine)
    squares, count = (sum(column) for column in zip(*control.gather("train", sums), strict=True))
    return math.sqrt(squares / count)


def warmup_steps(settings: OptimizerOptions, steps: int) -> int:
    """Returns the length of the warm-up in a run of `steps`."""
    return int(settings.warmup if settings.warmup >= 1 else settings.warmup * steps)


def rate_factor(settings: OptimizerOptions, step: int, steps: int, warmup: int) -> float:
    """Returns how far the rate at `step`, counted from 0, is from its least to its peak. No step is at zero."""
    if step < warmup:
        return (step + 1) / warmup
    start = warmup
    if settings.schedule == "wsd":
        start = max(warmup, steps - math.ceil(settings.decay if settings.decay >= 1 else settings.decay * steps))
    done = max(0, step - start) / max(1, steps - start)
    return {"linear": 1 - done, "constant": 1.0}.get(settings.schedule, (1 + math.cos(math.pi * done)) / 2)
