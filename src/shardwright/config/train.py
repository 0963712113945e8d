"""What a training run is asked to do. It imports nothing heavy, so mistakes are refused before ranks start."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

from shardwright.config import limits
from shardwright.config.request import Tuning
from shardwright.config.selection import Selection, tokens_of
from shardwright.errors import ShardwrightError

SCHEDULES = ("cosine", "linear", "constant")
OBJECTIVES = ("sft", "dpo", "kto", "distill")
NEEDS = {
    "out": ("save_every", "resume", "profile", "tensorboard", "wandb", "keep_best"),
    "eval_data": ("eval_every", "keep_best"),
    "lora": ("lora_alpha", "lora_targets"),
    "teacher": ("teacher_packed", "teacher_offload"),
}


@dataclass(frozen=True)
class Settings:
    data: str | list[str]  # a list only of several
    out: str | None = None
    layout: str = "fsdp"
    zero: int | None = None
    length: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    steps: int | None = None
    epochs: float | None = None
    learning_rate: float | None = None
    warmup: float = 0.03
    schedule: str = "cosine"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    column: str | None = None
    all_tokens: bool = False
    grad_checkpoint: bool = False
    random_init: bool = False
    rope_theta: float | None = None
    overwrite: bool = False
    keep_attention: bool = False
    activation_offload: str | None = None
    cpu_offload: bool = False
    compile: bool = False
    reduce_dtype: str | None = None
    lora: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | None = None
    merge: bool = False
    eval_data: str | list[str] | None = None  # a list only of several
    eval_every: int | None = None
    save_every: int | None = None
    keep: int = 3
    resume: bool = False
    resume_from: str | None = None
    profile: bool = False
    tensorboard: bool = False
    wandb: bool = False
    data_weights: str | None = None
    chat_template: str | None = None
    add_tokens: list[str] | None = None
    per_turn: bool = False
    keep_best: bool = False
    qlora: bool = False
    freeze: list[str] | None = None
    set: list[str] | None = None
    objective: str = "sft"
    beta: float | None = None
    teacher: str | None = None
    teacher_packed: bool = False
    teacher_offload: str | None = None
    optimizer: str = "adamw"
    unsaid: tuple[str, ...] = ()  # the options that have their defaults because the user left them out

    def __post_init__(self) -> None:
        names = self.selection.names
        object.__setattr__(self, "data", names[0] if len(names) == 1 else list(names))
        object.__setattr__(self, "add_tokens", tokens_of(self.add_tokens) or None)
        patterns = [p for text in self.freeze or () for p in ([text] if text.startswith("re:") else text.split(","))]
        if not all(map(str.strip, patterns)):
            raise ShardwrightError("--freeze has an empty pattern; name some parameters, such as embed_tokens")
        object.__setattr__(self, "freeze", [pattern.strip() for pattern in patterns] or None)
        object.__setattr__(self, "set", list(self.set or ()) or None)
        self.overrides()
        held_out = [name for one in self.held_out for name in Selection.of(one).names]
        object.__setattr__(self, "eval_data", held_out[0] if len(held_out) == 1 else held_out or None)
        limits.verify(**{name: value for name, value in vars(self).items() if name in limits.RANGES})
        for needed, names in NEEDS.items():
            if getattr(self, needed) is not None or (needed != "out" and (self.resume or self.resume_from)):
                continue
            if needed == "lora" and self.qlora:
                continue
            for name in names:
                if getattr(self, name):
                    raise ShardwrightError(f"--{name} needs --{needed}; give that too".replace("_", "-"))
        choices = {"schedule": SCHEDULES, "objective": OBJECTIVES, "optimizer": limits.OPTIMIZERS}
        for name, allowed in (choices | {"teacher_offload": ("cpu", "disk")}).items():
            if getattr(self, name) not in (None, *allowed):
                flag = name.replace("_", "-")
                raise ShardwrightError(f"--{flag} is {getattr(self, name)!r}; use one of {', '.join(allowed)}")
        if not (self.resume or self.resume_from):
            self.verify_objective()
        if self.steps is not None and self.epochs is not None:
            raise ShardwrightError("--steps and --epochs both set the length of the run; give one")
        if self.epochs is not None and self.data == "random":
            raise ShardwrightError("--epochs needs data that ends; use --steps")

    @property
    def held_out(self) -> list[str]:
        given = [self.eval_data] if isinstance(self.eval_data, str) else self.eval_data or ()
        return list(dict.fromkeys(given))

    @property
    def prefers(self) -> bool:
        return self.objective in ("dpo", "kto")

    def verify_objective(self) -> None:
        """A resumed run is verified once it has inherited its options."""
        if self.objective == "distill" and not (self.teacher or "").strip():
            raise ShardwrightError("--objective distill needs --teacher; name that model")
        if self.teacher is not None and self.objective != "distill":
            raise ShardwrightError("--teacher needs --objective distill; give that too")
        if self.teacher is not None and self.layout == "auto":
            raise ShardwrightError("the layout auto does not count a teacher's memory; name a layout, such as fsdp")
        if self.beta is not None and not self.prefers:
            raise ShardwrightError("--beta needs --objective dpo or kto; give one of them")
        given = {"--column": self.column, "--all-tokens": self.all_tokens, "--per-turn": self.per_turn}
        given |= {"--data random": self.data == "random", "--eval-data random": "random" in self.held_out}
        for flag, value in given.items():
            if value and self.prefers:
                raise ShardwrightError(
                    f"--objective {self.objective} compares the answers of rows of preferences; leave out {flag}"
                )

    @property
    def selection(self) -> Selection:
        """The template is left out: it becomes the model's own."""
        return replace(
            Selection.of(self.data, self.data_weights, self.chat_template, self.per_turn), chat_template=None
        )

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.lora, self.lora_targets, self.qlora, self.lora_alpha)

    def overrides(self) -> dict[str, Any]:
        """Of the model's config."""
        found = {} if self.rope_theta is None else {"rope_theta": self.rope_theta}
        for entry in self.set or ():
            key, equals, text = entry.partition("=")
            if not (key.strip() and equals and text.strip()):
                raise ShardwrightError(f"--set is {entry!r}; write KEY=VALUE, such as attention_dropout=0.1")
            found[key.strip()] = _value(key, text.strip())
        return found

    def deciding(self) -> dict[str, Any]:
        """The options that decide the losses. The layout is not among them."""
        names = "data length batch_size steps epochs learning_rate warmup schedule weight_decay max_grad_norm seed"
        names += (
            " column all_tokens rope_theta lora lora_alpha lora_targets data_weights chat_template add_tokens per_turn"
        )
        names += " qlora freeze set objective beta teacher teacher_packed optimizer"
        return {name: getattr(self, name) for name in names.split()}

    def lasting(self) -> dict[str, Any]:
        """The options that a resumed run inherits: all but those that say what this one command is to do."""
        own = "out overwrite resume resume_from profile unsaid"
        return {name: value for name, value in vars(self).items() if name not in own.split()}

    def layout_options(self) -> dict[str, Any]:
        names = "zero grad_checkpoint keep_attention activation_offload cpu_offload compile reduce_dtype"
        return {name: None if (value := getattr(self, name)) == "none" else value for name in names.split()}

    def warmup_steps(self, steps: int) -> int:
        return int(self.warmup if self.warmup >= 1 else self.warmup * steps)

    def rate_factor(self, step: int, steps: int, warmup: int | None = None) -> float:
        """The share of the peak learning rate at `step`, counted from 0. No step has a rate of zero."""
        warmup = self.warmup_steps(steps) if warmup is None else warmup
        if step < warmup:
            return (step + 1) / warmup
        done = (step - warmup) / (steps - warmup)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.schedule]


def _value(key: str, text: str) -> Any:
    """As JSON, or else a word."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        if text[0] in "{[":
            raise ShardwrightError(
                f"the value of --set {key} is not JSON; put it in single quotes, and its names in double ones"
            ) from None
        return text
