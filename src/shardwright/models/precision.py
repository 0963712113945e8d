"""Chooses each saved tensor's type, and rounds to it so that the saved model is the one that was trained."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.families import internals, peft
from shardwright.formats import stochastic
from shardwright.models.origin import Origin
from shardwright.weights import files


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the second type is one of the first."""
    return wide == narrow or not narrow.is_floating_point or wide.itemsize > narrow.itemsize


@dataclass(frozen=True)
class Precision:
    """Chooses the saved type of each tensor, and how it is rounded to that.

    Names are those of the model's state dict. `held` is the type that a tensor has in memory.
    """

    model: Any
    origin: Origin
    asked: torch.dtype | None  # by default each tensor gets its source's type

    def dtype(self, name: str, held: torch.dtype) -> torch.dtype:
        """Returns a tensor's saved type. A LoRA factor has no source, and by default stays as it is held."""
        asked = self.asked if held.is_floating_point else None
        return asked or self.origin.dtypes.get(peft.replaced_name(name) or "", held)

    def is_cast(self, name: str, held: torch.dtype) -> bool:
        """Whether `convert` would only round to the nearest value, which each rank can do to its own shard."""
        return not self._lost_digits(name, held) and self._nearest_is_right(name, held)

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        """Gives a whole tensor on the host its saved type."""
        dtype = self.dtype(name, tensor.dtype)
        if (source := self.unchanged_source(name, tensor)) is not None:
            return source.to(dtype)
        if self._nearest_is_right(name, tensor.dtype):
            return tensor.to(dtype)
        return stochastic.rounded(tensor, dtype, peft.replaced_name(name) or name)

    def unchanged_source(self, name: str, tensor: Tensor) -> Tensor | None:
        """Returns the source's own tensor, if it has more digits than we hold or save, and ours is unchanged."""
        source = self.origin.sources.get(peft.replaced_name(name) or "")
        if source is None or source.shape != tensor.shape or not self._lost_digits(name, tensor.dtype):
            return None
        original = files.read(source)
        return original if torch.equal(original.to(tensor.dtype), tensor.cpu()) else None

    def _lost_digits(self, name: str, held: torch.dtype) -> bool:
        source = self.origin.dtypes.get(peft.replaced_name(name) or "")
        return source is not None and not (holds(held, source) and holds(self.dtype(name, held), source))

    def _nearest_is_right(self, name: str, held: torch.dtype) -> bool:
        """A forward in bfloat16 has seen the nearest bfloat16 value, so that is the one that was trained and scored."""
        dtype = self.dtype(name, held)
        if self.origin.scheme:  # its forward has seen the nearest value of the saved type
            return True
        return holds(dtype, held) or (dtype == self.origin.compute and not internals.needs_float32(self.model, name))
