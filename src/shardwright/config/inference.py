"""The options of `eval` and `generate`, which run a model without training it."""

from collections.abc import Iterator
from typing import Literal

from shardwright.config import shared
from shardwright.config.data import ImageOptions, LabelOptions, Objective
from shardwright.config.declaration import COUNT, ROWS, Range, option
from shardwright.config.judging import JudgingOptions
from shardwright.config.losses import LossOptions
from shardwright.config.online import RewardOptions


class InferenceOptions(shared.LayoutOptions, shared.TypeOptions, section="Memory and speed"):
    """Where a frozen model's weights are."""

    offload: Literal["cpu", "disk", "auto"] | None = option(None, "Keep the weights off the device.")
    max_memory: str | None = option(None, "The budget of --offload auto, such as 8GB or device=20GB,cpu=60GB.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.max_memory is not None and self.offload != "auto":
            yield "--max-memory is the budget of --offload auto; pass that too"


class EvalOptions(
    shared.ModelOptions,
    LabelOptions,
    JudgingOptions,
    LossOptions,
    RewardOptions,
    InferenceOptions,
    section="Evaluation",
):
    """The options of `shardwright eval`."""

    objective: Objective = option(
        "sft", "Whose figures to give. dpo, kto and distill take --against as their other model."
    )
    batch_size: int | None = option(None, "The rows that are scored together, on which only KTO's loss depends.", ROWS)
    samples: int | None = option(None, "Score the first so many windows or rows. By default all.", COUNT)
    against: str | None = option(None, "A second model: also give the KL from it, and top-token agreement.")
    out: str | None = option(
        None, "Write a classifier's scores of each row.", parse=shared.out_path, metavar="FILE.jsonl"
    )
    overwrite: bool = option(False, "Replace the file of --out.", needs="out")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self.loss_conflicts(self.objective)
        yield from self.judging_conflicts(self.objective, self.data)
        yield from self.reward_conflicts(self.objective, samples=False, judges=True)
        prefers = self.objective in ("dpo", "kto") and self.needs_reference(self.objective)
        if self.against is None and (prefers or self.objective == "distill"):
            other = "the model that its run began with" if prefers else "its teacher"
            yield f"--objective {self.objective} compares the model with {other}; name that with --against"
        flags = {"--column": self.column, "--all-tokens": self.all_tokens, "--per-turn": self.per_turn}
        for name, value in (flags | {"--data random": "random" in self.data}).items():
            if value and self.objective in ("dpo", "kto", "grpo"):
                yield f"--objective {self.objective} reads prompts and their answers; leave out {name}"


class SamplingOptions(shared.SeedOptions, section="Sampling"):
    """How new tokens are chosen, and how many sequences run at once."""

    max_new_tokens: int = option(256, "Stop after so many tokens.", COUNT)
    samples: int = option(1, "How many answers each prompt gets.", ROWS)
    temperature: float = option(0.0, "0 takes the likeliest token; more samples.", Range(1e-6, 10**6, or_zero=True))
    top_k: int | None = option(None, "Sample among so many of the likeliest tokens; 0 is all.", Range(0, 10**9))
    top_p: float | None = option(None, "Sample among the likeliest tokens that have this mass.", Range(1e-9, 1.0))
    min_p: float | None = option(None, "Leave out tokens below this share of the likeliest's chance.", Range(0.0, 1.0))
    batch_size: int | None = option(None, "The most answers that a rank writes at once.", ROWS)
    cache_memory: str | None = option(None, "A rank's budget for the KV cache, such as 8GB.", metavar="SIZE")


class GenerateOptions(shared.ModelOptions, SamplingOptions, ImageOptions, InferenceOptions, section="Prompts"):
    """The options of `shardwright generate`."""

    prompt: str | None = option(None, "What to answer, or with no chat template, to continue.")
    image: list[str] | None = option(None, "An image for --prompt. May be repeated.", needs="prompt", metavar="FILE")
    prompts: str | None = option(
        None, "Many prompts: one on each line, or rows with a prompt or messages.", metavar="FILE"
    )
    stop: list[str] | None = option(None, "Also end an answer at this text. May be repeated.", metavar="TEXT")
    out: str | None = option(
        None, "Write a row for each prompt as it ends. The same command resumes it.", metavar="FILE.jsonl"
    )
    raw: bool = option(False, "Continue the prompt as it is, without the chat template.")
    layout: str = "auto"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if (self.prompt is None) == (self.prompts is None):
            yield "give either --prompt with some text, or --prompts with a file"
        if self.image and self.raw:
            yield "--image needs the chat template, which has its place; leave out --raw"
        if "" in (self.stop or ()):
            yield "--stop is empty, and would end every answer at once; give it some text"
