"""The last resort for a module that mixes or counts tokens in its own way: it runs on whole documents, on every rank.

What it is given besides the hidden states (masks, biases, positions) comes from the model's own code. For that, the
model is first run on each document with its blocks left out. Each rank keeps its own tokens of the module's output.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.families.context import current
from shardwright.families.hooks import (
    Arguments,
    EarlyExit,
    Substitute,
    as_output,
    by_key,
    change_input,
    first_of,
    hidden_of,
    with_hidden,
)
from shardwright.families.spec import ModelSpec
from shardwright.runtime.patching import wrap_forward

DUMMY_TOKENS = 3  # that the model's own embedding is given where its result is replaced
# The model's inputs for each whole document, and a tensor (T', 0) with a row for each of this rank's slots.
Documents = tuple[list[dict[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Gathering:
    """What runs on whole documents."""

    modules: tuple[tuple[str, str], ...] = ()  # each with its block, which it may be
    embedding: bool = False  # all that comes before the first block
    outputs: int | None = None  # the length of the tuple that a block returns

    def __str__(self) -> str:
        kinds = dict.fromkeys(name.removeprefix(block).lstrip(".") or "whole block" for name, block in self.modules)
        layers = len({block for _, block in self.modules})
        parts = ["the embedding"] if self.embedding else []
        return " and ".join([*parts, f"the {', '.join(kinds)} of {layers} layers"] if layers else parts)


@dataclass
class Records:
    """What the model's own code gave its blocks for each whole document of a micro-batch."""

    embedded: Tensor | None = None  # this rank's input of the first block
    calls: dict[str, list[Arguments]] = field(default_factory=dict)  # of each block, for each document
    running: Arguments = ((), {})  # of the block that is running now, on this rank's tokens


def record(spec: ModelSpec, plan: Gathering, documents: list[dict[str, Tensor]], like: Tensor) -> Records:
    """Runs the model on each document with its blocks left out, and records what they would be given.

    `documents` are the model's inputs for each, and `like` has a row for each of this rank's slots.
    """
    calls: dict[str, list[Arguments]] = {name: [] for name in spec.blocks}
    tokens, last = current().tokens(like), next(reversed(calls))

    def note(name: str, /, *args: Any, **kwargs: Any) -> Any:
        calls[name].append((args, kwargs))
        if name == last:
            raise EarlyExit
        return as_output(hidden_of(args, kwargs), plan.outputs)

    with ExitStack() as undo, current().on_whole_documents():
        for name, block in spec.blocks.items():
            spec.model.set_submodule(name, Substitute(block, partial(note, name)))
            undo.callback(spec.model.set_submodule, name, block)
        for inputs in documents:
            with suppress(EarlyExit):
                spec.model(**inputs, use_cache=False)
    records = Records()
    if plan.embedding:
        records.embedded = tokens.own(torch.cat([hidden_of(*call)[0] for call in next(iter(calls.values()))]))[None]
    nothing = like.new_empty(0)
    records.calls = {block: [with_hidden(*call, nothing) for call in calls[block]] for _, block in plan.modules}
    return records


def install(spec: ModelSpec, plan: Gathering) -> ExitStack:
    """Wraps the modules of `plan`, which then run on whole documents in any context that has `records`.

    Closing the result undoes it.
    """
    undo = ExitStack()
    for name, block in plan.modules:
        undo.enter_context(wrap_forward(spec.model.get_submodule(name), _uncompiled(partial(_run_whole, block))))
    for block in dict.fromkeys(block for _, block in plan.modules):
        undo.enter_context(wrap_forward(spec.blocks[block], _note_arguments))
    if plan.embedding:
        undo.enter_context(wrap_forward(spec.model, _on_few_tokens))
        undo.enter_context(change_input(next(iter(spec.blocks.values())), _embedded, first=True))
    return undo


_uncompiled: Any = torch.compiler.disable


def _on_few_tokens(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A packed row may be longer than the model's table of positions."""
    if current().records:
        ids = kwargs["input_ids"].new_ones(1, DUMMY_TOKENS)
        kwargs |= {"input_ids": ids, "attention_mask": ids, "position_ids": ids}
    return forward(*args, **kwargs)


def _embedded(hidden: Tensor) -> Tensor:
    records = current().records
    return hidden if records is None else records.embedded


def _note_arguments(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (records := current().records) is None:
        return forward(*args, **kwargs)
    records.running = args, kwargs
    try:
        return forward(*args, **kwargs)
    finally:
        records.running = (), {}


def _run_whole(block: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (records := current().records) is None:
        return forward(*args, **kwargs)
    hidden = hidden_of(args, kwargs)
    tokens, calls = current().tokens(hidden[0]), records.calls[block]
    passed = by_key(*records.running)
    theirs = [by_key(*call) for call in calls]

    def for_each_document(name: int | str, value: Any) -> list[Any]:
        """What the block passes on is replaced by what the model gave it for that document."""
        source = next((key for key, one in passed.items() if one is value and one is not None), None)
        source = name if value is None and isinstance(name, str) and passed.get(name) is None else source
        if source is not None and source not in (0, "hidden_states"):
            return [call.get(source) for call in theirs]
        if isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2]:
            return list(tokens.gather(value[0])[None].split(tokens.lengths, 1))
        return [value] * len(calls)

    columns = {name: for_each_document(name, value) for name, value in by_key(args, kwargs).items()}
    outputs = []
    with current().on_whole_documents():
        for index in range(len(calls)):
            given = [columns[place][index] for place in range(len(args))]
            output = forward(*given, **{name: columns[name][index] for name in kwargs})
            outputs.append(first_of(output)[0])
    mine = tokens.own(torch.cat(outputs))[None]
    return as_output(mine, None if isinstance(output, Tensor) else len(output))
