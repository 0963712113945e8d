"""The options of `train` and `export`."""

import json
from collections.abc import Collection, Iterator
from dataclasses import MISSING, field
from typing import Any, Literal, Self

from shardwright.config import shared
from shardwright.config.data import InMemory, TrainDataOptions, sources
from shardwright.config.declaration import AMOUNT, COUNT, Options, Range, Resume, flag, option
from shardwright.config.judging import JudgingOptions
from shardwright.config.losses import LossOptions
from shardwright.config.online import OnlineOptions
from shardwright.errors import ShardwrightError

FIXED, LOGGED, FORGOTTEN = Resume.REFUSES_CHANGE, Resume.LOGS_CHANGE, Resume.FORGETS
RANDOM_STEPS = 10  # the default length of a run on --data random
# What the layout auto may choose. A resume inherits these as the user gave them, and not as they were resolved.
PLACEMENT = ("layout", "micro_batch_size", *shared.ParallelOptions.declared())
HELD_OUT = "eval_data|eval_fraction"
# Pairs of options that say one thing in two ways. Giving one of them replaces the other of a file or a checkpoint.
ALTERNATIVES = {
    ("steps", "epochs"): "the length of the run",
    ("batch_size", "accumulation_steps"): "the size of a step",
    ("eval_every", "evals_per_epoch"): "how often the run is evaluated",
    ("save_every", "saves_per_epoch"): "how often the run is saved",
}


def replaced_by(given: Collection[str]) -> set[str]:
    """Returns the options that these ones take the place of."""
    return {name for pair in ALTERNATIVES if set(pair) & set(given) for name in pair} - set(given)


def _override(entry: str) -> tuple[str, Any]:
    """Reads one `--set`. Its value is JSON, or else a word."""
    key, _, text = map(str.strip, entry.partition("="))
    if not (key and text):
        raise ShardwrightError(f"--set is {entry!r}; write KEY=VALUE, such as attention_dropout=0.1")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        if text[0] in "{[":
            raise ShardwrightError(
                f"the value of --set {key} is not JSON; put it in single quotes, and its names in double ones"
            ) from None
        return key, text


class OptimizerOptions(Options, section="Optimizer"):
    """The optimizer, and its learning rate over the run."""

    optimizer: Literal["adamw", "muon", "adamw8bit"] = option("adamw", "The optimizer.", resume=FIXED)
    learning_rate: float | None = option(
        None,
        "The peak rate. By default 1e-4 to 1e-3 of the weights' root mean square, or 2e-4 with LoRA.",
        AMOUNT,
        resume=LOGGED,
    )
    code_rate: float | None = option(
        None,
        "With --keep-quantized, the peak rate of the quantized weights, in spacings of their format. By default about "
        "0.2 over the root of the steps, or if --learning-rate is given, they take that.",
        Range(1e-9, 1.0),
        resume=LOGGED,
        needs="keep_quantized",
    )
    warmup: float = option(0.03, "Steps of warm-up, or if below 1, their share of the run.", AMOUNT, resume=LOGGED)
    schedule: Literal["cosine", "linear", "constant", "wsd"] = option(
        "cosine", "The decay after warm-up. wsd holds the peak, and then decays as cosine does.", resume=LOGGED
    )
    decay: float = option(0.1, "wsd's steps of decay, or if below 1, their share of the run.", AMOUNT, resume=LOGGED)
    min_learning_rate: float = option(0.0, "The rate that the decay ends at.", AMOUNT, resume=LOGGED)
    weight_decay: float = option(0.0, "The decay of matrices. Norms and biases have none.", AMOUNT, resume=LOGGED)
    adam_beta1: float | None = option(
        None,
        "The decay of Adam's mean of gradients. By default 0.9, or 0 with a code rate.",
        Range(0.0, 0.99999),
        resume=LOGGED,
    )
    adam_beta2: float = option(0.999, "The decay of its mean of their squares.", Range(0.0, 0.999999), resume=LOGGED)
    adam_epsilon: float = option(1e-8, "What it adds to the root of that.", Range(1e-30, 1.0), resume=LOGGED)
    max_grad_norm: float = option(1.0, "The norm to clip the gradient to; 0 for no clipping.", AMOUNT, resume=LOGGED)


class StepOptions(Options, section="Memory and speed"):
    """The length of the run, and how a step is cut into micro-batches."""

    steps: int | None = option(
        None, "The whole run's total; data repeats to reach it. By default one epoch.", COUNT, resume=LOGGED
    )
    epochs: float | None = option(None, "Passes over the data, in place of --steps.", Range(1e-9, 10**6), resume=LOGGED)
    micro_batch_size: int | None = option(
        None, "Sequences that a rank runs at once. By default its whole share of the batch.", COUNT
    )
    accumulation_steps: int | None = option(
        None,
        "In place of --batch-size: the micro-batches of each data-parallel rank in a step.",
        COUNT,
        needs="micro_batch_size",
    )


class TeacherOptions(Options, section="Distillation"):
    """The model that a run distils from."""

    teacher: str | None = option(
        None, "The model to distil from. It needs the same vocabulary.", resume=LOGGED, is_private=True
    )
    teacher_packed: bool = option(
        False, "Keep the teacher in 4 bits, or in its own quantized format.", needs="teacher", resume=LOGGED
    )
    teacher_offload: Literal["cpu", "disk"] | None = option(
        None, "Keep the teacher's weights off the device.", needs="teacher"
    )


class ChangeOptions(Options, section="Model"):
    """How the model is changed before the run, and which of its weights are trained."""

    random_init: bool = option(False, "Start from the config alone, with random weights.")
    rope_theta: float | None = option(
        None, "A new base for the rotary embedding, to extend the context.", Range(1e-9, 1e30), resume=FIXED
    )
    set: list[str] | None = option(
        None,
        "Override an entry of the model's config; VALUE is JSON. May be repeated.",
        metavar="KEY=VALUE",
        parse=lambda entries: [entry for entry in entries if _override(entry)] or None,
        resume=FIXED,
    )
    freeze: list[str] | None = option(
        None,
        "Leave these parameters as they are, such as 'layers.[0-3]'. May be repeated.",
        metavar="PATTERN",
        parse=shared.patterns,
        resume=FIXED,
    )
    keep_quantized: bool = option(
        False, "Train a quantized model through its own rounding, and save it in the same format.", resume=FIXED
    )
    train_embeddings: bool = option(False, "Beside adapters, train the embedding and the head in full.", resume=FIXED)


class EvaluationOptions(Options, section="Evaluation"):
    """When a run is scored, and what follows from that."""

    eval_data: list[str | InMemory] | None = option(
        None,
        "Held-out data, which is scored at the start and the end. May be repeated.",
        parse=sources,
        is_private=True,
    )
    eval_every: int | None = option(None, "Also score it every so many steps.", COUNT, needs=HELD_OUT)
    evals_per_epoch: float | None = option(None, "Or so many times in an epoch.", Range(1e-6, 10**6), needs=HELD_OUT)
    keep_best: bool = option(False, "Save the model that scored best, and not the last.", needs=f"out {HELD_OUT}")
    patience: int | None = option(
        None,
        "End the run after so many evaluations in a row with no new best.",
        COUNT,
        needs="eval_every|evals_per_epoch",
    )
    best_by: str | None = option(
        None,
        "The held-out figure that decides what is best, by default loss. min:NAME or max:NAME says which way.",
        needs="keep_best|patience",
        metavar="NAME",
        is_private=True,
    )


class CheckpointOptions(Options, section="Checkpoints"):
    """When a run is saved, and where it goes on from."""

    save_every: int | None = option(None, "Write a checkpoint every so many steps, and at the end.", COUNT, needs="out")
    saves_per_epoch: float | None = option(None, "Or so many times in an epoch.", Range(1e-6, 10**6), needs="out")
    keep: int = option(3, "How many checkpoints to keep; 0 for all.", Range(0, 10**9))
    resume: bool = option(
        False, "Go on from the newest checkpoint in --out, if it has one.", needs="out", resume=FORGOTTEN
    )
    resume_from: str | None = option(
        None, "Go on from this checkpoint.", metavar="PATH", resume=FORGOTTEN, is_private=True
    )


class TrackingOptions(Options, section="Output"):
    """Where a run's figures go, besides its log."""

    profile: bool = option(False, "Write a trace of four steps to --out.", needs="out", resume=FORGOTTEN)
    tensorboard: bool = option(False, "Also send metrics to TensorBoard.", needs="out")
    wandb: bool = option(False, "Also send metrics to Weights & Biases.", needs="out")
    project: str | None = option(None, "Its project there, as NAME or TEAM/NAME.", needs="wandb", is_private=True)
    run_name: str | None = option(None, "The run's name, in trackers and in reports.", needs="out", is_private=True)


class TrainOptions(
    StepOptions,
    TeacherOptions,
    ChangeOptions,
    EvaluationOptions,
    CheckpointOptions,
    TrackingOptions,
    shared.ModelOptions,
    TrainDataOptions,
    shared.OutOptions,
    shared.LayoutOptions,
    shared.BatchOptions,
    OptimizerOptions,
    JudgingOptions,
    LossOptions,
    OnlineOptions,
    shared.LoraTrainingOptions,
    shared.TowerOptions,
    shared.MergeOptions,
    shared.ParallelOptions,
    shared.TypeOptions,
):
    """The options of `shardwright train` and `sw.train`."""

    # The options that the user named. A resume may replace the others, and sets this to None once it has.
    given: frozenset[str] | None = field(default=None, compare=False)

    @classmethod
    def _from_given(cls, values: dict[str, Any]) -> Self:
        return cls(**values, given=frozenset(values))

    def conflicts(self) -> Iterator[str]:
        for (one, other), what in ALTERNATIVES.items():
            is_resolved = one == "batch_size" and one not in (self.given or ())  # the run works it out from the other
            if getattr(self, one) is not None and getattr(self, other) is not None and not is_resolved:
                yield f"{flag(one)} and {flag(other)} both set {what}; give one"
        if self.epochs is not None and self.data == ["random"]:
            yield "--epochs needs data that ends; use --steps"
        if self.given is not None and (self.resume_from or (self.resume and self.out)):
            return  # what seems to be missing may come from the checkpoint
        yield from super().conflicts()
        if self.objective == "distill" and not (self.teacher or "").strip():
            yield "--objective distill needs --teacher; name that model"
        if self.teacher is not None and self.objective != "distill":
            yield "--teacher needs --objective distill; give that too"
        if self.teacher is not None and self.layout == "auto":
            yield "the layout auto does not count a teacher's memory; name a layout, such as fsdp"
        if self.reward_models() and self.layout == "auto":
            yield "the layout auto does not count a reward model's memory; name a layout, such as fsdp"
        if self.accumulation_steps and self.layout == "auto":
            yield "the layout auto needs the global batch; give --batch-size in place of --accumulation-steps"
        for name in ("lora", "qlora", "random_init", "add_tokens", "sampler") if self.keep_quantized else ():
            if getattr(self, name):
                yield f"--keep-quantized trains the checkpoint's own weights and no others; leave out {flag(name)}"
        if self.code_rate and self.learning_rate == 0:
            yield "--code-rate follows the schedule of --learning-rate, which is 0; use --freeze to hold the rest still"
        if self.metric and not self.holds_out:
            yield "--metric needs --eval-data or --eval-fraction; give one of them"
        if self.decay != self.declared()["decay"].default and self.schedule != "wsd":
            yield "--decay needs --schedule wsd; give that too"
        if self.min_learning_rate and self.schedule == "constant":
            yield "--schedule constant has no decay; leave out --min-learning-rate"
        yield from self.loss_conflicts(self.objective)
        yield from self.judging_conflicts(self.objective, self.data)
        yield from self.online_conflicts(self.objective, self.holds_out)
        for name, value in (self._for_labels_only() | {"--data-weights": self.data_weights}).items():
            if value and self.is_online:
                yield f"the run samples its own answers to each of the data's prompts; leave out {name}"

    @property
    def holds_out(self) -> bool:
        """Whether the run has held-out data."""
        return bool(self.eval_data or self.eval_fraction)

    @property
    def is_online(self) -> bool:
        """Whether the run trains on the model's own samples."""
        return self.objective == "grpo" or self.on_policy

    def _for_labels_only(self) -> dict[str, Any]:
        return super()._for_labels_only() | {"--eval-data random": "random" in (self.eval_data or ())}

    def overrides(self) -> dict[str, Any]:
        """Returns the entries of the model's config that `--rope-theta` and `--set` replace."""
        theta = {} if self.rope_theta is None else {"rope_theta": self.rope_theta}
        return theta | dict(map(_override, self.set or ()))

    def record(self, *kinds: Resume) -> dict[str, Any]:
        """Returns, as plain data, the values of the options that a resume treats in these ways, or else of all."""
        chosen = (name for name, one in TrainOptions.declared().items() if one.resume in (kinds or Resume))
        return {name: list(map(str, x)) if isinstance(x := getattr(self, name), list) else x for name in chosen}


class ExportOptions(shared.OutOptions, shared.MergeOptions, shared.TypeOptions, shared.TrustOptions):
    """The options of `shardwright export`."""

    checkpoint: str = option(
        MISSING,
        "A training checkpoint or an adapter; with --dtype, also a model.",
        command_line="argument",
        is_private=True,
    )
    out: str = option(MISSING)
    dtype: Any = option(None, "The type to store. By default the one that the run would save.")
