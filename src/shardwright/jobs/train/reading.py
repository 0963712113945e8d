"""Reads a run's data and its held-out sets, before any weights."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from shardwright.config.train import TrainOptions
from shardwright.data import corpus, holding
from shardwright.data.corpus import Corpus
from shardwright.data.questions import Questions
from shardwright.data.source import name_of
from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.vision.images import Image, images_of
from shardwright.jobs import held_out, preview
from shardwright.jobs.answering.setting import Setting
from shardwright.jobs.train.state import TrainState
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.logs import NOTED, log

Sets = dict[str, tuple[Any, Corpus]]  # by its stem, each held-out set's value of --data and its corpus


@dataclass(frozen=True)
class Data:
    """What a run trains on, and what it is judged on."""

    trained: Corpus
    sets: Sets

    @property
    def held_out(self) -> list[Corpus]:
        return [data for _, data in self.sets.values()]


def _split(settings: TrainOptions, stream: list[bool | None]) -> tuple[list[Any], dict[str, Any]]:
    """The sources to train on, and the held-out ones by their stems."""
    trained: list[Any] = list(settings.data)
    held: list[Any] = list(settings.eval_data or ())
    if settings.eval_fraction:
        trained, parts = holding.split(settings.data, settings.eval_fraction, settings.column, stream)
        held += parts
    names = [name_of(one) for one in held]
    named = {name if names.count(name) == 1 else str(one): one for name, one in zip(names, held, strict=True)}
    return trained, dict(zip(held_out.stems(named), named.values(), strict=True))


def prompts(settings: TrainOptions, setting: Setting, state: TrainState) -> Data:
    """Reads the prompts of a run that samples."""
    trained, held = _split(settings, [False] * len(settings.data))
    with internals.templates_dated(date.fromisoformat(state.day)):
        return Data(setting.read(trained), {stem: (one, setting.read([one], True)) for stem, one in held.items()})


def rows(
    settings: TrainOptions, blueprint: Blueprint, tokenizer: Callable[[], Any], state: TrainState, owner: ExitStack
) -> Data:
    """Reads and tokenizes rows. With no --length, the length grows until no chat is cut. `owner` closes any streams."""
    reading, places = preview.reading_of(blueprint, settings), {int(number): x for number, x in state.streams.items()}
    can_stream = settings.objective in ("sft", "distill")  # the others need all their rows before the first step
    asked = [number in places if state.data else can_stream and settings.stream for number in range(len(settings.data))]
    trained, held = _split(settings, asked)
    read = partial(corpus.read, tokenizer=tokenizer, reading=reading, day=date.fromisoformat(state.day))
    longest = blueprint.positions if state.keeps_rows_whole else None
    data = read(
        replace(settings.selection, sources=trained),
        length=blueprint.length(settings.length),
        seed=settings.seed,
        packing=state.packing if settings.packing else None,
        longest=None if settings.length else longest,
        streaming=corpus.Streaming(asked, places, owner, longest),
    )
    for_held_out = partial(read, length=data.length, seed=-1, longest=longest, held_out=True)
    sets = {stem: (x, for_held_out(replace(settings.selection, sources=[x], weights=None))) for stem, x in held.items()}
    found, parts = Data(data, sets), corpus.sources_of(data)
    for one in (data, *found.held_out) if settings.length is None and settings.long_rows == "cut" else ():
        corpus.verify_whole(one)
    if not state.step and any(part.stops for part in parts):
        for complaint in corpus.unknown_stops(parts, tokenizer()):
            raise ShardwrightError(complaint)
    if parts and not settings.scores:
        with suppress(ShardwrightError):  # rows of token ids need no tokenizer
            log.info(f"the first row, with ⟦what is trained on⟧: {preview.brief(parts[0], tokenizer())}", extra=NOTED)
    return found


def first_image(*corpora: Corpus) -> Image | None:
    """Returns an image of these corpora, if they have any."""
    for one in corpora:
        asked = (image for row in one.rows for image in images_of(row.ids)) if isinstance(one, Questions) else iter(())
        if image := next(asked, None) or corpus.first_image(one):
            return image
    return None
