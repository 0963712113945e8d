"""Turns images into tokens and tensors, by the model's own processor.

Each image goes through it alone, once to find its tokens and again on the rank that encodes it. No pixels are stored.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwright.errors import Interrupted, ShardwrightError, brief
from shardwright.families import internals
from shardwright.families.vision.images import Image, Inputs
from shardwright.families.vision.interface import TYPE_NAMES

OF_TEXT = ("input_ids", "attention_mask", *TYPE_NAMES)
GRID_VALUES = 64  # at most, in an input that describes an image's shape
_loading = threading.Lock()  # threads read images, and loading patches transformers


@cache
def _processor(folder: Path, trust_remote_code: bool, identity: str) -> Any:
    try:
        found = internals.processor_without_video(folder, trust_remote_code)
        if getattr(found, "image_processor", None) is None:
            raise OSError("it has no preprocessor_config.json")
    except Exception as error:  # its parts have no common base for their errors
        raise ShardwrightError(
            f"images need the processor of the model in {folder}, which does not load ({brief(error)}); add its files, "
            "or install what it needs"
        ) from None
    return found


@dataclass(frozen=True)
class Processing:
    """All that decides what a model makes of an image."""

    folder: Path
    trust_remote_code: bool
    identity: str  # of the processor's files
    placeholder: int
    max_pixels: int | None = None
    fetch: bool = False

    @property
    def processor(self) -> Any:
        with _loading:
            return _processor(self.folder, self.trust_remote_code, self.identity)

    def run(self, text: str, sources: Sequence[Path | bytes]) -> Inputs:
        """Returns what the processor gives for one row."""
        from shardwright.data.images import files  # which imports Pillow and its kin, that text does not need

        names = (f"the image {x}" if isinstance(x, Path) else "an image" for x in sources)
        images = [
            files.decoded(files.contents(x), name, self.max_pixels) for x, name in zip(sources, names, strict=True)
        ]
        processor = self.processor
        try:
            made = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
            return {name: torch.as_tensor(x) for name, x in made.items()}
        except Exception as error:  # a family's own code, on the user's image
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images[:3])
            raise ShardwrightError(f"the processor rejects an image of {sizes} ({brief(error)}); replace it") from None

    def key(self, data: bytes) -> int:
        """Returns a hash of an image's file, and of how it is scaled."""
        return int.from_bytes(hashlib.sha256(repr(self.max_pixels).encode() + data).digest()[:8], signed=True)

    def read(self, value: Any, folder: Path, mark: str) -> tuple[Image, str]:
        """Checks a row's image, and returns it with the text that the template's `mark` becomes."""
        from shardwright.data.images import files

        source = files.located(value, folder, self.fetch)
        key, given = self.key(files.contents(source)), self.run(mark, [source])
        ids = given["input_ids"][0].numpy()
        if not len(own := np.flatnonzero(ids == self.placeholder)):
            raise ShardwrightError("the processor writes no placeholder for an image; use plain transformers")
        inputs = {name: x for name, x in given.items() if name not in OF_TEXT}
        grids = {name: x for name, x in inputs.items() if x.numel() <= GRID_VALUES and not x.is_floating_point()}
        marks_more = any(int(given[name].count_nonzero()) != len(own) for name in TYPE_NAMES if name in given)
        loader = Loader(self, source, key, mark, len(own), int(own[0]))
        image = Image("image", key, max(x.numel() for x in inputs.values()), loader, grids, marks_more=marks_more)
        return image, self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Loader:
    """The `inputs` of an image of the data."""

    processing: Processing
    source: Path | bytes | Callable[[], bytes]
    key: int
    mark: str
    tokens: int  # its count of placeholders
    lead: int  # its other tokens before the first of those

    def file(self) -> Path | bytes:
        """Returns its path or its bytes."""
        return self.source() if callable(self.source) else self.source

    def picture(self) -> Any:
        """Returns it as a PIL image, at its full size."""
        from shardwright.data.images import files

        return files.decoded(files.contents(self.file()), "an image", None)

    def __call__(self, *others: "Loader") -> Inputs:
        """Returns the processor's tensors for a row of this image, and any others."""
        from shardwright.data.images import files

        try:
            if isinstance(self.source, Path) and self.processing.key(files.contents(self.source)) != self.key:
                raise ShardwrightError(f"the image {self.source} has changed since the data was read; put it back")
        except ShardwrightError as error:
            raise Interrupted(str(error)) from None
        given = self.processing.run(self.mark * (1 + len(others)), [one.file() for one in (self, *others)])
        return {name: x for name, x in given.items() if name not in OF_TEXT}


def loader_of(image: Image) -> Loader:
    """Returns what is known of an image that came from the data."""
    assert isinstance(image.inputs, Loader)
    return image.inputs
