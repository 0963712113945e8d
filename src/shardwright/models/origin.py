"""Where a model came from, which decides how `save` writes it back."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardwright.families.classifier import score_layer
from shardwright.models.card import Card
from shardwright.models.fingerprint import Fingerprint
from shardwright.models.outputs import Outputs
from shardwright.weights import hub
from shardwright.weights.files import Readable
from shardwright.weights.quantized.scheme import Scheme

ORIGIN = "_shardwright_origin"


@dataclass
class Origin:
    """What a save needs to know of the source: its folder, its keys and types, and the tensors that we never held."""

    folder: Path | None
    dtypes: dict[str, torch.dtype]
    keys: dict[str, str] = field(default_factory=dict)
    carried: dict[str, Readable] = field(default_factory=dict)  # towers, and all else that no module has
    tokenizer: Any = None  # in place of the folder's
    name: str = ""
    fingerprint: Fingerprint = field(default_factory=Fingerprint)  # of the weights under its adapters, if it has any
    packed: str | None = None  # the format that those were rounded to
    overrides: dict[str, Any] = field(default_factory=dict)  # of the folder's config
    compute: torch.dtype | None = None  # the type in which its forward sees the weights, if that is known
    sources: dict[str, Readable] = field(default_factory=dict)  # tensors as they were read, at least on rank 0
    scheme: Scheme | None = None  # if it is saved quantized: `sources` are then those weights, and `carried` has them
    card: Card | None = None  # of the model that is saved, if a job has made it

    @classmethod
    def of(cls, model: Any) -> "Origin":
        """Returns the origin that loading left on a model. Of a model that someone else loaded, it finds the folder."""
        return getattr(model, ORIGIN, None) or cls(hub.locate_cached(model.config.name_or_path), {})

    def base(self, model: Any, saved: Collection[str]) -> dict[str, Any]:
        """Describes the base of a model's adapter that holds the tensors `saved`."""
        weights = self.fingerprint.without(saved).record()
        outputs = {} if score_layer(model) is None else {"outputs": Outputs.of(model.config).record()}
        return {"name": self.name, **weights, "packed": self.packed, "overrides": self.overrides} | outputs
