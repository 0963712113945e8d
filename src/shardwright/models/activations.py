"""Makes a loaded model quantize its activations and its cache, as its config of compressed-tensors says."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from shardwright.config.rounding import Rounding
from shardwright.errors import ShardwrightError
from shardwright.families.hooks import change_cached, change_input
from shardwright.formats.activations import Rounder, suffixes
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.comm.collectives import Group
from shardwright.weights import files
from shardwright.weights.quantized.scheme import Scheme


def rounders(call: str, wanted: Mapping[str, Rounding], scales: Mapping[str, files.Readable]) -> dict[str, Rounder]:
    """Makes a rounder of rank 0's `scales` for each `<layer>.input`, `<attention>.k` or `.v`. All ranks call it."""

    def read() -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = {name: {} for name in wanted}
        for name, suffix in ((name, suffix) for name, rounding in wanted.items() for suffix in suffixes(rounding)):
            if (source := scales.get(f"{name}_{suffix}")) is None or source.shape.numel() != 1:
                raise ShardwrightError(f"the checkpoint lacks the one {name}_{suffix} of its config; fetch it again")
            found[name][suffix] = float(files.read(source))
        return found

    device = job.join().device
    return {
        name: Rounder(wanted[name], {suffix: torch.tensor([x], device=device) for suffix, x in values.items()})
        for name, values in control.from_first(call, read).items()
    }


def _rounds(scheme: Scheme) -> bool:
    return scheme.method == "compressed-tensors" and scheme.rounds_activations and not scheme.config.get("dequantize")


def groups_by_target(scheme: Scheme) -> dict[str, dict[str, Any]]:
    """Returns the config's groups, if it has transformers quantize activations."""
    groups = scheme.groups() if _rounds(scheme) else ()
    return {target: group for group in groups for target in group.get("targets") or ()}


@contextmanager
def explained(blueprint: Blueprint) -> Iterator[None]:
    """Names the model in the refusal of a rounding."""
    try:
        yield
    except ShardwrightError as error:
        raise ShardwrightError(f"we cannot quantize the activations of {blueprint.name} as it asks: {error}") from None


def wanted(blueprint: Blueprint) -> dict[str, Rounding]:
    """Finds the activations that plain transformers would quantize, but for the inputs of stacked experts."""
    scheme = blueprint.scheme
    if not _rounds(scheme):
        return {}
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
    from compressed_tensors.utils import is_match, match_targets

    groups, cache, found = groups_by_target(scheme), scheme.config.get("kv_cache_scheme"), {}
    with explained(blueprint):
        for name, module in blueprint.build(torch.float32).named_modules():
            if isinstance(module, nn.Linear) and is_match(
                name, module, list(groups), scheme.config.get("ignore") or ()
            ):
                if inputs := groups[match_targets(name, module, list(groups))[0]].get("input_activations"):
                    found[f"{name}.input"] = Rounding.of_activations(inputs)
            elif cache and is_cached_attention_module(module):
                found |= dict.fromkeys((f"{name}.k", f"{name}.v"), Rounding.of_activations(cache))
    return found


class SplitRounder:
    """Rounds a layer's input as one device does, also where tensor parallelism has split its channels among ranks."""

    def __init__(self, rounder: Rounder, channels: int, ranks: Group) -> None:
        self._rounder, self._channels, self._ranks = rounder, channels, ranks
        self._start: int | None = None  # of this rank's channels

    def __call__(self, x: Tensor) -> Tensor:
        width, rounding = x.shape[-1], self._rounder.rounding
        if width == self._channels or not rounding.dynamic:
            return self._rounder(x)
        if self._start is None:
            widths = collectives.all_gather(x.new_full((), width, dtype=torch.int64), self._ranks)
            self._start = int(widths[: self._ranks.index].sum())
        size, first, before = width, 0, 0
        if rounding.size:  # zeros fill up the groups that are cut, and change no range
            size, (first, before) = rounding.size, divmod(self._start, rounding.size)
        x = pad(x, (before, -(before + width) % size))
        groups = x.detach().float().unflatten(-1, (-1, size))
        mine = slice(first, first + groups.shape[-2])
        ends = groups.new_zeros(2, *x.shape[:-1], self._channels // (rounding.size or self._channels), 1)
        ends[0, ..., mine, :], ends[1, ..., mine, :] = -groups.amin(-1, True), groups.amax(-1, True)
        below, above = collectives.all_gather(ends, self._ranks).amax(0)[..., mine, :]
        return self._rounder(x, (-below, above))[..., before : before + width]


def install(model: Any, roundings: Mapping[str, Rounding], scales: Mapping[str, files.Readable], ranks: Group) -> None:
    """Hooks the roundings into a model, whose channels `ranks` may split. All ranks call it."""
    if not roundings:
        return
    found = rounders("sw.load", roundings, scales)

    def round_cache(name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return found[f"{name}.k"](k), found[f"{name}.v"](v)

    modules = dict(model.named_modules())
    for (name, _, kind), rounder in ((key.rpartition("."), rounder) for key, rounder in found.items()):
        if kind == "input" and name in modules:  # a stage has only its own
            layer = modules.get(f"{name}.base_layer", modules[name])
            change_input(layer, SplitRounder(rounder, layer.in_features, ranks))
        elif kind == "k" and name in modules:
            change_cached(modules[name], partial(round_cache, name))
