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
    kl: float | None  # from the original, on the held-out samples
    out: str
