"""The options that say which data a job reads, and how it becomes tokens."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, replace
from os import PathLike
from os.path import dirname, exists, isdir, isfile
from typing import Any, Literal

from shardwright.config.declaration import Options, Range, Resume, option
from shardwright.config.shared import LENGTH, ModelOptions, SeedOptions
from shardwright.errors import ShardwrightError

FIXED = Resume.REFUSES_CHANGE
Objective = Literal["sft", "dpo", "kto", "distill", "grpo", "reward", "classify"]


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that a Python call gives as an object: a list of rows, or a `datasets.Dataset`."""

    rows: Any

    def __str__(self) -> str:
        return "the data in memory"


def named_or_in_memory(data: Any, text_rows: bool = True) -> Any:
    """Marks what is not the name of some data. A list holds names if each item reads as one, even a mistyped one.

    Without `text_rows`, rows are dicts, and so any string is a name.
    """
    if isinstance(data, list | tuple) and data:
        if all(_reads_as_name(x) or (isinstance(x, str) and not text_rows) for x in data):
            return data
        for path in (x for x in data if isinstance(x, PathLike) or (isinstance(x, str) and isfile(x))):
            raise ShardwrightError(f"the data lists both rows and the file {path}; give only rows, or only paths")
    return data if data is None or isinstance(data, str | PathLike) else InMemory(data)


def _reads_as_name(item: Any) -> bool:
    """One word of ASCII, a line that starts or ends as a path does, or a path that exists, or whose folder does."""
    if isinstance(item, str):
        like_a_path = re.fullmatch(r"[!-~]+|(~|\.\.?)?/\w.*|.*[\w*]\.[a-z]\w*(#\w+=.*)?", item)
        return bool(like_a_path) or exists(item) or isdir(dirname(item).rstrip("/"))
    return isinstance(item, PathLike)


@dataclass(frozen=True)
class Selection:
    """What one corpus is read from."""

    sources: Sequence[str | InMemory]
    weights: tuple[float, ...] | None = None
    chat_template: str | None = None  # a file or a model
    per_turn: bool = False
    max_pixels: int | None = None
    fetch_images: bool = False
    drops_long_rows: bool = False
    min_length: int = 0


def without_secrets(text: str) -> str:
    """Removes the password and the query of each URL in a text."""
    return re.sub(r"(://[^\s?]*)\?[^\s#'\"]*", r"\1", re.sub(r"://[^/@\s]*:[^/@\s]*@", "://", text))


def sources(given: list[str | InMemory]) -> list[str | InMemory] | None:
    """Checks the values of a flag that names data."""
    if not all(str(name).strip() for name in given):
        raise ShardwrightError("the data's name is empty; give a file, a folder, a pattern, a URL or a hub data set")
    return given or None


def _template(name: str) -> str:
    if not name.strip():
        raise ShardwrightError("--chat-template is empty; give a file or a model, or leave it out")
    return name


def _tokens(given: list[str]) -> list[str] | None:
    tokens = [token.strip() for item in given for token in item.split(",")]
    if not all(tokens):
        raise ShardwrightError("--add-tokens has an empty token; write them like '<plan>,</plan>'")
    return list(dict.fromkeys(tokens)) or None


class ImageOptions(Options, section="Data"):
    """How the images of rows are read."""

    max_pixels: int | None = option(
        None, "Scale larger images down to so many pixels, before the processor.", Range(16, 10**9), resume=FIXED
    )
    fetch_images: bool = option(False, "Download the images that rows name by a URL.", resume=Resume.FORGETS)


class DataOptions(ImageOptions, section="Data"):
    """The data of any job."""

    data: list[str | InMemory] | None = option(
        None,
        "A file, folder, pattern, URL or hub data set (owner/name:split), or random. May be repeated.",
        parse=sources,
        resume=Resume.LOGS_CHANGE,
        is_private=True,
    )
    length: int | None = option(
        None,
        "Tokens in a sequence. By default 2048 or the model's limit, raised to hold the longest chat.",
        LENGTH,
        resume=FIXED,
    )
    column: str | None = option(None, "The column of the data to read.", needs="data", resume=FIXED)
    data_weights: str | None = option(
        None,
        "The share of the sequences that each --data gets, such as 3,1. By default in proportion to their sizes.",
        needs="data",
        resume=FIXED,
    )
    chat_template: str | None = option(
        None,
        "A Jinja file, a model whose chat template to use, or the name of a format, such as chatml.",
        parse=_template,
        needs="data",
        metavar="FILE_OR_MODEL",
        is_private=True,
        resume=Resume.LOGS_CHANGE,
    )

    @property
    def selection(self) -> Selection:
        return Selection(
            self.data or (), self._weights(), self.chat_template, False, self.max_pixels, self.fetch_images
        )

    def _weights(self) -> tuple[float, ...] | None:
        try:
            return None if self.data_weights is None else tuple(map(float, self.data_weights.replace(",", " ").split()))
        except ValueError:
            return ()

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        count, weights = len(self.data or ()), self._weights()
        if count > 1 and "random" in self.selection.sources:
            yield "--data random has no end, so it cannot be mixed; give it alone"
        if (
            count
            and weights is not None
            and not (len(weights) == count and min(weights) >= 0 < sum(weights) < math.inf)
        ):
            yield (
                f"--data-weights is {self.data_weights!r}; give one number for each --data, none negative and not all "
                f"0, such as 3{',1' * (count - 1)}"
            )


class LabelOptions(DataOptions, section="Data"):
    """The data of a job that scores its labels."""

    data: list[str | InMemory] = option(MISSING)
    all_tokens: bool = option(False, "Take prompts as labels, as well as answers.", resume=FIXED)
    per_turn: bool = option(
        False, "Make a document for each answer wherever the template rewrites earlier turns.", resume=FIXED
    )
    long_rows: Literal["cut", "drop"] = option("cut", "What happens to a chat that exceeds --length.", resume=FIXED)
    min_length: int | None = option(None, "Leave out documents of fewer tokens.", LENGTH, resume=FIXED)

    label_column: str | None = option(
        None, "The field that a classifier is to predict. By default label.", resume=FIXED
    )

    @property
    def selection(self) -> Selection:
        drops, least = self.long_rows == "drop", self.min_length or 0
        return replace(super().selection, per_turn=self.per_turn, drops_long_rows=drops, min_length=least)


class TrainDataOptions(LabelOptions, SeedOptions, section="Data"):
    """All that decides the tokens that `train` sees."""

    add_tokens: list[str] | None = option(
        None, "New tokens, such as '<plan>,</plan>'. May be repeated.", parse=_tokens, resume=FIXED
    )
    packing: bool = option(True, "Let short documents share a sequence.", resume=FIXED)
    stream: bool | None = option(
        None, "Read and tokenize the data as the run goes. By default, data of over 64 MB.", resume=FIXED
    )
    objective: Objective = option(
        "sft",
        "sft trains on the labels; dpo and kto on preferences; distill on a teacher's distribution; grpo on rewards. "
        "reward makes a reward model of preferences, and classify a classifier of rows with a label.",
        resume=FIXED,
    )
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = option(
        None, "What the labels of classify are. By default their form decides.", resume=FIXED
    )

    @property
    def scores(self) -> bool:
        """Whether the objective trains a classifier."""
        return self.objective in ("reward", "classify")

    @property
    def prefers(self) -> bool:
        """Whether the objective takes rows of preferences."""
        return self.objective in ("dpo", "kto")

    @property
    def selection(self) -> Selection:
        """The template is left out, since it becomes the model's own."""
        return replace(super().selection, chat_template=None)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for flag, value in self._for_labels_only().items():
            if value and (self.prefers or self.objective == "reward"):
                yield f"--objective {self.objective} compares the answers of rows of preferences; leave out {flag}"
            elif value and self.scores and flag != "--column":
                yield f"--objective classify takes whole rows that have a label; leave out {flag}"
        for flag, value in {"--label-column": self.label_column, "--problem-type": self.problem_type}.items():
            if value and self.objective != "classify":
                yield f"{flag} needs --objective classify; give that too"

    def _for_labels_only(self) -> dict[str, Any]:
        flags = {"--column": self.column, "--all-tokens": self.all_tokens, "--per-turn": self.per_turn}
        return flags | {"--data random": "random" in self.data, "--stream": self.stream}


class PreviewOptions(ModelOptions, TrainDataOptions):
    """The options of `shardwright data`."""

    show: int = option(2, "How many documents to show, from the start of the files.", Range(0, 10**9))

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.objective == "grpo":
            yield "--objective grpo has no labels to show; to see its prompts answered, run generate --prompts"
        if self.stream:
            yield "data counts all the rows; to see only some, add #rows=1000 to their name, in place of --stream"
        if self.data == ["random"]:
            yield "--data random has no rows to show; give a file, a folder or a hub data set"
