"""A batch as transformers takes it, checked and turned into documents with no padding. All of it is host work."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError, brief
from shardwright.families import towers
from shardwright.parallel.state import ParallelState

IGNORED = -100
KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
# transformers' flattening collator adds these, which mark documents as the positions do.
BORDERS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True)
class Batch:
    """The arrays have one entry for each real token, row after row."""

    shape: tuple[int, int]
    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray  # the label of the next token of the same document, or IGNORED
    places: np.ndarray  # in the flattened (B, L)
    starts: np.ndarray  # true where a document begins
    borders: np.ndarray  # each row's first token, and the count of all

    @classmethod
    def read(cls, batch: Any, state: ParallelState) -> "Batch":
        if isinstance(batch, cls):  # ours, such as the planner's, which it reads once for many rehearsals
            return batch
        arrays = _arrays(_text_of(batch, state) if isinstance(batch, Mapping) else batch)
        ids = arrays["input_ids"]
        mask = arrays.get("attention_mask", np.ones_like(ids))
        if ((mask != 0) & (mask != 1)).any():
            raise ShardwrightError(
                "attention_mask holds more than 0 and 1; mark packed documents with position_ids instead"
            )
        places = np.flatnonzero(mask)
        positions = arrays["position_ids"].ravel()[places] if "position_ids" in arrays else places
        rows = places // ids.shape[1]
        starts = (np.diff(rows, prepend=-1) != 0) | (np.diff(positions, prepend=0) <= 0)
        if "seq_idx" in arrays:
            starts |= np.diff(arrays["seq_idx"].ravel()[places], prepend=0) != 0
        for key in ("cu_seq_lens_q", "cu_seq_lens_k"):
            if batch.get(key) is not None:
                starts[_document_starts(key, batch[key], places, mask.size)] = True
        if "position_ids" not in arrays:
            positions = np.arange(len(places)) - np.flatnonzero(starts)[starts.cumsum() - 1]
        targets = np.roll(arrays.get("labels", ids).ravel()[places], -1)
        targets[np.roll(starts, -1)] = IGNORED
        borders = np.searchsorted(rows, np.arange(len(ids) + 1))
        found = cls(ids.shape, ids.ravel()[places], positions, targets, places, starts, borders)
        found.verify(state)
        return found

    @classmethod
    def blank(cls, rows: int, length: int) -> "Batch":
        """Full rows of one token."""
        places, zeros = np.arange(rows * length), np.zeros(rows * length, np.int64)
        positions = places % length
        targets = np.where(positions == length - 1, IGNORED, 0)
        made = cls((rows, length), zeros, positions, targets, places, positions == 0, np.arange(rows + 1) * length)
        vars(made)["digest"] = b"blank"
        return made

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """One's rows after another's."""
        width, rows = max(b.shape[1] for b in batches), np.cumsum([0, *(b.shape[0] for b in batches)]).tolist()
        columns = [
            (b.ids, b.positions, b.targets, (b.places // b.shape[1] + row) * width + b.places % b.shape[1], b.starts)
            for b, row in zip(batches, rows, strict=False)
        ]
        ids, positions, targets, places, starts = map(np.concatenate, zip(*columns, strict=True))
        borders = np.append(0, np.concatenate([np.diff(b.borders) for b in batches]).cumsum())
        return cls((rows[-1], width), ids, positions, targets, places, starts, borders)

    def reordered(self, rows: list[int]) -> "Batch":
        """`places` still says where each token was given."""
        taken = np.concatenate([np.arange(self.borders[row], self.borders[row + 1]) for row in rows])
        ids, positions, targets, places, starts = (
            x[taken] for x in (self.ids, self.positions, self.targets, self.places, self.starts)
        )
        borders = np.append(0, np.diff(self.borders)[rows].cumsum())
        return Batch(self.shape, ids, positions, targets, places, starts, borders)

    @cached_property
    def documents(self) -> np.ndarray:
        """Each token's, counted in the order in which they were given."""
        return self.places[self.starts].argsort().argsort()[self.starts.cumsum() - 1]

    def verify(self, state: ParallelState) -> None:
        labels = self.targets[self.targets != IGNORED]
        for name, values, limit in (("input_ids", self.ids, state.embedded), ("labels", labels, state.vocabulary)):
            if (outside := values[(values < 0) | (values >= limit)]).size:
                raise ShardwrightError(
                    f"{name} holds {outside[0]}, outside the model's {limit} tokens; use this model's tokenizer, "
                    f"and {IGNORED} for a label to ignore"
                )
        if (self.positions < 0).any():
            raise ShardwrightError("position_ids is negative at a real token; count from 0, or mask that token")
        if (most := state.spec.position_limit) is not None and self.max_position >= most:
            raise ShardwrightError(
                f"{state.spec.family} has {most} positions, and the batch needs {self.max_position + 1}; "
                "use shorter rows"
            )

    @cached_property
    def max_position(self) -> int:
        return int(self.positions.max(initial=0))

    @cached_property
    def labelled(self) -> int:
        return int((self.targets != IGNORED).sum())

    @cached_property
    def digest(self) -> bytes:
        hashed = hashlib.blake2b(repr(self.shape).encode(), digest_size=8)
        for array in (self.ids, self.positions, self.targets, self.places):
            hashed.update(np.ascontiguousarray(array).data)
        return hashed.digest()

    def tokens_of(self, rows: range) -> range:
        return range(self.borders[rows.start], self.borders[rows.stop])

    def lengths(self, tokens: range) -> list[int]:
        return np.diff(np.flatnonzero(self.starts[tokens.start : tokens.stop]), append=len(tokens)).tolist()


def _document_starts(key: str, given: Any, places: np.ndarray, slots: int) -> np.ndarray:
    """Among the real tokens, from running totals that count those, or every slot of the batch."""
    try:
        totals = torch.as_tensor(given).to("cpu", torch.int64).flatten().numpy()
    except (ValueError, TypeError, RuntimeError):
        totals = np.zeros(0, np.int64)
    if not totals.size or totals[0] or (np.diff(totals) < 0).any() or totals[-1] not in (len(places), slots):
        raise ShardwrightError(f"{key} must rise from 0 to the batch's {len(places)} tokens; mend it, or leave it out")
    starts = totals if totals[-1] == len(places) else np.searchsorted(places, totals)
    return starts[starts < len(places)]


def _text_of(batch: Mapping[str, Any], state: ParallelState) -> dict[str, Any]:
    """A processor gives each token a type, which for text is zero and changes nothing."""
    towers.verify_text(batch)
    types = ("token_type_ids", "mm_token_type_ids") if state.spec.config is not state.spec.model.config else ()
    return {key: x for key, x in batch.items() if key not in types or (x is not None and torch.as_tensor(x).any())}


def _arrays(batch: Any) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise ShardwrightError(
            "a batch is a dict with input_ids, and optionally labels, attention_mask and position_ids"
        )
    if unknown := [key for key, value in batch.items() if key not in KEYS + BORDERS and value is not None]:
        raise ShardwrightError(f"the batch has {unknown[0]!r}, which would be ignored; keep only {', '.join(KEYS)}")
    arrays: dict[str, np.ndarray] = {}
    for key in (key for key in (*KEYS, "seq_idx") if batch.get(key) is not None):
        try:
            value = torch.as_tensor(batch[key]).detach()
        except (ValueError, TypeError, RuntimeError) as error:
            raise ShardwrightError(
                f"{key} is not a table of numbers ({brief(error)}); pad its rows to one length"
            ) from None
        shape = arrays["input_ids"].shape if arrays else tuple(value.shape)
        if key in ("position_ids", "seq_idx") and value.shape in (shape[1:], (1, *shape[1:])):
            value = value.expand(shape)
        if value.ndim != 2 or value.shape != shape or not value.numel():
            wanted = f"that of input_ids, {list(shape)}" if arrays else "(rows, length), and not empty"
            raise ShardwrightError(f"{key} has shape {list(value.shape)}; it must be {wanted}")
        if value.is_floating_point() and (key != "attention_mask" or (value != value.round()).any()):
            raise ShardwrightError(f"{key} has type {value.dtype}; it must hold whole numbers")
        arrays[key] = value.to("cpu", torch.int64).numpy()
    return arrays
