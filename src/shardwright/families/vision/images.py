"""An image as the towers take it, and a document that has some."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

TYPES = {"image": 1, "video": 2}  # of a token, as processors number them. Text is 0
IMAGES = "shardwright_images"  # in a batch that we collate: its images, and the type of each token
Inputs = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Image:
    """What a tower encodes in one call: an image, one tile of an image, or a video.

    Its features take the place of the next tokens of its type.
    """

    kind: str  # a key of TYPES
    key: int  # a hash of its content
    cost: int  # its count of values
    inputs: Callable[[], Inputs]  # as the processor gives them. Only the rank that encodes it asks
    grids: Mapping[str, Tensor] = field(default_factory=dict)  # those of them that decide its tokens' positions
    with_next: Callable[[], Inputs] | None = None  # where we cut a batch's tensors: it and the next one, uncut
    marks_more: bool = False  # its processor gives the type of an image to other tokens than its placeholders


class Illustrated(np.ndarray):
    """A document's tokens, with its images. An array that is computed from it has none; `like` gives them back."""

    images: tuple[Image, ...] = ()
    types: np.ndarray  # of each token

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce__(self) -> Any:
        return illustrated, (self.view(np.ndarray), self.images, types_of(self))


def illustrated(tokens: np.ndarray, images: Sequence[Image], types: np.ndarray) -> np.ndarray:
    """Returns a document of these tokens and images."""
    if not images:
        return tokens
    made = tokens.view(Illustrated)
    made.images, made.types = tuple(images), types
    return made


def images_of(document: np.ndarray) -> tuple[Image, ...]:
    """Returns a document's images, in order."""
    return getattr(document, "images", ())


def types_of(document: np.ndarray) -> np.ndarray:
    """Returns the type of each of a document's tokens."""
    return document.types if isinstance(document, Illustrated) and document.images else np.zeros(len(document), np.int8)


def like(document: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns `tokens` with the images of a document, which they must have in the same places."""
    if not (images := images_of(document)):
        return tokens
    types = types_of(document)[: len(tokens)]
    return illustrated(tokens, images, np.pad(types, (0, len(tokens) - len(types))))


def content(document: np.ndarray) -> bytes:
    """Returns bytes that differ wherever two documents do, also if only in their images."""
    return document.tobytes() + np.array([image.key for image in images_of(document)], "<i8").tobytes()


def runs(types: np.ndarray, borders: Sequence[int] | np.ndarray = ()) -> list[range]:
    """Returns each stretch of adjoining tokens of images. None goes across one of the `borders`."""
    seen = np.flatnonzero(types)
    begins = (np.diff(seen, prepend=-2) > 1) | np.isin(seen, borders)
    return list(map(range, seen[begins].tolist(), (seen[np.roll(begins, -1)] + 1).tolist()))
