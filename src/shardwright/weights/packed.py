"""The `pack-quantized` format of compressed-tensors, read as the weights that it stands for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.weights import files
from shardwright.weights.files import Box, Readable
from shardwright.weights.formats import IntFormat


@dataclass(frozen=True)
class Quantized:
    """weight = (codes - zeros) * scales, with one scale and zero for each group of a row's columns."""

    codes: Tensor  # int8
    scales: Tensor
    zeros: Tensor | None  # int8; None if symmetric
    format: IntFormat

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self.format.decode(self.codes, self.scales, self.zeros).to(dtype)

    def tensors(self, key: str) -> dict[str, Tensor]:
        """What stands in a checkpoint in place of the weight `key`."""
        stored = {"packed": self.format.pack(self.codes), "scale": self.scales, "shape": torch.tensor(self.codes.shape)}
        if self.zeros is not None:
            stored["zero_point"] = self.format.pack(self.zeros, dim=0)
        return {f"{key}_{suffix}": tensor.cpu() for suffix, tensor in stored.items()}


@dataclass(frozen=True)
class Packed:
    words: Readable
    scales: Readable
    zeros: Readable | None
    shape: torch.Size
    format: IntFormat
    dtype: torch.dtype = torch.float32  # in which the product is exact

    def read_into(self, out: Tensor, box: Box) -> None:
        zeros = None if self.zeros is None else self.format.unpack(files.read(self.zeros).T).T
        for rows, _ in files.slabs(self.shape, 4, box[0]):
            words, scales = (files.read(x, (rows, slice(0, x.shape[1]))) for x in (self.words, self.scales))
            slab = self.format.decode(
                self.format.unpack(words)[:, : self.shape[1]], scales, None if zeros is None else zeros[rows]
            )
            out[rows.start - box[0].start : rows.stop - box[0].start].copy_(slab[:, box[1]])


def verify_readable(name: str, config: dict[str, Any]) -> None:
    groups = (config.get("config_groups") or {}).values()
    plain = all(
        IntFormat.of(weights := group.get("weights") or {})
        and weights.get("strategy") in ("group", "channel")
        and weights.get("actorder") not in ("group", "dynamic", True)
        and not (group.get("input_activations") or group.get("output_activations"))
        for group in groups
    )
    if (
        config.get("format") != "pack-quantized"
        or not plain
        or config.get("transform_config")
        or config.get("kv_cache_scheme")
    ):
        raise ShardwrightError(
            f"{name} is quantized as {config.get('quant_method')} ({config.get('format', 'no format')}), "
            "and we read only "
            "weight-only pack-quantized in 4 or 8 bits; use the unquantized model"
        )


def unpack(stored: dict[str, Readable]) -> dict[str, Readable]:
    """Replaces the tensors of each packed weight by one that dequantizes as it is read."""
    found = dict(stored)
    for key in (name.removesuffix("_packed") for name in stored if name.endswith("weight_packed")):
        if f"{key}_scale" not in found or f"{key}_shape" not in found:
            raise ShardwrightError(f"the checkpoint has {key}_packed without its scale and shape; fetch it again")
        words, shape = found.pop(f"{key}_packed"), torch.Size(files.read(found.pop(f"{key}_shape")).tolist())
        bits = 4 if words.shape[1] == -(-shape[1] // 8) else 8
        zeros = found.pop(f"{key}_zero_point", None)
        found[key] = Packed(words, found.pop(f"{key}_scale"), zeros, shape, IntFormat(bits, zeros is None))
    return found
