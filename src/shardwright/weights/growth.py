"""Resizes a checkpoint's embedding and head as they are read: new tokens get rows, or spare rows are cut off."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwright.weights import files
from shardwright.weights.files import Box, Readable


@dataclass(frozen=True)
class Growth:
    """A change in the size of a model's vocabulary."""

    stored: int  # tokens that the checkpoint has rows for
    pieces: dict[int, list[int]]  # each new token, and the old ones that spelled it

    def apply(self, model: nn.Module, tensors: dict[str, Readable]) -> None:
        """Resizes the embedding, the head, and whatever else had a row for each token and now has another count."""
        ends = (model.get_input_embeddings(), model.get_output_embeddings())  # type: ignore[operator]
        own = {p for module in ends if module is not None for p in module.parameters()}
        for name, like in model.state_dict(keep_vars=True).items():
            source = tensors.get(name)
            if source is not None and source.shape[:1] == (self.stored,) and (like in own or len(like) != self.stored):
                tensors[name] = Grown(source, self.pieces, torch.Size([len(like), *source.shape[1:]]), source.dtype)


@dataclass(frozen=True)
class Grown:
    """A table with another number of rows. A new token's row is the mean of the rows of the tokens that spelled it.

    So it means something from the start, and does not depend on the layout.
    """

    source: Readable
    pieces: dict[int, list[int]]
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        rows, *rest = box
        old = slice(rows.start, max(rows.start, min(rows.stop, self.source.shape[0])))
        if old.stop > old.start:
            self.source.read_into(out[: old.stop - old.start], (old, *rest))
        out[old.stop - old.start :] = 0
        for token in (token for token in self.pieces if rows.start <= token < rows.stop):
            parts = [files.read(self.source, (slice(piece, piece + 1), *rest)) for piece in self.pieces[token]]
            out[token - rows.start].copy_(torch.cat(parts).float().mean(0).to(self.dtype))
