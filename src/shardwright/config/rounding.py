"""How weights, activations or a cache are quantized: compressed-tensors' `QuantizationArgs`. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.errors import ShardwrightError

TENSOR, CHANNEL, TOKEN, GROUP, TENSOR_GROUP, BLOCK = "tensor", "channel", "token", "group", "tensor_group", "block"
READ = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "scale_dtype")


@dataclass(frozen=True)
class Rounding:
    """A quantization scheme for one kind of tensor: its number format, and which values share a scale."""

    bits: int = 4
    floating: bool = False
    symmetric: bool = True
    strategy: str = GROUP  # what shares a scale. Those of `tensor_group` are FP8, and divided by one global scale
    size: int | None = None  # the columns of a group or a block. None is the largest that fits, up to 128
    height: int = 1  # the rows of a block
    dynamic: bool = False  # scales come from each token, as it passes
    exponents: bool = False  # scales are powers of two, as in the MX formats

    @property
    def is_calibrated(self) -> bool:
        """Whether activations in this scheme have a scale that calibration finds and a checkpoint holds."""
        return not self.dynamic or self.strategy == TENSOR_GROUP

    @classmethod
    def of(cls, given: Mapping[str, Any], strategies: tuple[str, ...]) -> "Rounding":
        """Parses compressed-tensors' arguments, and refuses a format that we lack or a strategy not in `strategies`."""

        def one_of(option: str, value: Any, known: tuple[Any, ...]) -> Any:
            if value not in known:
                raise ShardwrightError(f"we lack {option}: {value}; use {' or '.join(map(str, known))}")
            return value

        bits = int(one_of("num_bits", str(given.get("num_bits", 8)), ("4", "8")))
        floating = one_of("type", str(given.get("type", "int")).lower(), ("int", "float")) == "float"
        symmetric = bool(one_of("symmetric", given.get("symmetric", True), (True,) if floating else (True, False)))
        size, height = given.get("group_size"), 1
        implied = TENSOR if not size else CHANNEL if size == -1 else GROUP
        strategy = one_of("strategy", str(given.get("strategy") or implied).lower(), strategies)
        if strategy == BLOCK:
            block = given.get("block_structure")
            sides = block if isinstance(block, list) else str(block).split("x")
            if len(sides) != 2:
                raise ShardwrightError(f"block_structure is {block!r}; use two numbers, such as [128, 128]")
            height, size = parse_size(sides[0]), sides[1]
        size = parse_size(size) if strategy in (GROUP, TENSOR_GROUP, BLOCK) else None
        is_fp4 = floating and bits == 4
        if (is_fp4 or strategy == TENSOR_GROUP) and (is_fp4, strategy, size) not in FP4:
            raise ShardwrightError(
                "4-bit floats take the strategy tensor_group with group_size 16, or group with 32, and nothing else "
                "takes tensor_group; use the scheme NVFP4 or MXFP4"
            )
        exponents = floating and size == 32 and (is_fp4 or "uint8" in str(given.get("scale_dtype")))
        return cls(bits, floating, symmetric, strategy, size, height, bool(given.get("dynamic")), exponents)

    @classmethod
    def of_activations(cls, given: Mapping[str, Any]) -> "Rounding":
        """Parses the arguments for activations or a KV cache.

        One dynamic scale for a whole tensor would depend on what else is in the batch.
        """
        return cls.of(given, (TOKEN, GROUP, TENSOR_GROUP) if given.get("dynamic") else (TENSOR,))

    def arguments(self) -> dict[str, Any]:
        """Returns compressed-tensors' arguments, without optional keys, since servers pin old releases of it."""
        found: dict[str, Any] = {
            "num_bits": self.bits,
            "type": "float" if self.floating else "int",
            "symmetric": self.symmetric,
            "strategy": self.strategy,
            "group_size": None if self.strategy == BLOCK else self.size,
            "dynamic": "local" if self.dynamic and self.strategy == TENSOR_GROUP else self.dynamic,
        }
        if self.strategy == BLOCK:
            found["block_structure"] = [self.height, self.size]
        if self.exponents or self.strategy == TENSOR_GROUP:
            found["scale_dtype"] = "torch.uint8" if self.exponents else "torch.float8_e4m3fn"
        return found


FP4 = ((True, TENSOR_GROUP, 16), (True, GROUP, 32))


def parse_size(size: object) -> int:
    """Parses a group size, which must be a positive integer."""
    text = str(size).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise ShardwrightError(f"the group size is {size!r}; use a number such as 128, or {CHANNEL}")
    return int(text)


def storage(weights: Rounding, inputs: Rounding | None) -> str:
    """Returns compressed-tensors' name for the way that such weights are stored."""
    if weights.floating and weights.bits == 4:
        return "mxfp4-pack-quantized" if weights.exponents else "nvfp4-pack-quantized"
    if weights.floating:
        return "float-quantized" if inputs else "naive-quantized"
    return "int-quantized" if inputs and weights.bits == 8 else "pack-quantized"
