"""The options that several commands and calls share."""

from dataclasses import MISSING
from typing import Any, Literal

from shardwright.config import layout as layouts
from shardwright.config.declaration import AMOUNT, ROWS, Options, Range, Resume, option
from shardwright.errors import ShardwrightError

DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}  # with their short names
RANKS, LENGTH, DEPTH = Range(1, 1 << 14), Range(2, 1 << 24), Range(1, 1 << 14)
MOST_LOCAL_RANKS = 256  # that we start on one host
QLORA_RANK = 16  # where --qlora comes without --lora
MESH_HELP = "A shape such as 2x2, or ranks such as [[0,1],[2,3]]."


def dtype_name(dtype: Any) -> str | None:
    """The full name of a type that is given by name or as a `torch.dtype`. None leaves the choice to us."""
    given = str(dtype).lower().removeprefix("torch.")
    if dtype is None or given == "auto":
        return None
    for name, short in DTYPES.items():
        if given in (name, short):
            return name
    raise ShardwrightError(f"dtype {dtype!r} is not known; use float32 or bfloat16")


def patterns(given: list[str]) -> list[str] | None:
    """Splits lists of names at their commas. A regular expression stays whole."""
    found = [part.strip() for text in given for part in ([text] if text.startswith("re:") else text.split(","))]
    if not all(found):
        raise ShardwrightError(f"{given!r} has an empty pattern; give some names, such as embed_tokens")
    return found or None


def _layout(text: str) -> str:
    if layouts.is_auto(text):
        return "auto"
    layouts.fewest_ranks(text)
    return text


def out_path(path: str) -> str:
    """An empty path, as from a shell variable that is not set, would mean the current folder."""
    if not path.strip():
        raise ShardwrightError("--out is empty; name a path")
    return path


class TrustOptions(Options, section="Model"):
    """Whether a model's own code may run."""

    trust_remote_code: bool = option(False, "Run the code that comes with the model.", resume=Resume.FORGETS)


class ModelOptions(TrustOptions, section="Model"):
    """Which model a job is about."""

    model: str = option(
        MISSING,
        "A hub id or a folder, of a model or an adapter.",
        command_line="argument",
        resume=Resume.FORGETS,
        is_private=True,
    )
    revision: str | None = option(None, "A branch, tag or commit of a hub model.")


class TypeOptions(Options, section="Model"):
    """The type that a job computes in."""

    # A checkpoint has its own record of the type that its run computed in.
    dtype: Any = option(
        None, "The compute type: float32 (fp32) or bfloat16 (bf16).", parse=dtype_name, resume=Resume.FORGETS
    )


class SeedOptions(Options):
    """The seed of a job."""

    seed: int = option(0, "Decides all that is random.", Range(-(1 << 63), (1 << 63) - 1), resume=Resume.REFUSES_CHANGE)


class BatchOptions(Options):
    """The size of a step."""

    batch_size: int | None = option(
        None, "The global batch, in sequences. By default one per data-parallel rank.", ROWS, resume=Resume.LOGS_CHANGE
    )


class OutOptions(Options, section="Output"):
    """Where a job writes its result."""

    out: str | None = option(
        None, "The folder for the result.", parse=out_path, resume=Resume.FORGETS, metavar="PATH", is_private=True
    )
    overwrite: bool = option(False, "Replace what --out holds.", resume=Resume.FORGETS)


class LayoutOptions(Options):
    """How a job's work is split over its ranks."""

    layout: str = option(
        "fsdp",
        "Parallel axes and their degrees, such as fsdp=2,ulysses=2. An axis without a degree takes the ranks that are "
        "left. With auto, the planner chooses.",
        parse=_layout,
    )


class MemoryOptions(Options, section="Memory and speed"):
    """The ways to trade time for memory: the ZeRO stage, checkpointing and offload. The layout auto chooses them."""

    zero: int | None = option(
        None,
        "The ZeRO stage. 3, the default, gathers weights for each block; 2 keeps them for the backward; 0 replicates.",
        Range(2, 3, or_zero=True),
    )
    grad_checkpoint: bool = option(False, "Keep only each block's input, and recompute the rest in the backward.")
    keep_attention: bool = option(False, "As --grad-checkpoint, but also keep attention's output.")
    activation_offload: Literal["cpu", "disk", "none"] | None = option(
        None,
        "As --grad-checkpoint, and move what is kept off the device.",
        parse=lambda place: None if place == "none" else place,
    )
    cpu_offload: bool = option(False, "Keep weights, gradients and optimizer state in host memory.")


class ParallelOptions(MemoryOptions, section="Memory and speed"):
    """How a model that trains is laid out, besides its layout and its type."""

    compile: bool = option(False, "Run each block through torch.compile.")
    reduce_dtype: Any = option(
        None, "With bfloat16, gradients are summed over ranks in half the bytes, and rounded.", parse=dtype_name
    )


class LoraOptions(Options, section="LoRA"):
    """The options that ask for new LoRA adapters."""

    lora: int | None = option(
        None, "Train LoRA adapters of this rank.", DEPTH, metavar="RANK", resume=Resume.REFUSES_CHANGE
    )
    lora_targets: str | None = option(
        None,
        "The layers to adapt, such as q_proj,v_proj, all-linear,experts or re:REGEX. By default all the blocks' linear "
        "layers.",
        needs="lora|qlora",
        resume=Resume.REFUSES_CHANGE,
    )
    qlora: bool = option(
        False,
        f"LoRA on a base that stays in 4 bits, or in its own quantized format. By default rank {QLORA_RANK}.",
        resume=Resume.REFUSES_CHANGE,
    )


class LoraTrainingOptions(LoraOptions, section="LoRA"):
    """The further options of adapters that are to be trained."""

    lora_alpha: float | None = option(
        None, "LoRA's alpha. By default twice the rank.", AMOUNT, needs="lora|qlora", resume=Resume.REFUSES_CHANGE
    )
    lora_dropout: float | None = option(
        None, "The dropout on the adapters' inputs.", Range(0.0, 0.99), needs="lora|qlora", resume=Resume.REFUSES_CHANGE
    )
    rslora: bool = option(
        False, "Scale adapters by alpha over the rank's square root.", needs="lora|qlora", resume=Resume.REFUSES_CHANGE
    )
    dora: bool = option(
        False, "DoRA: also train the norm of each output's weights.", needs="lora|qlora", resume=Resume.REFUSES_CHANGE
    )

    def lora_settings(self) -> dict[str, Any]:
        """Returns the entries of peft's config that these options set."""
        found = {"lora_alpha": self.lora_alpha, "lora_dropout": self.lora_dropout}
        found |= {"use_rslora": self.rslora or None, "use_dora": self.dora or None}
        return {name: value for name, value in found.items() if value is not None}


class TowerOptions(Options, section="Model"):
    """Whether a vision-language model's towers are trained."""

    train_towers: bool = option(
        False, "Also train the vision encoder and its projector; with LoRA, adapt them.", resume=Resume.REFUSES_CHANGE
    )


class MergeOptions(Options, section="Output"):
    """Whether an adapter is saved alone, or merged into its base."""

    merge: bool = option(False, "Save a whole model with the LoRA adapter merged in.")


class DeviceOptions(Options):
    """The kind of device that a job runs on."""

    device: str | None = option(None, "cpu, cuda, xpu or hpu. By default the accelerator, if there is one.")


class LaunchOptions(DeviceOptions):
    """The ranks that a command starts. A Python call runs on those of its job."""

    ranks: int | None = option(None, "By default what the layout needs, else one for each GPU, else one.", RANKS)
    timeout: float = option(600.0, "Seconds that a rank waits for the others.", Range(1e-3, 10**9))
