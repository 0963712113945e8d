"""A model with a layout applied: the order of the strategies, and the state that steps run on."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from shardwright.errors import ShardwrightError, some
from shardwright.parallel import adapters, recompute, rotary, stages, tensor, tiles
from shardwright.parallel.anatomy import Anatomy, swapped
from shardwright.parallel.attention.interface import Stream, streaming
from shardwright.parallel.head import Trunk
from shardwright.parallel.layout import Layout
from shardwright.parallel.mesh import Mesh, chunk
from shardwright.parallel.placement import Rule, Weight
from shardwright.parallel.probe.findings import Findings, examine
from shardwright.parallel.regions import features
from shardwright.parallel.router import Routers, wants_router_loss
from shardwright.parallel.zero import Schedule, Slots, Unit, Walk
from shardwright.runtime import devices, matmul, memory, transfer
from shardwright.runtime.logs import log
from shardwright.runtime.shelf import Shelf
from shardwright.runtime.spill import Spill

ATTRIBUTE = "_shardwright"
Owners = list[tuple[nn.Module, str]]


@dataclass(frozen=True)
class Options:
    layout: Layout
    dtype: torch.dtype
    zero: int = 3
    grad_checkpoint: bool = False
    keep_attention: bool = False
    activation_offload: str | None = None
    cpu_offload: bool = False
    compile: bool = False
    offload: str | None = None
    saves_float32: bool = False  # float32 was asked for by name

    def __post_init__(self) -> None:
        if self.activation_offload not in (None, "cpu", "disk"):
            raise ShardwrightError(f"activation offload is {self.activation_offload!r}; use cpu or disk")
        if self.keep_attention or self.activation_offload:  # both say what a checkpoint keeps, and where
            object.__setattr__(self, "grad_checkpoint", True)
        if self.zero not in (0, 2, 3):
            raise ShardwrightError(
                f"zero is {self.zero!r}; use 3 (gather for each block), 2 (keep for the backward) or 0 (replicate)"
            )


@dataclass
class Call:
    """One forward of the model."""

    walk: Walk
    stream: Stream | None
    largest: int | None  # position in the whole batch
    outer: Slots  # the weights outside the blocks
    spill: Spill | None


def vet(anatomy: Anatomy, layout: Layout) -> Findings:
    """All the refusals of a layout. It changes nothing, and needs neither weights nor ranks."""
    adapters.verify(anatomy.model, layout.tensor > 1)
    findings = examine(anatomy, layout)
    if layout.tensor > 1:
        tensor.refuse_narrow(anatomy, findings.regions, layout.tensor)
    stages.balance(anatomy, layout.pp)
    return findings


class LaidOut:
    def __init__(
        self, anatomy: Anatomy, options: Options, findings: Findings, shares: list[range] | None = None
    ) -> None:
        """Afterwards the model's parameters are still the old ones, until each of `weights` is stored."""
        model, layout = anatomy.model, options.layout
        self.anatomy, self.options, self.findings = anatomy, options, findings
        self.mesh = mesh = Mesh(layout, options.zero)
        self.vocabulary = features(anatomy.head)[1]
        self.own_vocabulary = chunk(self.vocabulary, mesh.tensor.size, mesh.tensor.index)
        self.embedded = len(anatomy.embedding.weight)
        self.trunk = Trunk(anatomy, self.vocabulary)
        self.routers = Routers.of(anatomy) if wants_router_loss(anatomy) else None
        self.call: Call | None = None
        self.recent_calls: deque[str] = deque(maxlen=2)  # that all ranks make together
        self.multiplying_weights = anatomy.multiplying_weights
        self.shares = shares or stages.balance(anatomy, layout.pp)
        own = self.shares[mesh.pipeline.index]
        self.blocks = list(anatomy.blocks.values())[own.start : own.stop]
        self._rotary = rotary.by_unit(model, self.blocks)

        # The tensor axis goes first, since it reads whole shapes and decides how each weight is cut. Stages then
        # drop what other ranks hold. ZeRO shards what is left, and its wrappers go outside activation checkpointing,
        # so that a recomputation fetches nothing.
        rules = tensor.apply(anatomy, findings.regions, mesh) if layout.tensor > 1 else {}
        self.weights = self._place(rules)
        if (options.grad_checkpoint or options.offload) and mesh.device.type == "cpu":
            memory.favour_size()
        place = options.activation_offload
        self._shelf = None if place in (None, devices.kind(mesh.device)) else Shelf(str(place))
        self.schedule = Schedule(self._units())
        self._wrap_blocks()
        setattr(model, ATTRIBUTE, self)
        self._report()

    @property
    def is_split(self) -> bool:
        """Whether a rank needs others in order to run the model."""
        return self.mesh.replica.size < self.mesh.world.size

    def _place(self, rules: dict[nn.Parameter, Rule]) -> list[Weight]:
        model, mesh, dtype = self.anatomy.model, self.mesh, self.options.dtype
        places: dict[nn.Parameter, list[tuple[str, int]]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            places[parameter] += [(name, stage) for stage in self.stages_of(name)]
        precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        weights = []
        for parameter, uses in places.items():
            names = list(dict.fromkeys(name for name, _ in uses))
            owners = [(model.get_submodule(path), leaf) for path, _, leaf in (name.rpartition(".") for name in names)]
            compute = torch.promote_types(dtype, torch.float32) if any(part in names[0] for part in precise) else dtype
            compute = compute if parameter.is_floating_point() else parameter.dtype
            stored = torch.promote_types(compute, torch.float32) if parameter.requires_grad else compute
            # Made on every stage, because making groups is a collective call.
            weight = Weight(names[0], list(dict.fromkeys(owners)), rules.get(parameter, Rule()), mesh, stored, compute)
            weight.offloaded = self.options.offload is not None
            weight.on_host = self.options.cpu_offload and not weight.offloaded
            holders = sorted({stage for _, stage in uses})
            if len(holders) > 1:
                weight.stages = mesh.stages(holders)
            if mesh.pipeline.index in holders:
                weights.append(weight)
            else:
                stages.hollow_out(weight.owners, compute, mesh.device, weight.used_shape)
        return weights

    def stages_of(self, name: str) -> list[int]:
        chain = self.findings.chain
        if len(self.shares) == 1 or chain is None:
            return [0]
        for index, block in enumerate(self.anatomy.blocks):
            if name.startswith(f"{block}."):
                return [stage for stage, share in enumerate(self.shares) if index in share]
        name = adapters.plain_name(name)
        after = name in chain.after or name.startswith(f"{self.anatomy.head_name}.")
        return [0] * (name in chain.before or not after) + [len(self.shares) - 1] * after

    def _units(self) -> list[Unit]:
        """What is outside the blocks, then each block, then the head."""
        homes = {
            module: index for index, top in enumerate([*self.blocks, self.anatomy.head], 1) for module in top.modules()
        }
        shared = {m for m, count in Counter(m for block in self.blocks for m in block.modules()).items() if count > 1}
        members: list[list[Weight]] = [[] for _ in range(len(self.blocks) + 2)]
        for weight in self.weights:
            found = {0 if module in shared else homes.get(module, 0) for module, _ in weight.owners}
            if self.mesh.world.size > 1 or weight.stored != weight.compute or weight.offloaded or weight.on_host:
                members[found.pop() if len(found) == 1 else 0].append(weight)
        inner = range(1, len(self.blocks) + 1)
        return [Unit(weights, self.options.zero == 3 and index in inner) for index, weights in enumerate(members)]

    def _wrap_blocks(self) -> None:
        options, layout = self.options, self.mesh.layout
        prepare: Any = torch.compile if options.compile else lambda forward: forward
        # Tiles would cut up the tensor axis's collectives, and what it splits is narrow already.
        split = [self.anatomy.model.get_submodule(r.name) for r in self.findings.regions if layout.tp * layout.tpsp > 1]
        for block in self.anatomy.blocks.values():
            if block in self.blocks:
                for layer in block.modules() if self.mesh.device.type == "cpu" and matmul.prefers_onednn() else ():
                    if type(layer) is nn.Linear and "forward" not in vars(layer):
                        layer.forward = partial(matmul.linear, layer)  # type: ignore[method-assign]
                if options.grad_checkpoint and not self.findings.unpackable:
                    tiles.install(block, split, prepare)
                run = partial(self._run_block, self.blocks.index(block) + 1, prepare(block.forward))
                block.forward = wraps(block.forward)(run)  # type: ignore[method-assign]
                block.gradient_checkpointing = False  # type: ignore[assignment]
            else:
                assert self.findings.chain is not None
                stages.pass_through(block, self.findings.chain.outputs)

    def _run_block(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self.call
        if call is None:
            if self.mesh.world.size > 1:
                raise ShardwrightError(
                    "a part of a laid-out model cannot be called alone; use sw.logits or sw.forward_backward"
                )
            return forward(*args, **kwargs)
        use, slots = call.walk.enter(index)
        slots, stream, largest = call.outer | slots, call.stream, call.largest

        def run(*inputs: Any) -> Any:
            with swapped(slots), streaming(self.anatomy.config, stream), rotary.reaching(self._rotary[index], largest):
                return forward(*inputs, **kwargs)

        cached = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        if self.options.grad_checkpoint and torch.is_grad_enabled() and not cached:
            output = recompute.checkpointed(run, args, self.options.keep_attention, call.spill)
        else:
            output = run(*args)
        call.walk.leave(
            use, [x for x in (output if isinstance(output, tuple | list) else [output]) if isinstance(x, Tensor)]
        )
        return output

    @contextmanager
    def calling(self, stream: Stream | None = None, largest: int | None = None) -> Iterator[Call]:
        """Inside, the model can be run, except for a head with weights of its own."""
        walk = Walk(self.schedule)
        self.call = Call(walk, stream, largest, walk.enter(0)[1], Spill(self._shelf) if self._shelf else None)
        try:
            with (
                swapped(self.call.outer),
                streaming(self.anatomy.config, stream),
                rotary.reaching(self._rotary[0], largest),
            ):
                yield self.call
            walk.close()
            if self.options.cpu_offload:
                transfer.finish_uploads(self.mesh.device)  # the optimizer may be next
        finally:
            self.call = None

    @contextmanager
    def using_head(self) -> Iterator[list[Tensor]]:
        """Inside, the head can be run. Add what is computed from it to the list."""
        assert self.call is not None
        use, slots = self.call.walk.enter(len(self.schedule.units) - 1)
        outputs: list[Tensor] = []
        with swapped(slots):
            yield outputs
        self.call.walk.leave(use, outputs)

    def strangers(self) -> list[str]:
        """Parameters and blocks that the layout does not know. A module that took over a known parameter is adopted."""
        model, known = self.anatomy.model, {weight.parameter: weight for weight in self.weights}
        found = [name for name, block in self.anatomy.blocks.items() if model.get_submodule(name) is not block]
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                weight = known.get(parameter)
                if weight is None or (
                    (module, name) not in weight.owners and (weight.rule.split is not None or len(weight.owners) > 1)
                ):
                    found.append(f"{path}.{name}")
                elif (module, name) not in weight.owners:
                    weight.owners = [(module, name)]
        return found

    def verify_unchanged(self) -> None:
        if new := self.strangers():
            raise ShardwrightError(
                f"parameters were added or replaced after the layout was applied ({some(new, 3)}), and their gradients "
                "would be wrong; change the model first, then call sw.parallelize"
            )
        if self.options.offload and any(w.parameter.requires_grad for w in self.weights):
            raise ShardwrightError("offloaded weights cannot be trained; load the model without offload")
        if thawed := [w.name for w in self.weights if w.parameter.requires_grad and w.stored.itemsize < 4]:
            raise ShardwrightError(
                f"{some(thawed, 3)} were frozen when laid out, and are stored in low precision; "
                "unfreeze them before that"
            )

    def _report(self) -> None:
        if (self.options.cpu_offload or self.options.activation_offload == "cpu") and self.mesh.device.type == "cpu":
            log.info("the device is the CPU, so offloading to it saves nothing")
        if self.findings.unpackable and self.options.keep_attention:
            log.warning(
                f"{self.anatomy.family} runs its own attention, whose output cannot be kept; it is computed again"
            )
        if self.findings.unpackable:
            log.info(f"{self.anatomy.family} runs its own attention on padded rows, because {self.findings.unpackable}")
        if self.mesh.layout.tp * self.mesh.layout.tpsp > 1:
            whole = [w for w in self.weights if w.rule.split is None]
            part = sum(w.shape.numel() for w in whole) / sum(w.shape.numel() for w in self.weights)
            if part > 0.25:
                largest = max(whole, key=lambda w: w.shape.numel()).name
                log.warning(
                    f"the tensor axis cannot split {part:.0%} of the weights, such as {largest}; add fsdp to shard them"
                )


def state_of(model: Any) -> LaidOut:
    state = getattr(model, ATTRIBUTE, None)
    if state is None:
        raise ShardwrightError("this model has no layout; get it from sw.load, or pass it to sw.parallelize first")
    return state
