"""The options of `quantize`."""

from dataclasses import MISSING
from typing import Any, Literal

from shardwright.config import shared
from shardwright.config.data import DataOptions
from shardwright.config.declaration import COUNT, Range, option
from shardwright.config.recipe import SCHEMES


class QuantizeOptions(
    shared.ModelOptions, DataOptions, shared.OutOptions, shared.SeedOptions, shared.TypeOptions, section="Quantization"
):
    """The options of `shardwright quantize` and `sw.quantize`."""

    model: Any = option(MISSING)
    out: str = option(MISSING)
    scheme: str | None = option(None, f"One of {', '.join(SCHEMES)}. By default the first.")
    method: str | None = option(
        None, "gptq, the default; gptaq or awq+gptaq, which are slower and closer; awq; or rtn, which only rounds."
    )
    group_size: str | None = option(
        None, "Columns that share a scale, or channel. By default the largest that fits, up to 128."
    )
    kv_cache: str | None = option(None, "fp8 also finds scales for a server's KV cache.")
    recipe: str | None = option(
        None, "An llm-compressor recipe. Other options override it.", metavar="FILE", is_private=True
    )
    ignore: list[str] | None = option(
        None, "A layer to leave alone besides the head: a name, or re:PATTERN. May be repeated.", parse=shared.patterns
    )
    samples: int = option(256, "Windows or rows to calibrate on, or with no --data, samples of the model's own.", COUNT)
    own_samples: int | None = option(
        None,
        "Samples of the model's own, besides those of --data. By default it makes up for too few tokens.",
        Range(0, 10**9),
        needs="data",
    )
    held_out: int | None = option(
        None,
        "Further samples, for the report. By default 8 of each --data, and of the model's own chats, code and prose.",
        Range(0, 10**9),
    )
    shuffle: bool = option(True, "Pick samples by --seed, or take the first.")
    length: int | None = option(None, "The most tokens in a sample. By default 2048, and 512 in the model's own.")
    offload: Literal["cpu", "disk", "auto"] = option("auto", "Where activations wait between blocks.")
    max_memory: Any = option(None, "What a rank's tensors may take on its device, such as 4GB.")
    resume: bool = option(False, "Go on from the last finished block in --out.")
    tokenizer: Any = option(None, "For a model whose folder has none.", command_line="absent")

    @property
    def own_count(self) -> int:
        """How many samples the model must write, if the method calibrates."""
        return (self.own_samples or 0) if self.data else self.samples
