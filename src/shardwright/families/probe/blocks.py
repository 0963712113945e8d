"""Probes of a model's blocks: whether they form a chain, and whether each rank can compute its part of one."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families import hooks, regions
from shardwright.families.attention import OWN_COLUMNS
from shardwright.families.context import Scope
from shardwright.families.hooks import Arguments, change_input, change_output, first_of, hidden_of, swapped, with_hidden
from shardwright.families.mixers import gathered
from shardwright.families.mixers.gathered import Gathering
from shardwright.families.probe.trial import Failed, Trial, close, cut, sources
from shardwright.families.regions import Part, Region
from shardwright.runtime.partition import pick
from shardwright.runtime.patching import replace_attributes, wrap_forward


@dataclass(frozen=True)
class Chain:
    """A model that is embedding, then blocks in turn, then head, with only hidden states between them."""

    before: frozenset[str]  # the parameters outside the blocks that act before them
    after: frozenset[str]
    outputs: int | None  # the length of the tuple that a block returns
    streams: int  # how many times the model's width the hidden states between blocks are
    regions: tuple[Region, ...] = ()  # that a tensor axis can split, where they were asked for
    sharing: bool = False  # or, where that was allowed, with more than that in the blocks' other arguments

    def as_output(self, hidden: Tensor) -> Any:
        """Returns hidden states in the form in which a block of this model returns them."""
        return hooks.as_output(hidden, self.outputs)


class Blocks:
    """Records one forward, with the autograd graph cut before and after each block, and replays parts of it."""

    def __init__(self, trial: Trial, packed: bool, plan: Gathering | None = None) -> None:
        self.spec = spec = trial.spec
        self.names: dict[Tensor, str] = {p: name for name, p in spec.model.named_parameters()}
        self.calls: dict[str, Arguments] = {}
        if plan is not None:
            gathered.install(spec, plan)
        inputs, scope = trial.packed(torch.arange(trial.ids.numel()), plan) if packed else (trial.padded(), ExitStack)
        self.scope: Scope = scope
        self.tokens, self._inputs, self._head = inputs["input_ids"].shape, inputs, trial.head
        self.entered: list[Tensor] = []
        self.left: list[Any] = []
        self.leaves: list[Tensor] = []

        def enter(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            self.entered.append(hidden_of(args, kwargs))
            self.calls[name] = with_hidden(args, kwargs, self.entered[-1].detach().clone())
            return with_hidden(args, kwargs, cut(self.entered[-1], self.leaves))

        with ExitStack() as undo, self.scope():
            for name, block in spec.blocks.items():
                undo.enter_context(block.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                undo.enter_context(block.register_forward_hook(lambda _, args, output: self.left.append(output)))
            undo.enter_context(change_output(block, partial(cut, leaves=self.leaves)))
            self.final = self._head.input_of(**inputs)

    def chain(self, may_share: bool = False) -> Chain:
        """Returns how the blocks follow each other, or raises `Failed` if more than hidden states pass between them."""
        blocks, sharing = self.spec.blocks, False
        if list(self.calls) != list(blocks) or len(self.entered) != len(blocks):
            raise Failed("it does not run each of its layers once, in order")
        for index, (block, output) in enumerate(zip(blocks.values(), self.left, strict=True)):
            hidden = first_of(output)
            if hidden.shape[:-1] != self.tokens or hidden.shape != self.entered[0].shape:
                raise Failed("its hidden states are not one vector a token")
            following = self.entered[index + 1] if index + 1 < len(blocks) else hidden
            if following is not hidden and not following.is_set_to(hidden):
                raise Failed("it changes the hidden states between its layers")
            # Gemma 4 takes a view of them where its layers begin to share keys and values.
            viewed = following is not hidden and not may_share
            sharing = sharing or viewed or not sources([hidden]) <= {self.leaves[index], *block.parameters()}
        inside = {p for block in blocks.values() for p in block.parameters()}
        after = sources([self.final]) - {self.leaves[-1]}
        shared = sum(len(set(block.parameters())) for block in blocks.values()) > len(inside)
        if shared or (sharing and not may_share) or not after <= set(self.names) - inside:
            raise Failed("its layers share more than the hidden states")
        after |= set(self.spec.head.parameters())
        before = sources([self.entered[0], *map(first_of, self.left)]) - inside
        every = list(self.spec.model.named_parameters(remove_duplicate=False))
        chain = Chain(
            frozenset(name for name, p in every if p in before and not name.startswith(f"{self.spec.head_name}.")),
            frozenset(name for name, p in every if p in after and not name.startswith(f"{self.spec.embedding_name}.")),
            None if isinstance(self.left[0], Tensor) else len(self.left[0]),
            max(1, self.entered[0].shape[-1] // self.spec.config.hidden_size),
            sharing=sharing,
        )
        if sharing and not self._replays(chain):
            raise Failed("its layers share more than the hidden states")
        return chain

    @torch.no_grad()
    def _replays(self, chain: Chain) -> bool:
        """Whether the blocks' arguments can be recorded before any has run, and each block then run repeatedly."""
        calls: list[Arguments] = []

        def record(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.append((args, kwargs))
            return chain.as_output(hidden_of(args, kwargs))

        with suppress(RuntimeError, ValueError, IndexError, KeyError, TypeError, AttributeError), self.scope():
            with ExitStack() as undo:
                for block in self.spec.blocks.values():
                    undo.enter_context(wrap_forward(block, record))
                self._head.input_of(**self._inputs)
            hidden = hidden_of(*calls[0])
            for block, call in zip(self.spec.blocks.values(), calls, strict=True):
                for x in (hidden * 0.5, hidden):
                    args, kwargs = with_hidden(*call, x.clone())
                    output = first_of(block(*args, **kwargs))
                hidden = output
            return close(hidden, first_of(self.left[-1]))
        return False

    def _run(self, name: str, hidden: Tensor | None = None) -> Tensor:
        args, kwargs = self.calls[name]
        args, kwargs = with_hidden(args, kwargs, (hidden_of(args, kwargs) if hidden is None else hidden).clone())
        with self.scope():
            return first_of(self.spec.blocks[name](*args, **kwargs))

    def regions(self, block: str, apart: list[str]) -> list[Region]:
        """Returns a block's regions outside the modules `apart` that can be split, each in its cheapest exact way."""
        within = tuple(f"{name}." for name in apart)
        candidates = (region for region in regions.find(self.spec, block) if not f"{region.name}.".startswith(within))
        found = (self._settle(block, region) for region in candidates)
        return [region for region in found if region is not None]

    def _settle(self, block: str, region: Region) -> Region | None:
        model = self.spec.model
        module = model.get_submodule(region.name)
        row = getattr(module, region.row)
        entries: list[Tensor] = []
        row_inputs: list[Tensor] = []
        with (
            change_input(model.get_submodule(region.entry), partial(cut, leaves=entries)),
            row.register_forward_pre_hook(lambda _, args: row_inputs.append(args[0])),
            change_output(row, partial(cut, leaves=[])),
        ):
            output = self._run(block)
        if len(entries) != 1 or len(row_inputs) != 1:
            return None
        # Up to the row layer each rank finds a part of every gradient, so nothing from there may be used beyond it.
        inside = sources(row_inputs)
        if not inside <= {entries[0], *module.parameters()} or inside & sources([output]):
            return None
        if not all(getattr(module, column).weight in inside for column in region.columns):
            return None
        region = replace(region, inside=frozenset(self.names[p] for p in inside if p in self.names))
        for candidate in region.ways():
            with suppress(RuntimeError, ValueError, IndexError, KeyError, StopIteration, ZeroDivisionError):
                if self._second_rank_agrees(block, candidate, row_inputs[0].detach()):
                    return candidate
        return None

    @torch.no_grad()
    def _second_rank_agrees(self, block: str, region: Region, expected: Tensor) -> bool:
        """Plays rank 1 of 2: given its columns alone, the module must produce its inputs to the row layer."""
        module = self.spec.model.get_submodule(region.name)
        part = Part(region, module, 2, int(expected.shape[-1] > 1))
        if OWN_COLUMNS in part.attributes:  # any use of the other heads then shows, however slight
            part.attributes[OWN_COLUMNS] = (*part.attributes[OWN_COLUMNS][:2], torch.nan)
        made: list[Tensor] = []

        def select(needs: list[range], x: Tensor) -> Tensor:
            return torch.cat([pick(x, -1, run) for run in needs], -1)

        def compare(x: Tensor) -> Tensor:
            made.append(x)
            return expected

        with ExitStack() as changes:
            for column, needs in part.needs.items():
                changes.enter_context(change_output(getattr(module, column), partial(select, needs)))
            changes.enter_context(change_input(getattr(module, region.row), compare))
            if part.heads is not None:
                own = {(module, name): pick(getattr(module, name), 0, part.heads.queries) for name in part.per_head()}
                changes.enter_context(swapped(own))
            changes.enter_context(replace_attributes(module, **part.attributes))
            self._run(block)
        if region.whole:
            return close(pick(made[0], -1, part.held), pick(expected, -1, part.held))
        return not part.makes or close(made[0], pick(expected, -1, part.makes))

    @torch.no_grad()
    def verify_token_split(self, block: str, gathering: list[Region], mixers: list[str]) -> None:
        """Plays a rank that has some tokens only, except inside these regions and mixers."""
        ends = {region.entry: f"{region.name}.{region.row}" for region in gathering} | {name: name for name in mixers}
        model, piece = self.spec.model, range(3, self.tokens[1] - 2)
        whole: dict[str, Tensor] = {}

        def record(entry: str, x: Tensor) -> Tensor:
            return whole.setdefault(entry, x.clone())

        def gather(entry: str, x: Tensor) -> Tensor:
            if not close(x, pick(whole[entry], -2, piece)):
                raise Failed("its layers need all the tokens outside attention")
            return whole[entry]

        with ExitStack() as undo:
            for entry in ends:
                undo.enter_context(change_input(model.get_submodule(entry), partial(record, entry)))
            expected = self._run(block)
        with ExitStack() as undo:
            for entry, last in ends.items():
                undo.enter_context(change_input(model.get_submodule(entry), partial(gather, entry)))
                undo.enter_context(change_output(model.get_submodule(last), partial(pick, dim=-2, part=piece)))
            output = self._run(block, pick(hidden_of(*self.calls[block]), -2, piece))
        if not close(output, pick(expected, -2, piece)):
            raise Failed("its layers need all the tokens outside attention")
