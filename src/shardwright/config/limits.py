"""The range of every numeric option, by its name. The command line states them, and both it and Python keep to them."""

import operator
from dataclasses import dataclass
from typing import Any

from shardwright.errors import ShardwrightError


@dataclass(frozen=True)
class Range:
    least: float
    most: float
    whole: bool = True
    or_zero: bool = False

    def __str__(self) -> str:
        least, most = (f"{x:,}" if isinstance(x, int) else f"{x:g}" for x in (self.least, self.most))
        return f"{'0, or ' if self.or_zero else ''}{least} to {most}"

    def __contains__(self, value: Any) -> bool:
        try:
            number = operator.index(value) if self.whole else float(value)
        except (TypeError, ValueError, OverflowError):
            return False
        return self.least <= number <= self.most or (self.or_zero and number == 0)


COUNT, ROWS, AMOUNT = Range(1, 10**9), Range(1, 1 << 20), Range(0, 1e19, whole=False)
RANGES = {
    **dict.fromkeys(("steps", "samples", "eval_every", "save_every", "keep", "top", "max_new_tokens"), COUNT),
    **dict.fromkeys(("batch_size", "bench_iters"), ROWS),
    **dict.fromkeys(("learning_rate", "warmup", "weight_decay", "lora_alpha", "max_grad_norm"), AMOUNT),
    **dict.fromkeys(("held_out", "show"), Range(0, 10**9)),
    **dict.fromkeys(("lora", "layers"), Range(1, 1 << 14)),
    "micro_batch_size": COUNT,
    "ranks": Range(1, 1 << 14),
    "length": Range(2, 1 << 24),
    "seed": Range(-(1 << 63), (1 << 63) - 1),
    "zero": Range(2, 3, or_zero=True),
    "epochs": Range(1e-9, 10**6, whole=False),
    "beta": Range(1e-6, 1e3, whole=False),
    "rope_theta": Range(1e-9, 1e30, whole=False),
    "temperature": Range(1e-6, 10**6, whole=False, or_zero=True),
    **dict.fromkeys(("timeout", "time_limit"), Range(1e-3, 10**9, whole=False)),
}
OPTIMIZERS = ("adamw", "muon", "adamw8bit")
MOST_LOCAL_RANKS = 256  # that we start on one host


def verify(**values: Any) -> None:
    """None stands for a default."""
    for name, value in values.items():
        if value is not None and value not in (allowed := RANGES[name]):
            kind = "a whole number" if allowed.whole else "a number"
            raise ShardwrightError(f"--{name.replace('_', '-')} is {value!r}; it must be {kind}: {allowed}")
