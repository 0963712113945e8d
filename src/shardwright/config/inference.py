"""The options of `eval` and `generate`, which run a model without training it."""

from collections.abc import Iterator
from typing import Literal

from shardwright.config import shared
from shardwright.config.data import LabelOptions
from shardwright.config.declaration import COUNT, ROWS, Range, option


class InferenceOptions(shared.LayoutOptions, shared.TypeOptions):
    """Where a frozen model's weights are."""

    offload: Literal["cpu", "disk", "auto"] | None = option(None, "Keep the weights off the device.")
    max_memory: str | None = option(None, "The budget of --offload auto, such as 8GB or device=20GB,cpu=60GB.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.max_memory is not None and self.offload != "auto":
            yield "--max-memory is the budget of --offload auto; pass that too"


class EvalOptions(shared.ModelOptions, LabelOptions, InferenceOptions):
    """The options of `shardwright eval`."""

    samples: int | None = option(None, "Score the first so many windows or rows. By default all.", COUNT)
    against: str | None = option(None, "A second model: also give the KL from it, and top-token agreement.")


class SamplingOptions(shared.SeedOptions):
    """How new tokens are chosen."""

    max_new_tokens: int = option(256, "Stop after so many tokens.", COUNT)
    temperature: float = option(0.0, "0 takes the likeliest token; more samples.", Range(1e-6, 10**6, or_zero=True))


class GenerateOptions(shared.ModelOptions, SamplingOptions, InferenceOptions):
    """The options of `shardwright generate`."""

    prompt: str | None = option(None, "What to answer, or with no chat template, to continue.")
    prompts: str | None = option(
        None, "Many prompts: one on each line, or rows with a prompt or messages.", metavar="FILE"
    )
    batch_size: int = option(16, "How many of --prompts a data rank runs at once.", ROWS)
    raw: bool = option(False, "Continue the prompt as it is, without the chat template.")
    layout: str = "auto"

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if (self.prompt is None) == (self.prompts is None):
            yield "give either --prompt with some text, or --prompts with a file"
