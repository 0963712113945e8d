"""A quantization recipe: which layers get which scheme, and by which method."""

from dataclasses import dataclass, field, replace

from shardwright.config.rounding import BLOCK, CHANNEL, GROUP, TENSOR, TENSOR_GROUP, TOKEN, Rounding, parse_size
from shardwright.errors import ShardwrightError

METHODS = ("gptq", "gptaq", "awq", "rtn", "awq+gptq", "awq+gptaq")
Scheme = tuple[Rounding, Rounding | None]  # of a layer's weight, and of its input

_INT8_TOKENS = Rounding(8, strategy=TOKEN, dynamic=True)
_FP8 = Rounding(8, floating=True, strategy=TENSOR)
_NVFP4 = Rounding(4, floating=True, strategy=TENSOR_GROUP, size=16)
_MXFP4 = Rounding(4, floating=True, size=32, exponents=True)
SCHEMES: dict[str, Scheme] = {
    "W4A16": (Rounding(4), None),
    "W4A16_ASYM": (Rounding(4, symmetric=False), None),
    "W8A16": (Rounding(8), None),
    "W8A16_ASYM": (Rounding(8, symmetric=False), None),
    "W8A8": (Rounding(8, strategy=CHANNEL), _INT8_TOKENS),
    "W4A8": (Rounding(4), _INT8_TOKENS),
    "FP8": (_FP8, _FP8),
    "FP8_DYNAMIC": (replace(_FP8, strategy=CHANNEL), replace(_FP8, strategy=TOKEN, dynamic=True)),
    "FP8_BLOCK": (
        replace(_FP8, strategy=BLOCK, size=128, height=128),
        replace(_FP8, strategy=GROUP, size=128, dynamic=True),
    ),
    "NVFP4": (_NVFP4, replace(_NVFP4, dynamic=True)),
    "NVFP4A16": (_NVFP4, None),
    "MXFP4": (_MXFP4, replace(_MXFP4, dynamic=True)),
    "MXFP4A16": (_MXFP4, None),
}
KV_CACHES = {"fp8": _FP8}


@dataclass(frozen=True)
class Group:
    """Some layers, and how they are quantized."""

    method: str = "gptq"  # or gptaq, or rtn
    weights: Rounding = field(default_factory=Rounding)
    inputs: Rounding | None = None
    targets: tuple[str, ...] = ("Linear",)
    ignore: tuple[str, ...] = ()
    damping: float = 0.01
    ordered: bool = True  # columns go by falling activation
    searched: bool = True  # scales are the best of several clippings

    @property
    def roundings(self) -> Scheme:
        return self.weights, self.inputs

    @property
    def scheme(self) -> str:
        """The name of the preset, whatever the size of an integer's groups."""

        def plain(weights: Rounding, inputs: Rounding | None) -> Scheme:
            is_free = not weights.floating and weights.strategy in (GROUP, CHANNEL)
            return replace(weights, strategy=GROUP, size=None) if is_free else weights, inputs

        same = (name for name, scheme in SCHEMES.items() if plain(*scheme) == plain(*self.roundings))
        kind = " in floats" if self.weights.floating else ""
        return next(same, f"W{self.weights.bits}A{self.inputs.bits if self.inputs else 16}{kind}")

    @property
    def group_size(self) -> int | str | None:
        return self.weights.strategy if self.weights.strategy in (CHANNEL, TENSOR) else self.weights.size

    def sized(self, size: int | str) -> "Group":
        """Returns a copy with groups of so many columns, or with a scale for each channel."""
        weights, inputs = self.weights, self.inputs
        if size == self.group_size:
            return self
        if weights.strategy == BLOCK and isinstance(size, int):
            inputs = replace(inputs, size=size) if inputs and inputs.size else inputs
            return replace(self, weights=replace(weights, size=size, height=size), inputs=inputs)
        if weights.floating:
            raise ShardwrightError(f"{self.scheme} has no group size {size}; leave out --group-size")
        if isinstance(size, str):
            return replace(self, weights=replace(weights, strategy=CHANNEL, size=None))
        return replace(self, weights=replace(weights, strategy=GROUP, size=size))


@dataclass(frozen=True)
class Smoothing:
    """Moves the scale of each channel from a layer's input into its weight, before the solve."""

    method: str  # awq or smoothquant
    strength: float = 0.5  # SmoothQuant's
    layers: tuple[str, ...] = ()  # whose outputs are scaled. By default all that can be


@dataclass(frozen=True)
class Recipe:
    """All that decides the result, besides the model and the samples."""

    groups: tuple[Group, ...] = (Group(),)
    smoothing: tuple[Smoothing, ...] = ()
    kv_cache: Rounding | None = None

    @property
    def method(self) -> str:
        steps = [step.method for step in self.smoothing] + [group.method for group in self.groups]
        return "+".join(dict.fromkeys(steps or ["rtn"])).replace("awq+rtn", "awq")

    @property
    def scheme(self) -> str:
        return "+".join(dict.fromkeys(group.scheme for group in self.groups)) or "unquantized"

    def uses(self, *methods: str) -> bool:
        return any(group.method in methods for group in self.groups)

    @property
    def solves(self) -> bool:
        return self.uses("gptq", "gptaq")

    @property
    def needs_samples(self) -> bool:
        observes = any(group.inputs and group.inputs.is_calibrated for group in self.groups)
        return bool(observes or self.kv_cache or self.smoothing or self.solves)


def parse_scheme(name: object) -> Scheme:
    """Looks up a preset by its name, in either letter case. llm-compressor's recipes call W8A8 INT8."""
    if (key := str(name).upper().replace("INT8", "W8A8")) not in SCHEMES:
        raise ShardwrightError(f"we lack the scheme {name}; use one of {', '.join(SCHEMES)}")
    return SCHEMES[key]


def parse_group_size(size: object) -> int | str:
    """Reads a group size: a number of columns, or channel, which llm-compressor's recipes write as -1."""
    return CHANNEL if str(size).strip().lower() in (CHANNEL, "-1") else parse_size(size)
