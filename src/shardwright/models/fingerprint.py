"""Recognizes the base model of an adapter by its weights, whatever type they are loaded in."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from shardwright.families import peft
from shardwright.families.spec import ModelSpec
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage
from shardwright.weights import files
from shardwright.weights.files import Box, Readable


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a model's weights, by which an adapter recognizes its base.

    Training changes every row of a block's matrices, so one row of each is enough. All else is hashed whole.
    """

    blocks: str | None = None  # one hash of those rows
    others: dict[str, str] = field(default_factory=dict)  # by name: the embedding, the head, norms, biases and buffers

    @classmethod
    def of(cls, model: nn.Module, tensors: Mapping[str, Readable]) -> "Fingerprint":
        """Hashes `tensors`, which rank 0 has under the model's names. All ranks call it."""
        inside = tuple(f"{name}." for name in ModelSpec.of(model).blocks)
        own = [name for name in model.state_dict() if not peft.adapter_of(name)]
        matrices = [n for n, p in model.named_parameters() if n.startswith(inside) and p.ndim > 1 and n in own]

        def compute() -> Fingerprint:
            sources = [tensors[name] for name in matrices if tensors[name].shape.numel()]
            rows = _hash((source, next(files.slabs(source.shape, 1, size=1))) for source in sources)
            rest = {name: tensors[name] for name in own if name not in matrices and name in tensors}
            distinct = {id(source): source for source in rest.values()}  # a tied tensor is read once
            whole = {key: _hash((x, box) for box in files.slabs(x.shape, 4))[:16] for key, x in distinct.items()}
            return cls(rows, {peft.plain_name(name): whole[id(source)] for name, source in rest.items()})

        return control.from_first("sw.load", compute)

    @classmethod
    def stored(cls, base: Mapping[str, Any]) -> "Fingerprint":
        """Reads what `record` wrote."""
        return cls(base.get("fingerprint"), base.get("digests") or {})

    def record(self) -> dict[str, Any]:
        """Returns the hashes as JSON values."""
        return {"fingerprint": self.blocks, "digests": self.others}

    def without(self, saved: Collection[str]) -> "Fingerprint":
        """Leaves out the tensors that an adapter replaces, and those that are tied to them."""
        names = {peft.replaced_name(name) for name in saved}
        tied = {self.others.get(peft.plain_name(name)) for name in saved if not peft.adapter_of(name)}
        return replace(self, others={n: x for n, x in self.others.items() if n not in names and x not in tied})

    def contradicts(self, other: "Fingerprint") -> bool:
        """Whether the two differ in anything that both cover."""
        if self.blocks and other.blocks and self.blocks != other.blocks:
            return True
        return any(other.others.get(name, digest) != digest for name, digest in self.others.items())


def _hash(parts: Iterable[tuple[Readable, Box]]) -> str:
    hashed = hashlib.sha256()
    for source, box in parts:
        if (values := files.read(source, box)).numel():
            hashed.update(usage.as_bytes(values.bfloat16()))
    return hashed.hexdigest()
