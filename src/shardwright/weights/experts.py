"""Experts that a family's checkpoints stack, and that its quantized checkpoints store as a linear layer each.

Llama 4 stacks them as (experts, inputs, outputs). Gemma 4, Granite and Qwen3-VL-MoE hold (experts, outputs, inputs).
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.families.internals import Concatenate, MergeModulelist, WeightConverter
from shardwright.weights import files
from shardwright.weights.files import Box, Readable
from shardwright.weights.keys import Composite

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")


@dataclass(frozen=True, eq=False)
class _Linear:
    stack: Readable
    expert: int
    first: int  # of the stack's outputs
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        outputs = slice(self.first + box[0].start, self.first + box[0].stop)
        out.copy_(files.read(self.stack, (slice(self.expert, self.expert + 1), box[1], outputs))[0].T)


@dataclass(frozen=True, eq=False)
class _Stack(Composite):
    experts: list[list[Readable]]

    @property
    def parts(self) -> list[Readable]:
        return [part for parts in self.experts for part in parts]

    def of(self, other: Callable[[Any], Readable]) -> "_Stack":
        return _Stack([list(map(other, parts)) for parts in self.experts])

    def split(self, whole: Tensor) -> list[Tensor]:
        return [part for matrix in whole.mT for part in matrix.chunk(len(self.experts[0]))]

    @property
    def shape(self) -> torch.Size:
        outputs, inputs = self.experts[0][0].shape
        return torch.Size([len(self.experts), inputs, outputs * len(self.experts[0])])

    @property
    def dtype(self) -> torch.dtype:
        return self.experts[0][0].dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        for matrix, parts in zip(out, self.experts[box[0]], strict=True):
            for index, part in enumerate(parts):
                first = index * part.shape[0]
                start, stop = max(box[2].start, first), min(box[2].stop, first + part.shape[0])
                if start < stop:
                    values = files.read(part, (slice(start - first, stop - first), box[1]))
                    matrix[:, start - box[2].start : stop - box[2].start].copy_(values.T)


def separated(name: str, stacks: dict[str, Readable]) -> dict[str, Readable]:
    """Presents the stacked experts of the module `name` as the weights of one linear layer each."""
    found: dict[str, Readable] = {}
    for leaf, parts in PARTS.items():
        count, inputs, outputs = (stack := stacks[f"{name}.{leaf}"]).shape
        shape = torch.Size([outputs // len(parts), inputs])
        for expert in range(count):
            for index, part in enumerate(parts):
                found[f"{name}.{expert}.{part}.weight"] = _Linear(stack, expert, index * shape[0], shape)
    return found


def stacked(stored: dict[str, Readable]) -> dict[str, Readable]:
    """Replaces each complete set of separate experts' weights by one stacked tensor."""
    found, counts = dict(stored), defaultdict[str, int](int)
    for match in filter(None, map(SEPARATE.fullmatch, stored)):
        counts[match[1]] += 1
    for name, count in counts.items():
        for leaf, parts in PARTS.items():
            keys = [[f"{name}.{expert}.{part}.weight" for part in parts] for expert in range(-(-count // 3))]
            shapes = {stored[key].shape if key in stored else () for some in keys for key in some}
            if [len(shape) for shape in shapes] == [2]:
                found[f"{name}.{leaf}"] = _Stack([[found.pop(key) for key in some] for some in keys])
    return found


def converters() -> list[Any]:
    """Returns the rules that stack separate experts as (experts, outputs, inputs), in transformers' terms."""
    return [
        WeightConverter(
            source_patterns=[f"experts.*.{part}.weight" for part in parts],
            target_patterns=f"experts.{leaf}",
            operations=[MergeModulelist(dim=0), *[Concatenate(dim=1)] * (len(parts) - 1)],
        )
        for leaf, parts in PARTS.items()
    ]


def are_stacked_by(rule: Any) -> bool:
    """Whether one of a family's rules gives the stacked tensors of its experts."""
    return any(re.search(rf"experts\W+({'|'.join(PARTS)})\W*$", pattern) for pattern in rule.target_patterns)
