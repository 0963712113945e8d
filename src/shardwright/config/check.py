"""The options of `check`."""

from collections.abc import Callable
from typing import Any, Literal

from shardwright.config import shared
from shardwright.config.data import DataOptions
from shardwright.config.declaration import ROWS, option


class CheckOptions(
    shared.ModelOptions,
    DataOptions,
    shared.ParallelOptions,
    shared.SeedOptions,
    shared.TypeOptions,
    section="Comparison",
):
    """The options of `shardwright check` and `sw.check`."""

    model: Any = option(None, "A hub id or a folder. With none, a self-test.")
    layout: list[str] | None = option(None, "A layout to check, or all. May be repeated.")
    mode: Literal["correctness", "learning", "benchmark", "all"] = option("all", "What to compare.")
    train_towers: bool = option(False, "Check images, and the towers' gradients. Without --data, images are drawn.")
    layers: int | None = option(None, "Cut the model to this depth.", shared.DEPTH)
    bench_iters: int = option(7, "Timed iterations, after two warm-ups.", ROWS)
    sharding_map: Any = option(None, "A sharding map's file to check, or tp_plan for the config's own.")
    mesh: Any = option(None, f"{shared.MESH_HELP} By default the map's.")
    inputs: Any = option(None, "What the module under a sharding map is called on.", command_line="absent")
    transform: Callable[[Any], Any] | None = option(
        None, "Applies the user's own change to the model.", command_line="absent"
    )
    dtype: Any = "float32"
