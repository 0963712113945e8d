"""What a config says of its checkpoint's quantization."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import ShardwrightError
from shardwright.formats.encoding import Encoding

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "modelopt", "mxfp4", "compressed-tensors", "gptq", "awq", "bitsandbytes")
COMPRESSED = (
    "dense int-quantized float-quantized naive-quantized pack-quantized mixed-precision mxfp8-quantized".split()
)
COMPRESSED += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized"]
MODELOPT = "hf_quant_config.json"
KNOWN = "FP8, MXFP4, NVFP4, compressed-tensors, GPTQ, AWQ and bitsandbytes"


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's `quantization_config`, which is empty if it has none.

    The tensors' shapes tell most of a format, and this settles what they leave open.
    """

    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def taken_from(cls, config: Any) -> "Scheme":
        """Removes the quantization config from a model's config, which then describes the dequantized model."""
        names, parts = ("quantization_config", "compression_config"), (config, config.get_text_config())
        found: Any = next(filter(None, [vars(part).pop(name, None) for part in parts for name in names]), {})
        found = found.to_dict() if hasattr(found, "to_dict") else found
        return cls(found if isinstance(found, dict) else {"quant_method": repr(found)})

    @classmethod
    def in_folder(cls, folder: Path) -> "Scheme":
        """Reads the quantization config from config.json, or from ModelOpt's own file."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return cls(dict(json.loads((folder / "config.json").read_bytes())["quantization_config"]))
        with suppress(OSError, ValueError, KeyError, TypeError):
            return cls({"quant_method": "modelopt"} | json.loads((folder / MODELOPT).read_bytes())["quantization"])
        return cls()

    def __bool__(self) -> bool:
        return bool(self.config)

    @property
    def method(self) -> str:
        if self.config.get("load_in_4bit") or self.config.get("load_in_8bit"):
            return "bitsandbytes"
        method = self.config.get("quant_method") or ""
        return str(getattr(method, "value", method)).lower()

    @property
    def format(self) -> str:
        keys = {"gptq": ("checkpoint_format", "format"), "awq": ("version", "format")}.get(self.method, ("format",))
        return next((str(self.config[key]).lower() for key in keys if self.config.get(key)), "")

    def __str__(self) -> str:
        return (self.method or "an unnamed method") + (f" ({self.format})" if self.format else "")

    def groups(self) -> Iterator[dict[str, Any]]:
        """Yields compressed-tensors' `config_groups`."""
        groups = self.config.get("config_groups")
        return (group for group in (groups.values() if isinstance(groups, dict) else ()) if isinstance(group, dict))

    def of_weights(self, key: str) -> list[Any]:
        """Returns the values that compressed-tensors' groups give one argument of their weights."""
        arguments = (group["weights"] for group in self.groups() if isinstance(group.get("weights"), dict))
        return [value for found in arguments if (value := found.get(key))]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that one scale may cover."""
        sizes: list[Any] = [self.config.get("weight_block_size"), *self.of_weights("block_structure")]
        sizes += [(1, size) for size in (self.config.get("group_size"), *self.of_weights("group_size"))]
        found = []
        for size in sizes:
            with suppress(TypeError, ValueError):
                rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
                if rows > 0 and columns > 0:
                    found.append((rows, columns))
        return found

    @property
    def rounds_activations(self) -> bool:
        inputs = any(group.get("input_activations") for group in self.groups())
        return inputs or "fp8" in self.method or bool(self.config.get("kv_cache_scheme"))

    def declared_type(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the type for config.json. compressed-tensors decodes 4-bit floats to bfloat16, and to no other."""
        formats = [self.format, *(str(group.get("format")) for group in self.groups())]
        is_fp4 = any(name.endswith("fp4-pack-quantized") for name in formats)
        return torch.bfloat16 if is_fp4 and not self.config.get("dequantize") else dtype

    def likely_encoding(self, name: str, columns: int, is_experts: bool) -> Encoding | None:
        """Predicts a weight's encoding without its tensors, for a plan. Returns None if it will be held decoded."""
        keys = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
        for pattern in (str(pattern) for key in keys for pattern in self.config.get(key) or ()):
            with suppress(re.error):
                if re.match(pattern[3:], name) if pattern[:3] == "re:" else fnmatch(f".{name}", f"*.{pattern}.*"):
                    return None
        is_scattered = self.config.get("desc_act") or {"group", "dynamic"} & set(map(str, self.of_weights("actorder")))
        stays_plain = (
            is_scattered or self.method in ("bitsandbytes", "fbgemm_fp8") if is_experts else self.method == "mxfp4"
        )
        if stays_plain:
            return None
        is_narrow = self.config.get("load_in_4bit") or "fp4" in f"{self.method} {self.config.get('quant_algo')}".lower()
        bits = max(self.of_weights("num_bits") or [self.config.get("bits") or (4 if is_narrow else 8)])
        group = min((size for _, size in self.blocks), default=32 if is_narrow else columns)
        scale = torch.uint8 if group < 32 or self.method == "mxfp4" else torch.float32
        return Encoding("int4" if bits <= 4 else "int8", columns, min(group, columns), scale)

    def verify(self, name: str) -> None:
        """Refuses a method or a storage that we cannot decode."""
        formats = {"compressed-tensors": COMPRESSED, "gptq": ["gptq", "gptq_v2"], "awq": ["gemm"]}.get(self.method)
        sparsity, reason = self.config.get("sparsity_config"), None
        if self and self.method not in METHODS:
            reason = f"we read only {KNOWN}"
        elif formats and self.format and self.format not in formats:
            reason = f"of that we read only {', '.join(formats)}"
        elif self.config.get("transform_config"):
            reason = "its weights are rotated, which the model's own code does not undo"
        elif isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
            reason = "its weights are stored sparse"
        if reason:
            raise ShardwrightError(f"{name} is quantized by {self}, and {reason}; use the unquantized model")
