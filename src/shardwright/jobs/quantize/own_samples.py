"""Has the original model write samples: chats in its own template, code and prose."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice
from random import Random

import numpy as np

from shardwright.config.quantize import QuantizeOptions
from shardwright.data.examples import Completion
from shardwright.data.rows import Encoder
from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.generate import requests, sampler
from shardwright.generate.drawing import Distribution
from shardwright.jobs.answering.episodes import Dialogue
from shardwright.jobs.quantize import CALL, budget, prompts
from shardwright.jobs.quantize.original import Original
from shardwright.jobs.quantize.prompts import CHATS, CODE, PROSE
from shardwright.models import loading
from shardwright.parallel.state import state_of
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import announced, size_text

LENGTH = 512  # by default, and at most in a held-out one. Longer samples take longer to write, and drift
MIXTURE = (CHATS, PROSE, CHATS, CODE, CHATS, PROSE)
KINDS = tuple(dict.fromkeys(MIXTURE))
# A batch's rounding errors depend on its rows. So the batches are fixed, and each is sampled by one rank.
MOST_BATCHES, SMALLEST_BATCH = 8, 32
WEIGHTS_SHARE, CACHE_SHARE = 0.6, 0.3  # of a rank's memory


class Author:
    """The original model, as the writer of samples. All ranks make one, and call it together."""

    def __init__(self, original: Original, settings: QuantizeOptions) -> None:
        self._original, self._settings, blueprint = original, settings, original.blueprint
        if blueprint.classifies:
            raise ShardwrightError("it is a classifier")
        if (tokenizer := blueprint.tokenizer_if_any()) is None:
            raise ShardwrightError("it has no tokenizer")
        reading = replace(blueprint.reading(None, False), images=None)
        self._dialogue = Dialogue(Encoder(lambda: tokenizer, reading))
        self._length = blueprint.length(settings.length, LENGTH)
        self._vocabulary = min(len(tokenizer), blueprint.vocabulary)
        self._has_template = bool(tokenizer.chat_template)
        self._room = min(control.gather(CALL, budget.room(settings, job.join().device)))
        self._size = sum(weight.numel() for weight in original.spec.model.parameters()) * original.dtype.itemsize
        self.fits = self._size <= WEIGHTS_SHARE * self._room

    def _prompts(self, kinds: Sequence[str], purpose: str) -> Iterator[tuple[np.ndarray, set[int]]]:
        """Each sample's prompt, and the tokens that end it. A text goes on past its end, into another."""
        random = Random(seeds.derive(self._settings.seed, purpose))
        turns = Counter({kind: random.randrange(1 << 16) for kind in MIXTURE})
        for kind in kinds:
            turns[kind] += 1
            if kind != CHATS or not self._has_template:
                yield self._dialogue.ids(Completion(prompts.opening(kind, turns[kind], random), [])), set()
                continue
            *richer, chat = prompts.chats(turns[kind], random)
            for one in reversed(richer):
                with suppress(ShardwrightError):
                    self._dialogue.ids(one)
                    chat = one
            yield self._dialogue.ids(chat), self._dialogue.stops(chat)

    @announced("sampling from the original")
    def write(self, calibrating: int, held_out: int) -> tuple[list[np.ndarray], list[tuple[str, np.ndarray]]]:
        """Returns so many samples to calibrate on, and so many held-out ones with their kinds."""
        kinds = list(islice(cycle(MIXTURE), calibrating)), list(islice(cycle(KINDS), held_out))
        asked = [list(self._prompts(some, purpose)) for some, purpose in zip(kinds, ("own", "held out"), strict=True)]
        seed = self._settings.seed
        batches = _batches([ids for ids, _ in asked[0]], self._length, seed)
        batches += _batches([ids for ids, _ in asked[1]], min(self._length, LENGTH), seeds.derive(seed, "held out"))
        held = "loads all" if self.fits else "offloads the"
        log.info(
            f"the model writes {calibrating + held_out} samples, and each rank {held} {size_text(self._size)} of it"
        )
        answers, made = self._sampled(batches), []
        gc.collect()
        usage.trim()
        for (_, stops), request, answer in zip(chain(*asked), chain(*batches), answers, strict=True):
            end = next((at + 1 for at, token in enumerate(answer) if token in stops), None)
            made.append(np.array([*request.prompt, *answer[:end]], np.int64))
        return made[:calibrating], list(zip(kinds[1], made[calibrating:], strict=True))

    def _sampled(self, batches: list[list[requests.Request]]) -> list[list[int]]:
        options = loading.options("ddp", self._original.dtype, offload=None if self.fits else "auto")
        model = loading.load(self._original.blueprint, options, trainable=False, budget=int(WEIGHTS_SHARE * self._room))
        cache = None if self._settings.max_memory is None else int(CACHE_SHARE * self._room)
        settings = sampler.Settings(Distribution(1.0, vocabulary=self._vocabulary), requests.Stops(), None, cache)
        found = []
        for start in range(0, len(batches), job.size()):
            dealt = [(hand, one) for hand, batch in enumerate(batches[start : start + job.size()]) for one in batch]
            asked = [replace(one, index=index, hand=hand) for index, (hand, one) in enumerate(dealt)]
            answers = sampler.collected(state_of(peft.unwrapped(model)), asked, settings)
            found += [answers[index, 0].token_ids for index in range(len(asked))]
        return found


def _batches(every: list[np.ndarray], length: int, seed: int) -> list[list[requests.Request]]:
    cut = [ids[: length - 1].astype(np.int32) for ids in every]
    asked = list(requests.for_prompts(cut, (length - len(ids) for ids in cut), 1, seed))
    size = max(SMALLEST_BATCH, -(-len(asked) // MOST_BATCHES))
    return [asked[start : start + size] for start in range(0, len(asked), size)]
