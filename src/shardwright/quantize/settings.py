"""What a quantization is asked to do, and its report. It imports nothing heavy."""

from dataclasses import dataclass

from shardwright.errors import ShardwrightError
from shardwright.runtime import limits

SCHEMES = {"W4A16": (4, True), "W4A16_ASYM": (4, False), "W8A16": (8, True), "W8A16_ASYM": (8, False)}
METHODS = ("gptq", "gptaq", "rtn")
CHANNEL = "channel"


@dataclass(frozen=True)
class Recipe:
    """All that decides the result, besides the model and the samples."""

    method: str = "gptq"
    bits: int = 4
    symmetric: bool = True
    group_size: int | str | None = None  # or CHANNEL. None is the largest that fits, up to 128
    targets: tuple[str, ...] = ("Linear",)
    ignore: tuple[str, ...] = ()
    damping: float = 0.01
    ordered: bool = True  # columns go by falling activation
    searched: bool = True  # scales are the best of several clippings

    @property
    def scheme(self) -> str:
        return next(name for name, meaning in SCHEMES.items() if meaning == (self.bits, self.symmetric))


@dataclass(frozen=True)
class Settings:
    out: str
    recipe: Recipe
    strict_ignore: tuple[str, ...] = ()  # typed for this model, so each must match something
    samples: int = 256
    length: int | None = None
    shuffle: bool = True
    seed: int = 0
    column: str | None = None
    held_out: int = 0
    offload: str = "auto"
    max_memory: int | str | None = None
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        limits.verify(samples=self.samples, length=self.length, held_out=self.held_out, seed=self.seed)
        if self.offload not in ("cpu", "disk", "auto"):
            raise ShardwrightError(f"offload is {self.offload!r}; use cpu, disk or auto")


def parse_scheme(name: object) -> tuple[int, bool]:
    if (key := str(name).upper()) not in SCHEMES:
        raise ShardwrightError(f"we lack the scheme {name}; use one of {', '.join(SCHEMES)}")
    return SCHEMES[key]


def parse_group_size(size: object) -> int | str:
    text = str(size).strip().lower()
    if text in (CHANNEL, "-1"):
        return CHANNEL
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise ShardwrightError(f"the group size is {size!r}; use a number such as 128, or {CHANNEL}")
    return int(text)


@dataclass
class LayerReport:
    name: str
    method: str  # rtn where the solver had nothing to go on
    tokens: int = 0
    error: float | None = None  # the root mean square of the change in its outputs, on the samples
    damping: float | None = None
    note: str = ""


@dataclass
class Report:
    layers: list[LayerReport]
    seconds: float
    peak_memory_bytes: int
    method: str
    scheme: str
    group_size: int | str | None
    samples: int
    tokens: int
    bytes_before: int
    bytes_after: int
    kl: float | None  # from the original, on the held-out samples
    out: str
