"""What a quantization reports."""

from dataclasses import dataclass


@dataclass
class LayerReport:
    """How one matrix was quantized."""

    name: str
    method: str  # rtn where the solver had nothing to go on
    tokens: int = 0
    error: float | None = None  # the root mean square of the change in its outputs, as the solve weighs tokens
    damping: float | None = None
    note: str = ""


@dataclass
class Closeness:
    """How close the result is to the original, on one kind of held-out samples."""

    kl: float
    top_token_agreement: float
    tokens: int


@dataclass
class LayerLoss:
    """What one layer's quantization alone changes in its block's output, as a share of that output's norm."""

    name: str
    error: float


@dataclass
class Report:
    """What `quantize` prints with `--json`, and `sw.quantize` returns."""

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
    kl: float | None  # from the original, on all the held-out samples
    top_token_agreement: float | None
    held_out: dict[str, Closeness]  # by kind
    worst_layers: list[LayerLoss]  # the worst first
    loads_in_transformers: bool  # False for experts that only vLLM and we read
    out: str
