"""Matches a checkpoint's keys to a model's names, by transformers' own rules for prefixes, renames and fusions."""

import copy
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.errors import ShardwrightError, brief, some
from shardwright.families import internals
from shardwright.families.internals import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from shardwright.weights import files
from shardwright.weights.files import Box, Readable


class Fusion:
    """Stored tensors that one of transformers' converters turns into one or more of the model's."""

    def __init__(self, converter: Any, name: str, model: Any) -> None:
        self.converter, self.name, self.model = converter, name, model
        self.sources: dict[str, list[tuple[str, Readable]]] = defaultdict(list)
        first, *rest = converter.operations
        # Experts that are stacked along the first dim can be read one by one.
        self.stacked = isinstance(first, MergeModulelist) and first.dim == 0
        self.stacked &= all(isinstance(step, Concatenate) and step.dim > 0 for step in rest)

    @property
    def joins_rows(self) -> bool:
        """Whether each row of the result is a whole row of one part."""
        return self.stacked and all(step.dim == 1 for step in self.converter.operations[1:])

    def of(self, other: Callable[[Any], Readable]) -> "Fusion":
        """Returns the same fusion, with `other(part)` in place of each part."""
        made = copy.copy(self)
        made.sources = {pattern: [(key, other(x)) for key, x in found] for pattern, found in self.sources.items()}
        return made

    def convert(self, meta: bool = False, only: slice = slice(None)) -> dict[str, Tensor]:
        """Reads the parts, or `only` some experts' parts, and runs the converter. With `meta` it finds only shapes."""
        converter = copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for key, source in sources[only]:
                value = torch.empty(source.shape, dtype=source.dtype, device="meta") if meta else files.read(source)
                converter.add_tensor(self.name, key, pattern, value)
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


class Composite(ABC):
    """A readable that is made of several stored tensors."""

    @property
    @abstractmethod
    def parts(self) -> list[Readable]:
        """The stored tensors."""

    @property
    def can_split(self) -> bool:
        """Whether `split` works."""
        return True

    @abstractmethod
    def of(self, other: Callable[[Any], Readable]) -> Readable:
        """Returns the same arrangement, with `other(part)` in place of each part."""

    @abstractmethod
    def split(self, whole: Tensor) -> list[Tensor]:
        """Cuts values of its shape into those of each of its `parts`."""


@dataclass(frozen=True)
class Fused(Composite):
    """One of the model's tensors that a `Fusion` makes."""

    fusion: Fusion
    name: str
    shape: torch.Size
    dtype: torch.dtype

    @property
    def parts(self) -> list[Readable]:
        patterns = self.fusion.converter.source_patterns
        return [part for pattern in patterns for _, part in self.fusion.sources.get(pattern, ())]

    @property
    def can_split(self) -> bool:
        return self.fusion.joins_rows

    def of(self, other: Callable[[Any], Readable]) -> "Fused":
        return replace(self, fusion=self.fusion.of(other))

    def split(self, whole: Tensor) -> list[Tensor]:
        heights = [part.shape[0] for part in self.parts[:: len(whole)]]
        return [matrix for stack in whole.split(heights, 1) for matrix in stack]

    def read_into(self, out: Tensor, box: Box) -> None:
        if not self.fusion.stacked:
            out.copy_(self.fusion.convert()[self.name][box])
            return
        for row, expert in enumerate(range(box[0].start, box[0].stop)):
            out[row].copy_(self.fusion.convert(only=slice(expert, expert + 1))[self.name][0][box[1:]])


def parts_of(source: Readable) -> list[Readable]:
    """Returns the stored tensors that a readable is fused from, or else the readable itself."""
    return source.parts if isinstance(source, Composite) else [source]


@dataclass
class Match:
    """A checkpoint's tensors, sorted into those that a model has a place for and the rest."""

    tensors: dict[str, Readable] = field(default_factory=dict)  # by the model's names
    keys: dict[str, str] = field(default_factory=dict)  # the checkpoint's key for each that was only renamed
    unused: dict[str, Readable] = field(default_factory=dict)  # what no module has, by the checkpoint's keys
    unexpected: list[str] = field(default_factory=list)  # of those, the ones that transformers would report
    conversions: list[Any] = field(default_factory=list)
    activations: dict[str, Readable] = field(default_factory=dict)  # a quantized model's scales, by the model's names


def match(model: nn.Module, stored: dict[str, Readable], more: Sequence[Any] = ()) -> Match:
    """Gives a checkpoint's tensors the model's names, as `from_pretrained` would. It reads no values.

    `more` are converters that transformers lacks.
    """
    names = dict.fromkeys(model.state_dict(), True)
    stock = isinstance(model, PreTrainedModel)
    rules = internals.conversion_rules(model) if stock else []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [*(rule for rule in rules if isinstance(rule, WeightConverter)), *more]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = model.base_model_prefix if stock else None

    found = Match()
    fusions: dict[str, Fusion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name not in names:
            found.unused[key] = stored[key]
        elif pattern is None:
            found.tensors[name], found.keys[name] = stored[key], key
        else:
            fusion = fusions.setdefault(name, Fusion(by_pattern[pattern], name, model))
            fusion.sources[pattern].append((key, stored[key]))
    for first, fusion in fusions.items():
        try:
            made = fusion.convert(meta=True)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ShardwrightError(
                f"the checkpoint's parts of {first} do not fit together ({brief(error)}); a key is missing or misshapen"
            ) from None
        found.tensors |= {name: Fused(fusion, name, value.shape, value.dtype) for name, value in made.items()}
    found.conversions = [rule for rule in rules if rule.was_used()]
    if stock:  # old checkpoints hold these, which follow from the config
        found.unused = {
            k: x for k, x in found.unused.items() if not re.search(r"rotary_emb\.inv_freq|(^|\.)position_ids$", k)
        }
    harmless = internals.ignored_keys(model, "unexpected")
    found.unexpected = [key for key in found.unused if not any(re.search(pattern, key) for pattern in harmless)]
    return found


def ties(model: nn.Module, declared: bool = True) -> list[list[str]]:
    """Lists each tensor of the state dict by all its names. With `declared`, what the config ties is one tensor."""
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    sources = getattr(model, "all_tied_weights_keys", {}) if declared else {}
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        names[id(state.get(sources.get(name, name), tensor))].append(name)
    return list(names.values())


def _equal(a: Readable, b: Readable) -> bool:
    return a == b or (
        a.shape == b.shape
        and all(torch.equal(files.read(a, box), files.read(b, box).to(a.dtype)) for box in files.slabs(a.shape, 4))
    )


@dataclass
class Verdict:
    """How a checkpoint fits a model. Unlike a Match it holds no files, so it can be sent to other ranks."""

    dtypes: dict[str, torch.dtype]  # of each tensor that it has values for
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)
    untie: list[str] = field(default_factory=list)  # tied in the model, but stored with values of their own
    keys: dict[str, str] = field(default_factory=dict)
    is_quantized: bool = False

    def complaint(self, unexpected: bool) -> str:
        """Lists the keys that do not fit, for an error. It is empty if all do."""
        kinds = {
            "missing": self.missing,
            "misshapen": [f"{name} {shapes}" for name, shapes in self.misshapen.items()],
            "unexpected": self.unexpected if unexpected else [],
        }
        return "; ".join(f"{kind} keys: {some(names, 20)}" for kind, names in kinds.items() if names)


def judge(model: nn.Module, found: Match) -> Verdict:
    """Finds the missing, misshapen and untied tensors of a match, and removes the misshapen ones from it."""
    state = model.state_dict()
    verdict = Verdict({}, unexpected=found.unexpected, keys=dict(found.keys))
    for name, source in list(found.tensors.items()):
        if name in state and source.shape != state[name].shape:
            verdict.misshapen[name] = f"(stored {list(source.shape)}, needed {list(state[name].shape)})"
            del found.tensors[name]
    optional = internals.ignored_keys(model, "missing")
    for names in ties(model):
        present = [name for name in names if name in found.tensors]
        if not present:
            if not any(name in verdict.misshapen or any(re.search(p, name) for p in optional) for name in names):
                verdict.missing.append(names[0])
            continue
        first = found.tensors[present[0]]
        verdict.untie += [name for name in present[1:] if not _equal(first, found.tensors[name])]
        verdict.dtypes |= {name: found.tensors.get(name, first).dtype for name in names}
    return verdict


def share_tied(model: nn.Module, found: Match) -> None:
    """Gives every name of a tied tensor its values, whichever name they were stored under."""
    for names in ties(model):
        for stored in [name for name in names if name in found.tensors][:1]:
            for name in names:
                found.tensors.setdefault(name, found.tensors[stored])


def untie(model: nn.Module, names: list[str]) -> None:
    """Gives each of these tied parameters a copy of its own."""
    for name in names:
        path, _, leaf = name.rpartition(".")
        shared = model.get_parameter(name)
        setattr(model.get_submodule(path), leaf, nn.Parameter(shared.detach().clone(), shared.requires_grad))
        getattr(model, "all_tied_weights_keys", {}).pop(name, None)
    if names:
        declare_ties(model)


def declare_ties(model: Any) -> None:
    """Turns off `tie_word_embeddings` if the head has weights of its own, or other readers would drop them."""
    if not isinstance(model, PreTrainedModel) or (head := model.get_output_embeddings()) is None:
        return
    embedding = model.get_input_embeddings()
    wrapped = any(hasattr(module, "original_module") for module in (head, embedding))  # peft's copies
    if not wrapped and head.weight is not embedding.weight and len(getattr(model, "all_tied_weights_keys", ())) <= 1:
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
