"""A cluster, from a preset or a file. Figures are for one rank; a bandwidth is one way, in bytes/s."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from os import PathLike
from typing import Any

from shardwright.errors import ShardwrightError, some
from shardwright.runtime import documents, paths

VERSION = 1


@dataclass(frozen=True)
class Hardware:
    """The memory, compute and network figures of a cluster, for the cost model."""

    ranks_per_host: int
    memory: float
    flops: float  # in bfloat16
    bandwidth_within: float
    bandwidth_between: float
    latency_within: float = 5e-6
    latency_between: float = 15e-6
    flops_float32: float | None = None  # by default the same
    memory_bandwidth: float = 2e12
    host_bandwidth: float = 25e9  # between a device and host memory
    host_memory: float = 128e9
    # The shares of the figures above that well-tuned kernels reach. They are not fitted to any run of ours.
    matmul_share: float = 0.75
    attention_share: float = 0.5
    link_share: float = 0.8
    operator_seconds: float = 8e-6  # that the host takes to issue one
    device: str = "cuda"
    name: str = "the given hardware"

    def rate(self, itemsize: int) -> float:
        """Returns the peak FLOP/s for a dtype of `itemsize` bytes."""
        return self.flops if itemsize < 4 else self.flops_float32 or self.flops

    def link(self, ranks: Iterable[int]) -> tuple[float, float]:
        """Returns a group's bandwidth and latency. Its ranks on one host pool their outer links, as NCCL's rings do."""
        hosts = [rank // self.ranks_per_host for rank in ranks]
        if len(set(hosts)) == 1:
            return self.bandwidth_within * self.link_share, self.latency_within
        pooled = len(hosts) // len(set(hosts))
        bandwidth = (
            self.bandwidth_between if pooled == 1 else min(self.bandwidth_within, pooled * self.bandwidth_between)
        )
        return bandwidth * self.link_share, self.latency_between


# From the makers' data sheets, in their own hosts of eight. Attention's share is that of the FlashAttention-2 paper.
_A100 = Hardware(8, 80e9, 312e12, 300e9, 25e9, flops_float32=19.5e12, memory_bandwidth=2.039e12, attention_share=0.6)
_H100 = replace(_A100, flops=989e12, flops_float32=67e12, bandwidth_within=450e9, bandwidth_between=50e9)
_H100 = replace(_H100, memory_bandwidth=3.35e12, host_bandwidth=50e9, host_memory=256e9, attention_share=0.34)
PRESETS = {
    "a100": _A100,
    "a100-40gb": replace(_A100, memory=40e9, memory_bandwidth=1.555e12),
    "h100": _H100,
    "h200": replace(_H100, memory=141e9, memory_bandwidth=4.8e12),
    "b200": replace(
        _H100, memory=180e9, flops=2250e12, flops_float32=75e12, bandwidth_within=900e9, memory_bandwidth=8e12
    ),
    "mi300x": replace(
        _H100, memory=192e9, flops=1307e12, flops_float32=163e12, bandwidth_within=448e9, memory_bandwidth=5.3e12
    ),
    "l40s": Hardware(8, 48e9, 362e12, 32e9, 6.25e9, flops_float32=91.6e12, memory_bandwidth=0.864e12, host_memory=64e9),
    "rtx4090": Hardware(
        4, 24e9, 165e12, 32e9, 0.3e9, flops_float32=82.6e12, memory_bandwidth=1.008e12, host_memory=32e9
    ),
}
_QUANTITY = re.compile(r"([\d.]+(?:e[+-]?\d+)?)\s*(?:([kKMGTPmuµn])(i?))?(B|B/s|b/s|bps|bit/s|FLOP/s|FLOPs|FLOPS|s)?")
_PREFIXES = {"n": -3, "u": -2, "µ": -2, "m": -1, None: 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5}


def quantity(value: Any, what: str) -> float:
    """Parses a number with an optional unit, such as 80GB, 400Gb/s, 989TFLOP/s or 5us."""
    text = re.sub(r"([kmgt])(i?)b$", lambda found: f"{found[1].upper()}{found[2]}B", str(value).strip())
    found = _QUANTITY.fullmatch(text.replace("E", "e"))
    try:
        number = float(found[1]) * (1024.0 if found[3] else 1000.0) ** _PREFIXES[found[2]] if found else math.nan
    except ValueError:
        number = math.nan
    if not found or not (0 < number < math.inf or (number == 0 and "latency" in what)):
        raise ShardwrightError(
            f"{what} is {value!r}; give a number above zero, as in 1e9, 80GB, 50GB/s, 989TFLOP/s or 5us"
        )
    return number / 8 if found[4] in ("b/s", "bps", "bit/s") else number


def read(source: "str | PathLike[str] | Mapping[str, Any] | Hardware") -> Hardware:
    """Reads hardware from a preset's name, a file or a dict."""
    if isinstance(source, Hardware):
        return source
    if isinstance(source, Mapping):
        return _of_values(source, Hardware.name)
    if str(source).lower() in PRESETS:
        return replace(PRESETS[str(source).lower()], name=str(source).lower())
    if not paths.given(source).is_file():
        raise ShardwrightError(
            f"the hardware {source} is neither a file nor a preset; the presets are {', '.join(PRESETS)}"
        )
    return _of_values(documents.read(paths.given(source)), str(source))


def _of_values(given: Any, name: str) -> Hardware:
    known = [field.name for field in fields(Hardware)]
    values = (
        {re.sub(r"[-\s]", "_", str(k).strip().lower()): v for k, v in given.items()}
        if isinstance(given, Mapping)
        else {}
    )
    if str(values.pop("version", VERSION)) != str(VERSION):
        raise ShardwrightError(f"{name} has a later version than {VERSION}; upgrade shardwright")
    like = str(values.pop("like", "")).lower()
    base = vars(PRESETS[like]) if like in PRESETS else {}
    missing = [f.name for f in fields(Hardware) if f.default is MISSING and f.name not in values | base]
    unknown = [key for key in values if key not in known]
    if like and not base:
        unknown.append(f"like: {like}")
    if missing or unknown:
        problem = f"has the unknown {some(unknown)}" if unknown else f"lacks {some(missing)}"
        raise ShardwrightError(
            f"{name} {problem}; give {', '.join(known[:7])}, or start from a preset with `like: h100`"
        )
    read: dict[str, Any] = {
        k: str(v) if k in ("device", "name") else quantity(v, f"{k} in {name}") for k, v in values.items()
    }
    read = base | {"name": name} | read
    if read["ranks_per_host"] % 1:
        raise ShardwrightError(f"ranks_per_host in {name} must be a whole number")
    read["ranks_per_host"] = int(read["ranks_per_host"])
    return Hardware(**read)
