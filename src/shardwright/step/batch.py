"""A batch as transformers takes it, checked and turned into documents with no padding. All of it is host work."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError, brief
from shardwright.families import classifier
from shardwright.families.vision.images import TYPES, Image, runs
from shardwright.families.vision.splitting import take_images
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel.state import ParallelState

IGNORED = classifier.IGNORED
KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
# transformers' flattening collator adds these, which mark documents as the positions do.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
ROUTES = "routes"  # a column (T, routers, K) of the experts that each token itself must go to
IMAGE = "image"  # a column (T, 2): which of the batch's images each token is of, and which of that one's tokens it is
_OWN_COLUMNS = ("ids", "positions", "targets", "places", "starts", "types")


@dataclass(frozen=True)
class Batch:
    """A batch without its padding. Each array is a column (T, ...), with an entry for each token, row after row.

    Micro-batches, ranks and shared prefixes refer to tokens by their index, so they treat all columns alike.
    """

    shape: tuple[int, int]
    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray  # the label of the next token of the same document, or IGNORED
    places: np.ndarray  # in the flattened (B, L)
    starts: np.ndarray  # true where a document begins
    types: np.ndarray  # 0 for text, and otherwise a value of TYPES
    offsets: np.ndarray  # (B + 1,): each row's first token, and the count of all
    # What an objective reads besides, such as advantages. As with `targets`, an entry is about the next token.
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    images: tuple[Image, ...] = ()  # those of each kind are in the order of their tokens, as the rows were given
    # For a classifier, each document's label, in the order given. Then only the token that is scored has a target.
    labels: np.ndarray | None = None

    @classmethod
    def read(cls, batch: Any, state: ParallelState, columns: Sequence[str] = ()) -> "Batch":
        """Checks a batch as transformers takes it, and drops its padding.

        `columns` names further entries (B, L, ...) of it. Each value stands where its token's label does.
        """
        if isinstance(batch, cls):  # ours, such as the planner's, which it reads once for many dry runs
            return batch
        images, types, text = take_images(state.spec.model, batch) if isinstance(batch, Mapping) else ([], None, batch)
        given = text.get("labels") if state.head.pools and isinstance(text, Mapping) else None
        arrays = _arrays(text if given is None else {**text, "labels": None}, columns)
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
        offsets = np.searchsorted(rows, np.arange(len(ids) + 1))
        more = {name: np.roll(arrays[name][mask != 0], -1, 0) for name in columns}
        types = np.zeros(len(places), np.int8) if types is None else types.ravel()[places]
        found = cls(
            ids.shape, ids.ravel()[places], positions, targets, places, starts, types, offsets, more, (*images,)
        )
        found = found.for_classifier(state.spec.model.config, given) if state.head.pools else found
        found.verify(state)
        return found

    def for_classifier(self, config: Any, labels: Any) -> "Batch":
        """Returns it with a target at the token that each document is scored by, and with the documents' labels."""
        starts, targets = np.flatnonzero(self.starts), np.full_like(self.targets, IGNORED)
        targets[classifier.scored_tokens(self.ids, starts, config)] = 0
        labels = None if labels is None else classifier.checked_labels(labels, len(starts), config)
        return replace(self, targets=targets, labels=labels)

    @classmethod
    def blank(cls, rows: int, length: int) -> "Batch":
        """Returns a batch of full rows of token 0, for dry runs."""
        places, zeros = np.arange(rows * length), np.zeros(rows * length, np.int64)
        positions = places % length
        targets = np.where(positions == length - 1, IGNORED, 0)
        offsets = np.arange(rows + 1) * length
        made = cls((rows, length), zeros, positions, targets, places, positions == 0, zeros, offsets)
        vars(made)["digest"] = b"blank"
        return made

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """Concatenates batches that have the same columns, one's rows after another's."""
        width, rows = max(b.shape[1] for b in batches), np.cumsum([0, *(b.shape[0] for b in batches)]).tolist()
        places = [(b.places // b.shape[1] + rows[i]) * width + b.places % b.shape[1] for i, b in enumerate(batches)]
        offsets = np.append(0, np.concatenate([np.diff(b.offsets) for b in batches]).cumsum())
        images = tuple(image for b in batches for image in b.images)
        made = _mapped(lambda *parts: np.concatenate(parts), *batches)
        if made.labels is not None:
            made = replace(made, labels=np.concatenate([b.labels for b in batches if b.labels is not None]))
        return replace(made, shape=(rows[-1], width), places=np.concatenate(places), offsets=offsets, images=images)

    def reordered(self, rows: list[int]) -> "Batch":
        """Returns the batch with its rows in this order. `places` still says where each token was given."""
        taken = np.concatenate([np.arange(self.offsets[row], self.offsets[row + 1]) for row in rows])
        offsets = np.append(0, np.diff(self.offsets)[rows].cumsum())
        return replace(_mapped(lambda column: column[taken], self), offsets=offsets)

    @cached_property
    def label_places(self) -> np.ndarray:
        """Where each token's target stands in the flattened (B, L)."""
        return np.roll(self.places, -1)

    def with_images_placed(self, counts: Sequence[int]) -> "Batch":
        """Returns it with the column IMAGE, given each image's count of tokens. Its rows must be as they were given."""
        column = np.zeros((len(self.ids), 2), np.int64)
        for kind, number in TYPES.items():
            tokens = np.flatnonzero(self.types == number)
            sizes = np.array([n * (image.kind == kind) for n, image in zip(counts, self.images, strict=True)], np.int64)
            if sizes.sum() != len(tokens):
                raise ShardwrightError(
                    f"the batch's {kind}s have {sizes.sum():,} tokens, and its rows have {len(tokens):,} placeholders "
                    "for them; give the processor each row's own, and do not truncate the rows"
                )
            image = np.repeat(np.arange(len(sizes)), sizes)
            column[tokens] = np.stack([image, np.arange(len(image)) - (sizes.cumsum() - sizes)[image]], 1)
            is_cut = (np.diff(self.documents[tokens]) != 0) & (np.diff(image) == 0)
            if is_cut.any() and (np.count_nonzero(sizes) > 1 or self.images[image[0]].grids):
                row = self.places[tokens[is_cut.argmax()]] // self.shape[1]
                raise ShardwrightError(
                    f"a document of row {row} ends within one of its {kind}s; give each row its own, in order"
                )
        return replace(self, columns={**self.columns, IMAGE: column})

    @cached_property
    def image_keys(self) -> np.ndarray:
        """For each token of an image, a hash of all the features that adjoin it, which it may see. For text, 0."""
        keys, own = np.zeros_like(self.ids), np.array([image.key for image in self.images], np.int64)
        for run in runs(self.types, np.flatnonzero(self.starts)) if self.images else ():
            image, row = self.columns[IMAGE][run.start : run.stop].T
            keys[run.start : run.stop] = int.from_bytes(_hash({"images": own[image], "rows": row}), signed=True)
        return keys

    @cached_property
    def documents(self) -> np.ndarray:
        """For each token, the index of its document, counted in the order in which they were given."""
        return self.places[self.starts].argsort().argsort()[self.starts.cumsum() - 1]

    def verify(self, state: ParallelState) -> None:
        """Refuses tokens, labels and positions that the model does not have."""
        labels, ids = self.targets[self.targets != IGNORED], self.ids[self.types == 0] if self.images else self.ids
        for name, values, limit in (("input_ids", ids, state.embedded), ("labels", labels, state.head.outputs)):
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
        """The largest position of any token."""
        return int(self.positions.max(initial=0))

    @cached_property
    def labelled(self) -> int:
        """How many tokens have a target, or how many documents a label."""
        if self.labels is not None and self.labels.ndim == 1:
            return int((self.labels != IGNORED).sum())
        return int((self.targets != IGNORED).sum())

    @cached_property
    def digest(self) -> bytes:
        """A hash of the tokens, the columns and the images, by which ranks tell that they have the same batch."""
        own = {f"{name} {self.shape}": getattr(self, name) for name in _OWN_COLUMNS}
        own |= {} if self.labels is None else {"labels": self.labels}
        return _hash(own | dict(self.columns) | {"": np.array([image.key for image in self.images], np.int64)})

    def tokens_of(self, rows: range) -> range:
        """Returns the indices of these rows' tokens."""
        return range(self.offsets[rows.start], self.offsets[rows.stop])

    def lengths(self, tokens: range) -> list[int]:
        """Returns the lengths of the documents that make up these tokens."""
        return np.diff(np.flatnonzero(self.starts[tokens.start : tokens.stop]), append=len(tokens)).tolist()


def _mapped(change: Callable[..., np.ndarray], *batches: Batch) -> Batch:
    """The first batch, with each column replaced by `change` of that column of all the batches."""
    own: dict[str, Any] = {name: change(*(getattr(b, name) for b in batches)) for name in _OWN_COLUMNS}
    columns = {name: change(*(b.columns[name] for b in batches)) for name in batches[0].columns}
    return replace(batches[0], **own, columns=columns)


def _hash(arrays: Mapping[str, Any]) -> bytes:
    hashed = hashlib.blake2b(repr(sorted(arrays)).encode(), digest_size=8)
    for name in sorted(arrays):
        hashed.update(np.ascontiguousarray(arrays[name]).data)
    return hashed.digest()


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


def _arrays(batch: Any, columns: Sequence[str]) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise ShardwrightError(
            "a batch is a dict with input_ids, and optionally labels, attention_mask and position_ids"
        )
    keys = *KEYS, *columns
    if unknown := [key for key, value in batch.items() if key not in keys + BOUNDARIES and value is not None]:
        raise ShardwrightError(f"the batch has {unknown[0]!r}, which would be ignored; keep only {', '.join(keys)}")
    arrays: dict[str, np.ndarray] = {}
    for key in (key for key in (*keys, "seq_idx") if key in columns or batch.get(key) is not None):
        try:
            value = torch.as_tensor(batch.get(key)).detach()
        except (ValueError, TypeError, RuntimeError) as error:
            raise ShardwrightError(
                f"{key} is not a table of numbers ({brief(error)}); pad its rows to one length"
            ) from None
        shape = arrays["input_ids"].shape if arrays else tuple(value.shape)
        if key in ("position_ids", "seq_idx") and value.shape in (shape[1:], (1, *shape[1:])):
            value = value.expand(shape)
        if len(shape) != 2 or (value.shape[:2] if key in columns else value.shape) != shape or not value.numel():
            wanted = f"that of input_ids, {list(shape)}" if arrays else "(rows, length), and not empty"
            raise ShardwrightError(f"{key} has shape {list(value.shape)}; it must be {wanted}")
        is_real = value.is_floating_point()
        if is_real and key not in columns and (key != "attention_mask" or (value != value.round()).any()):
            raise ShardwrightError(f"{key} has type {value.dtype}; it must hold whole numbers")
        arrays[key] = value.to("cpu", wide(value.dtype) if is_real and key in columns else torch.int64).numpy()
    return arrays
