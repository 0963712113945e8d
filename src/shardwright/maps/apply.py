"""Applies a sharding map to a module, in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardwright.errors import ShardwrightError, some
from shardwright.families.internals import Conv1D
from shardwright.maps.format import Placements, ShardingMap, grid_of, matching
from shardwright.maps.moves import reduce_partials, whole, without_partials
from shardwright.maps.operators import Operators
from shardwright.runtime import private, seeds
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.patching import wrap_forward

CALL = "sw.distribute"
Pins = dict[str, tuple[str, Placements]]  # by argument: the map's entry, and its placements


def _resolve(
    entries: Mapping[str, Placements], names: Sequence[str], what: str, axes: int
) -> dict[tuple[str, str], tuple[str, Placements]]:
    """Expands a map's patterns into one entry for each (name, argument). An exact name overrides a pattern."""
    found: dict[tuple[str, str], tuple[str, Placements]] = {}
    for entry, placements in sorted(entries.items(), key=lambda item: "*" not in item[0]):
        pattern, _, argument = entry.partition(":")
        if len(placements) != axes:
            raise ShardwrightError(
                f"the map gives {entry!r} {len(placements)} placements, and the mesh has {axes} axes; give one for each"
            )
        if not (matches := matching(pattern, names)):
            raise ShardwrightError(f"the map's {entry!r} matches no {what}; they have names such as {some(names[-3:])}")
        for name in matches:
            other, theirs = found.get((name, argument), (entry, placements))
            if theirs != placements and "*" in entry:
                raise ShardwrightError(f"the map's {other!r} and {entry!r} disagree on {name}; narrow one of them")
            found[name, argument] = entry, placements
    return found


def _fitted(entry: str, placements: Placements, x: Tensor) -> Placements:
    """Checks that `x` has each sharded dim, and makes negative dims positive."""
    if any(isinstance(p, Shard) and not -x.ndim <= p.dim < x.ndim for p in placements):
        raise ShardwrightError(
            f"the map's {entry!r} shards a dim that a tensor of shape {list(x.shape)} lacks; correct it"
        )
    return tuple(Shard(p.dim % x.ndim) if isinstance(p, Shard) else p for p in placements)


def _parameters(module: nn.Module, found: ShardingMap, axes: int) -> dict[nn.Parameter, Placements]:
    """Returns the placements of every parameter. Those that the map does not name are replicated."""
    named = dict(module.named_parameters(remove_duplicate=False))
    if any(isinstance(p, DTensor) for p in named.values()) or hasattr(module, "_shardwright"):
        raise ShardwrightError("this module is already laid out; build it again to give it a map")
    chosen: dict[nn.Parameter, tuple[str, Placements]] = {}
    for (name, _), (entry, given) in _resolve(found.parameters, list(named), "parameter", axes).items():
        placements = _fitted(entry, given, named[name])
        if placements != without_partials(placements):
            raise ShardwrightError(f"the map's {entry!r} makes a parameter a partial sum; use Replicate or Shard")
        if (first := chosen.setdefault(named[name], (entry, placements)))[1] != placements:
            raise ShardwrightError(f"the map's {first[0]!r} and {entry!r} disagree on one tied weight; keep one")
    return {p: chosen[p][1] if p in chosen else (Replicate(),) * axes for p in named.values()}


def distribute(module: nn.Module, given: Any, mesh: Any) -> None:
    """Shards a module in place as a sharding map says, broadcasting its weights and buffers from rank 0.

    All ranks call it. `given` is anything that `ShardingMap.load` takes. `mesh` defaults to the map's own.
    """
    device = job.join().device

    def read() -> Any:
        found = ShardingMap.load(given)
        if mesh is None and found.mesh is None:
            raise ShardwrightError("the map names no mesh; give one, such as 2x2")
        grid, names = grid_of(found.mesh if mesh is None else mesh), [name for name, _ in module.named_modules()]
        if grid.size != job.size():
            raise ShardwrightError(f"the mesh has {grid.size} ranks, and the job has {job.size()}; change one of them")
        pins = [_resolve(side, names, "module", grid.ndim) for side in (found.inputs, found.outputs)]
        return grid, _parameters(module, found, grid.ndim), pins

    grid, placed, (inputs, outputs) = control.together(CALL, read)
    if len(set(control.gather(CALL, repr((grid.tolist(), list(placed.values()), inputs, outputs))))) > 1:
        raise ShardwrightError("the ranks were given different modules, maps or meshes; give all the same")
    if grid.size == 1:
        module.to(device)
        return
    device_mesh = mesh if isinstance(mesh, DeviceMesh) else _device_mesh(grid, device)
    made = {}
    for old, placements in placed.items():
        value = (
            old.detach()
            if old.is_meta
            else collectives.broadcast(old.detach().to(device, copy=True).contiguous(), 0, collectives.everyone())
        )
        shards = distribute_tensor(value, device_mesh, placements, src_data_rank=None)
        made[old] = nn.Parameter(shards.clone(), old.requires_grad)
    operators = Operators(device_mesh)
    for name, part in module.named_modules():
        slots, buffers = private.parameter_slots(part), private.buffer_slots(part)
        slots.update({leaf: made[p] for leaf, p in slots.items() if p is not None})
        for leaf, buffer in buffers.items():
            if buffer is not None and not buffer.is_meta:
                buffers[leaf] = collectives.broadcast(buffer.to(device).contiguous(), 0, collectives.everyone())
        before, after = (
            {key: pin for (owner, key), pin in side.items() if owner == name} for side in (inputs, outputs)
        )
        wrap_forward(part, _Wrapper(part, operators, before, after, is_root=not name))


def _device_mesh(grid: Any, device: torch.device) -> DeviceMesh:
    """Returns the cached DeviceMesh for a grid of ranks.

    DTensor numbers an axis's shards in the order of its ranks, so the ranks must increase along each axis.
    """
    if any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim)):
        raise ShardwrightError(
            f"the ranks of the mesh {grid.tolist()} fall along an axis; order them so that they rise"
        )
    key: Any = ("mesh", repr(grid.tolist()))
    groups: Any = job.join().groups
    if key not in groups:
        groups[key] = DeviceMesh(device.type, grid.tolist())
    return groups[key]


class _Wrapper:
    """Wraps a module's forward to run under `Operators`, and to redistribute the inputs and outputs that the map names.

    Every submodule has one, so that it can be called alone, as activation checkpointing does.
    """

    def __init__(self, module: Any, operators: Operators, inputs: Pins, outputs: Pins, is_root: bool) -> None:
        self._module, self._operators, self._is_root = module, operators, is_root
        self._inputs, self._outputs, self._names = inputs, outputs, list(signature(module.forward).parameters)

    def _conv1d(self, x: Tensor) -> Tensor:
        with self._paused():
            return self._operators.linear(x, self._module.weight, self._module.bias, transposed=True)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._operators.paused = self._operators.paused, True
        try:
            yield
        finally:
            self._operators.paused = before

    def _pinned(self, values: dict[Any, Any], pins: Pins, names: list[str]) -> None:
        """Redistributes the tensors that `pins` names, in `values`, which is keyed by position or keyword."""
        for argument, (entry, placements) in pins.items():
            keys: list[Any] = [argument, *([names.index(argument)] if argument in names else [])]
            if argument.isdigit():
                keys = [int(argument), *names[int(argument) :][:1]]
            key = next((k for k in (keys if argument else values) if isinstance(values.get(k), Tensor)), None)
            if key is None:
                raise ShardwrightError(f"the map's {entry!r} names a tensor that this call does not have; correct it")
            values[key] = self._operators.pin(
                values[key], _fitted(entry, placements, values[key]), pins is self._inputs
            )

    def _agreed_seed(self, values: dict[Any, Any]) -> int | None:
        """Checks that all ranks gave the same inputs, and in training returns rank 0's seed for dropout."""
        plain = [x.detach() for x in private.leaves(values) if isinstance(x, Tensor) and not isinstance(x, DTensor)]
        marks = repr([(list(x.shape), float(x.flatten().double().cumsum(0).sum())) for x in plain])
        every = control.gather("a distributed module", (marks, seeds.draw() if self._module.training else None))
        if any(theirs != marks for theirs, _ in every):
            raise ShardwrightError(
                "the ranks gave the module different inputs; give each the whole, or a DTensor of its part"
            )
        return every[0][1]

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        operators = self._operators
        values: dict[Any, Any] = dict(enumerate(args)) | kwargs
        outermost, device = not operators.depth, job.join().device
        seed = self._agreed_seed(values) if outermost and self._is_root else None
        returns_whole = outermost and (self._is_root or not any(isinstance(x, DTensor) for x in private.leaves(values)))
        operators.depth += 1
        try:
            with self._paused():
                values = private.map_tensors(lambda x: x.to(device), values) if outermost and self._is_root else values
                self._pinned(values, self._inputs, self._names)
            positional = [values.pop(index) for index in range(len(args))]
            with operators if outermost else nullcontext(), seeds.seeded(seed, device):
                result = (self._conv1d if isinstance(self._module, Conv1D) else forward)(*positional, **values)
            with self._paused():
                return self._finished(result, returns_whole)
        finally:
            operators.depth -= 1
            if outermost:
                operators.forget()

    def _finished(self, result: Any, returns_whole: bool) -> Any:
        if not self._outputs:
            if isinstance(result, DTensor) and not returns_whole and not any(self._module.children()):
                return reduce_partials(result, result.device_mesh)
            return private.map_tensors(whole, result) if returns_whole else result
        values: dict[Any, Any] = (
            dict(result)
            if isinstance(result, Mapping)
            else dict(enumerate(result if isinstance(result, tuple | list) else [result]))
        )
        self._pinned(values, self._outputs, list(values) if isinstance(result, Mapping) else [])  # type: ignore[arg-type]
        if isinstance(result, Mapping):
            return type(result)(**values)
        made = list(values.values())
        return getattr(result, "_make", type(result))(made) if isinstance(result, tuple | list) else made[0]
