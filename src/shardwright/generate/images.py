"""Prompts with images, for a sampler that knows only tokens.

Each distinct feature gets an id of its own, beyond the vocabulary. So prompts share a prefix only if its images are the
same. A step's ids are put back just before its forward.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

import numpy as np
from torch import Tensor

from shardwright.data import corpus
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import images_of, like, runs, types_of
from shardwright.families.vision.merging import Insert
from shardwright.generate.requests import Request, digest
from shardwright.generate.scheduler import Step
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.runtime.memory.transfer import upload
from shardwright.step import images
from shardwright.step.batch import Batch

FIRST = 1 << 30  # of those ids
WAVE_TOKENS = 1 << 15  # of images, whose features a rank holds at once


def waves(hands: Sequence[Sequence[Request]]) -> Iterator[list[list[Request]]]:
    """Cuts each rank's requests into turns, so that memory does not grow with the count of images."""

    def cut(hand: Sequence[Request]) -> Iterator[list[Request]]:
        wave, tokens = list[Request](), 0
        for _, alike in groupby(hand, lambda request: request.index):
            if tokens >= WAVE_TOKENS:
                yield wave
                wave, tokens = [], 0
            wave += alike
            tokens += int(np.count_nonzero(types_of(wave[-1].prompt)))
        yield wave

    return map(list, zip_longest(*map(cut, hands), fillvalue=[]))


def verify(requests: Sequence[Request], reason: str) -> None:
    """Refuses requests with images that the paged cache cannot take, for this reason."""
    if any(images_of(request.prompt) for request in requests):
        raise ShardwrightError(f"we cannot sample with images here, because {reason}; use plain transformers")


class Sight:
    """The features of one rank's prompts in a wave. All ranks make one, from the requests of all."""

    def __init__(self, state: ParallelState, every: Sequence[Request], mine: Sequence[Request]) -> None:
        prompts = {
            digest(x): x for x in {id(one.prompt): one.prompt for one in every if images_of(one.prompt)}.values()
        }
        if any(types_of(prompt)[-1] for prompt in prompts.values()):
            raise ShardwrightError("a prompt ends in an image; put some text after it, as a chat template does")
        batch = Batch.read(corpus.as_batch([[like(prompt, ~prompt)] for prompt in prompts.values()]), state)
        features = images.encode(state, batch.images)
        batch = features.placed(batch)
        names = {id(request.prompt): digest(request.prompt) for request in mine}
        rows = {
            name: batch.tokens_of(range(row, row + 1)) for row, name in enumerate(prompts) if name in names.values()
        }
        tokens = np.concatenate([np.zeros(0, int), *(x.start + np.flatnonzero(batch.types[x]) for x in rows.values())])
        pairs = np.stack([batch.image_keys[tokens], features.indices(batch, tokens)])
        (_, indices), firsts, numbers = np.unique(pairs, axis=1, return_index=True, return_inverse=True)
        ids = batch.ids.astype(np.int32)
        self._placeholders, ids[tokens] = ids[tokens[firsts]], FIRST + numbers.ravel()
        self._state, self._merge, self._is_wanted = state, features.merge, features.is_wanted
        self._rows: Tensor = features.fetch(indices if self._is_wanted else indices[:0])
        axes = control.together(images.CALL, lambda: {name: images.axes(state, batch, x) for name, x in rows.items()})
        own = {name: {"prompt": ids[span.start : span.stop], "axes": axes[name]} for name, span in rows.items()}
        self.requests = [replace(request, **own.get(names[id(request.prompt)], {})) for request in mine]  # type: ignore[arg-type]
        self.originals = {(request.index, request.number): request for request in mine}

    @property
    def first_unbroken(self) -> int | None:
        """The first id of tokens that must be read in one chunk with their neighbours, since they see each other."""
        return FIRST if any(self._merge.both_ways) else None

    def real(self, ids: np.ndarray) -> np.ndarray:
        """Returns ids with the model's placeholders."""
        made = ids.copy()
        made[ids >= FIRST] = self._placeholders[ids[ids >= FIRST] - FIRST]
        return made

    def shown(self, step: Step) -> Step:
        """Returns a step with the model's own ids, and its images' features."""
        ids = step.by_token[0]
        if not (is_image := ids >= FIRST).any():
            return step
        slots = np.flatnonzero(is_image * self._is_wanted)
        rows = self._rows.index_select(0, upload(ids[slots] - FIRST, self._rows.device))
        seen = runs(is_image, [chunk.rows.start for chunk in step.chunks])
        by_token = np.concatenate([self.real(ids)[None], step.by_token[1:]])
        return replace(step, by_token=by_token, insert=Insert(self._merge, rows, slots, len(ids)), images=seen)
