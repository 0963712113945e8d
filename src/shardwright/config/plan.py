"""The options of `plan` and `autoshard`, which need only a model's config."""

from dataclasses import MISSING
from pathlib import Path
from typing import Any

from shardwright.config import shared
from shardwright.config.data import DataOptions
from shardwright.config.declaration import COUNT, ROWS, Range, option
from shardwright.errors import ShardwrightError


def _length(length: Any) -> int | str:
    if str(length).strip().lower() == "max":
        return "max"
    if not str(length).isdecimal():
        raise ShardwrightError(f"the length is {length!r}; give a number of tokens, or max")
    return int(DataOptions.declared()["length"].checked(length))


def _plot(file: str) -> str:
    if Path(file).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ShardwrightError(f"--plot is {file}; name a file that ends in .png, .svg or .pdf")
    return file


class HardwareOptions(shared.DeviceOptions, section="Planning"):
    """The machines that a prediction is for."""

    hardware: Any = option(None, "A preset such as a100 or h100, or a file. By default this machine, measured.")
    memory: Any = option(None, "A rank's memory, such as 80GB. By default the hardware's.")


class PlanOptions(
    shared.ModelOptions,
    HardwareOptions,
    shared.BatchOptions,
    shared.LayoutOptions,
    shared.LoraOptions,
    shared.TowerOptions,
    shared.TypeOptions,
    section="Planning",
):
    """The options of `shardwright plan` and `sw.plan`."""

    model: Any = option(MISSING)
    ranks: int | None = option(None, "The ranks to plan for. By default one host's.", shared.RANKS)
    length: Any = option(None, "Tokens in a sequence, or max for the longest that fits.", parse=_length)
    batch_size: int | None = option(
        None, "Sequences in a step, over all ranks. By default one for each rank, or one with --length max."
    )
    generations: int | None = option(
        None, "Plan GRPO, with so many answers a prompt. --batch-size then counts prompts, and --length has both.", ROWS
    )
    images: bool = option(False, "Plan for rows with images: count the towers, and the features of a step.")
    layout: str = option("auto", "Plan this layout alone. With auto, all are ranked.")
    top: int = option(10, "How many layouts to list.", COUNT)
    plot: str | None = option(None, "A PNG, SVG or PDF file for a plot of speed against memory.", parse=_plot)


class SearchOptions(HardwareOptions):
    """The options of `sw.autoshard`."""

    time_limit: float = option(30, "Seconds for the solver, which then gives the best map so far.", Range(1e-3, 10**9))


class AutoshardOptions(shared.ModelOptions, SearchOptions, shared.BatchOptions, shared.OutOptions, shared.TypeOptions):
    """The options of `shardwright autoshard`."""

    mesh: str = option(MISSING, shared.MESH_HELP)
    batch_size: int = option(8, "Sequences in a step, over all ranks.")
    length: int | None = option(None, "Tokens in a sequence. By default 512, or the model's limit.", shared.LENGTH)
    out: str | None = option(None, "The file for the map.")
    dtype: Any = "float32"
