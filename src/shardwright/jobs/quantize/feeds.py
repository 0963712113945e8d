"""Finds where a scale for each channel can move from one layer's output into the weights that read it.

Nothing is known of a family. Each likely producer of an input is tried with scales that are powers of two, which
change no digit, and is kept if the block's output stays the same.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ModelSpec, is_stacked
from shardwright.jobs.quantize.targets import weights_of
from shardwright.jobs.quantize.wiring import Trace

Tensors = Mapping[str, Tensor]
NEAREST_LAYERS = 3  # before an input, that may have made it


@dataclass(frozen=True)
class Feed:
    """A producer layer and the weights that read its output, between which a scale for each channel can move."""

    producer: str  # a norm or a linear layer. Its last `count` outputs are meant
    dim: int  # of its weight, along which they lie
    count: int
    channels: Tensor  # for each input of the readers, which of those it is. Grouped heads repeat some
    readers: dict[str, int]  # each weight, and the dim of its inputs
    layers: list[str]  # the modules that have those weights
    offset: int = 0  # Gemma's norms multiply by their weight plus 1

    def folded(self, tensors: Tensors, scales: Tensor) -> dict[str, Tensor]:
        """Divides the producer's outputs by `scales`, multiplies the readers' inputs, and returns the changed tensors.

        The readers' weights come back in float32, and make up for a norm's rounding to its own type.
        """
        key, bias = f"{self.producer}.weight", f"{self.producer}.bias"
        weight = tensors[key].to(torch.float32, copy=True)
        rows = weight.movedim(self.dim, -1)[..., -self.count :]
        if weight.ndim == 1:
            before = rows + self.offset
            rows.copy_((before / scales - self.offset).to(tensors[key].dtype))
            exact = before / (rows + self.offset)
            scales = exact.where(exact.isfinite(), scales)
        else:
            rows /= scales
        changed = {key: weight.to(tensors[key].dtype) if weight.ndim == 1 else weight}
        if bias in tensors:
            changed[bias] = tensors[bias].clone()
            changed[bias][-self.count :] /= scales
        for name, dim in self.readers.items():
            changed[name] = (tensors[name].movedim(dim, -1) * scales[self.channels]).movedim(-1, dim).contiguous()
        return changed


def find(
    spec: ModelSpec, tensors: Tensors, wanted: Mapping[str, object], run: Callable[[Tensors], Trace]
) -> list[Feed]:
    """Finds the feeds that a layer of `wanted` reads. `run` traces the block with some of its tensors changed."""
    trace, readers = run({}), dict[object, dict[str, tuple[str, int]]]()
    for name, x in trace.inputs.items():
        module = spec.model.get_submodule(name)
        if x is None or not (is_stacked(module) or f"{name}.weight" in tensors):
            continue
        key = weights_of(name, module)[0]
        dim = -2 if isinstance(module, Conv1D) or getattr(module, "is_transposed", False) else -1
        if tensors[key].ndim > 1 and tensors[key].shape[dim] == x.shape[-1]:
            readers.setdefault((x.data_ptr(), x.shape[-1]), {})[name] = key, dim
    feeds = []
    for layers in readers.values():
        if any(name in wanted for name in layers):
            likely = _candidates(spec, tensors, trace, list(layers), dict(layers.values()))
            if feed := next((one for one in likely if _holds(one, tensors, trace, run)), None):
                feeds.append(feed)
    return feeds


def _candidates(
    spec: ModelSpec, tensors: Tensors, trace: Trace, layers: list[str], readers: dict[str, int]
) -> Iterator[Feed]:
    used, (key, dim) = list(trace.inputs), next(iter(readers.items()))
    size = tensors[key].shape[dim]
    columns = torch.arange(size, device=tensors[key].device)
    earlier = [name for name in reversed(used[: used.index(layers[0])]) if f"{name}.weight" in tensors]
    norms = [name for name in earlier if tensors[f"{name}.weight"].ndim == 1]
    for name in norms[:2]:
        if size % (count := len(tensors[f"{name}.weight"])) == 0:
            yield from (Feed(name, 0, count, columns % count, readers, layers, offset) for offset in (0, 1))
    ways = {size: columns}
    for mixer in spec.attentions:
        if layers[0].startswith(f"{mixer.name}.") and mixer.kv_heads < mixer.heads and size % mixer.heads == 0:
            width, repeats = size // mixer.heads, mixer.heads // mixer.kv_heads
            ways[size // repeats] = columns // (width * repeats) * width + columns % width
    for name in [name for name in earlier if isinstance(spec.model.get_submodule(name), LINEAR)][:NEAREST_LAYERS]:
        along = int(isinstance(spec.model.get_submodule(name), Conv1D))
        for count, channels in ways.items():
            if count <= tensors[f"{name}.weight"].shape[along]:
                yield Feed(name, along, count, channels, readers, layers)


def _holds(feed: Feed, tensors: Tensors, trace: Trace, run: Callable[[Tensors], Trace]) -> bool:
    key, start = f"{feed.producer}.weight", {}
    if feed.offset:  # only such a weight is scaled without rounding
        trace = run(start := {key: torch.zeros_like(tensors[key])})
    scales = 2.0 ** (torch.arange(feed.count, device=feed.channels.device) * 2 % 5 - 2)
    scaled = run(feed.folded({**tensors, **start}, scales))
    before, after = trace.inputs[feed.layers[0]], scaled.inputs[feed.layers[0]]
    assert before is not None and after is not None
    return bool(
        (after * scales[feed.channels] - before).norm() < 1e-3 * before.float().norm()
        and (scaled.end - trace.end).float().norm() < 1e-3 * (trace.end - trace.start).float().norm()
    )
