"""Saves a model as an ordinary Hugging Face folder, one tensor at a time."""

import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError, some
from shardwright.families import internals, peft
from shardwright.formats import stochastic
from shardwright.models import config, keeping, lora, merging, overrides, serving
from shardwright.models.card import Card
from shardwright.models.loading import layer_of, saved_buffers
from shardwright.models.origin import ORIGIN, Origin
from shardwright.models.precision import Precision
from shardwright.parallel.mesh import NESTING
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.runtime import model_files, output, private
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import announced
from shardwright.weights import writing
from shardwright.weights.files import Readable
from shardwright.weights.pieces import Collector, Piece, piece_of
from shardwright.weights.quantized.scheme import Scheme


def _first_copy(name: str, x: Tensor) -> list[Piece]:
    """Of a parameter that someone else has placed: this rank's piece, unless an earlier rank holds the same."""
    if (piece := piece_of(name, x)) is None:
        raise ShardwrightError(
            "this model has strided or partial parameters; save it with torch.distributed.checkpoint"
        )
    if not isinstance(x, DTensor):
        return [] if job.rank() else [piece]
    axes = zip(x.device_mesh.get_coordinate() or (), x.placements, strict=True)
    return [] if any(index for index, placement in axes if placement.is_replicate()) else [piece]


def first_copies(model: Any) -> list[Piece]:
    """Returns the pieces that this rank is to save. Over all ranks they cover each tensor of the state dict once."""
    state: ParallelState | None = getattr(model, ATTRIBUTE, None)
    if state is None:
        mine = [piece for name, p in model.named_parameters() for piece in _first_copy(name, p)]
        return mine if job.rank() else mine + saved_buffers(model)
    state.verify_unchanged()
    if state.options.offload:
        mine = [
            Piece.whole(w.name, w.parameter) for w in state.params if w.is_first_copy and not state.mesh.tensor.index
        ]
    else:
        mine = [Piece(w.name, w.shape, w.box, private.local(w.parameter)) for w in state.params if w.is_first_copy]
    if state.mesh.index(*NESTING) == 0:
        stage = state.mesh.pipeline.index
        mine += [piece for piece in saved_buffers(model) if state.stages_of(piece.name)[0] == stage]
    return mine


@announced("saving the model")
def save(model: Any, path: Path, dtype: torch.dtype | None, merge: bool = False, tokenizer: Any = None) -> None:
    """Saves a model under any layout, or its adapters unless `merge` is set. All ranks call it."""
    control.roll_call("sw.save")
    model = peft.unwrapped(model)
    origin = Origin.of(model)
    origin = origin if tokenizer is None else replace(origin, tokenizer=tokenizer)
    if dtype is None and hasattr(model, ATTRIBUTE) and getattr(model, ATTRIBUTE).options.saves_float32:
        dtype = torch.float32
    if peft.configs(model) and not merge:
        _save_adapters(model, path, Precision(model, origin, dtype))
    else:
        write(model, first_copies(model), origin, path, dtype)


def write(model: Any, pieces: list[Piece], origin: Origin, path: Path, dtype: torch.dtype | None) -> None:
    """Writes a model folder from each rank's `pieces`, under the origin's keys, with any adapters merged in.

    `model` gives the config and the structure, and may be on meta. By default each tensor gets its origin's type.
    """
    merging.verify_mergeable(model)
    collector, precision = Collector("sw.save", pieces), Precision(model, origin, dtype)
    held_as = {peft.plain_name(name): name for name in collector.dtypes if not peft.adapter_of(name)}
    held_as |= {peft.replaced_name(name) or "": name for name in collector.dtypes if peft.is_copy(name)}
    dtypes = {name: precision.dtype(key, collector.dtypes[key]) for name, key in held_as.items()}

    def collect(name: str) -> Tensor | None:
        if layers := merging.layers_on(model, held_as[name]):
            return _merged(collector, precision, held_as[name], layers)
        return _collected(collector, precision, held_as[name])

    requantizer = keeping.Requantizer(origin) if origin.scheme else None
    rounded = control.from_first("sw.save", lambda: list(requantizer.sources) if requantizer else [])
    plain = {name: dtype for name, dtype in dtypes.items() if name not in rounded}
    groups = control.from_first("sw.save", lambda: _groups(model, origin, plain))

    def tensors() -> Iterable[dict[str, Tensor]]:
        for names in groups:
            found = {name: tensor for name in names if (tensor := collect(name)) is not None}
            if found and names[0] in origin.keys:
                yield {origin.keys[name]: tensor for name, tensor in found.items()}
            elif found and internals.converts_keys(model):
                yield internals.revert_weight_conversion(model, found)
            else:
                yield found
        for name in rounded:
            values = collector.collect(held_as[name], torch.float32)
            yield requantizer.tensors(name, values) if requantizer and values is not None else {}
        if requantizer:
            requantizer.tell()

    sizes: Counter[torch.dtype] = Counter()
    for name, key in held_as.items():
        sizes[dtypes[name]] += collector.shapes[key].numel()
    main_dtype = next(kind for kind, _ in sizes.most_common() if kind.is_floating_point)
    described = partial(
        describe, model, origin.folder, dtype=main_dtype, tokenizer=origin.tokenizer, scheme=origin.scheme
    )
    copied = requantizer.copied if requantizer else origin.carried
    count = len(dtypes) + len(origin.carried)
    _write_on_first(_staged(path, origin, is_adapter=False), tensors(), count, copied, described)


def _collected(collector: Collector, precision: Precision, name: str) -> Tensor | None:
    """Gathers a tensor on rank 0, in its saved type."""
    held = collector.dtypes[name]
    if precision.is_cast(name, held):
        return collector.collect(name, precision.dtype(name, held))
    tensor = collector.collect(name, held)
    return None if tensor is None else precision.convert(name, tensor)


def _merged(collector: Collector, precision: Precision, name: str, layers: dict[str, Any]) -> Tensor | None:
    """Gathers a weight on rank 0 and adds its adapters. No forward saw the sum, so it is rounded stochastically."""
    weight = collector.collect(name, collector.dtypes[name])
    if weight is not None:
        source = precision.unchanged_source(name, weight)
        weight = (weight if source is None else source).float()
    for path, layer in layers.items():
        for adapter in (adapter for adapter in layer.active_adapters if adapter in layer.lora_A):
            own: Any = [collector.collect(f"{path}.{part}", torch.float32) for part in merging.parts(layer, adapter)]
            if weight is not None:
                merging.merge(layer, adapter, weight, own)
    dtype = precision.dtype(name, collector.dtypes[name])
    return None if weight is None else stochastic.rounded(weight, dtype, peft.plain_name(name))


def verify_room(model: Any, path: Path, merge: bool = False) -> None:
    """Refuses now the folder that `save` would refuse after the training. All ranks call it."""
    model = peft.unwrapped(model)

    def verify() -> None:
        with output.owning(path) as owner:
            owner.verify_kind(bool(peft.configs(model)) and not merge, getattr(model, ORIGIN).folder)

    control.from_first("sw.save", verify)


@contextmanager
def _staged(path: Path, origin: Origin, is_adapter: bool) -> Iterator[Path]:
    with output.owning(path) as owner:
        owner.verify_kind(is_adapter, origin.folder)
        with owner.staged(origin.tokenizer is None, origin.folder) as folder:
            yield folder
            (origin.card or replace(Card.of_source(origin.folder), figures={})).write(folder)


def adapter_ties(model: Any) -> dict[str, str]:
    """Gathers the ties between adapters' tensors from all pipeline stages. All ranks call it."""
    return {name: first for theirs in control.gather("sw.save", peft.ties(model)) for name, first in theirs.items()}


def _save_adapters(model: Any, path: Path, precision: Precision) -> None:
    origin, ties = precision.origin, adapter_ties(model)
    if changed := overrides.changing_outputs(origin.overrides):
        log.warning(f"load this adapter's base with the same {some(changed)} in other tools, or save with merge=True")
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained |= lora.resized_weights(model, origin.folder).keys()  # as peft does, or the new rows would be lost
    mine = [piece for piece in first_copies(model) if piece.name in trained or lora.belongs(model, piece.name)]
    collector = Collector("sw.save", mine)
    tensors: Any = {name: _collected(collector, precision, name) for name in collector.dtypes}

    def write_all() -> None:
        with _staged(path, origin, is_adapter=True) as folder:
            lora.write_configs(model, folder)
            lora.write_weights(tensors, ties, folder, origin.base(model, [*tensors, *ties]))
            _write_generation(model, folder)
            _write_tokenizer(origin.folder, folder, origin.tokenizer)

    control.from_first("sw.save", write_all)


def _groups(model: Any, origin: Origin, dtypes: dict[str, torch.dtype]) -> list[list[str]]:
    """Tensors go alone, widest types first and then by name. Those that are stored fused go a layer at a time."""
    groups = defaultdict(list)
    converts = internals.converts_keys(model)
    for name in sorted(dtypes, key=lambda name: (-dtypes[name].itemsize, internals.dot_natural_key(name))):
        layer = layer_of(name) if converts and name not in origin.keys else None
        groups[layer or name].append(name)
    return list(groups.values())


def _write_on_first(
    staging: AbstractContextManager[Path],
    tensors: Iterable[dict[str, Tensor]],
    count: int,
    carried: Mapping[str, Readable],
    finish: Callable[[Path], None],
) -> None:
    """All ranks run through `tensors`, which may be a collective. Rank 0 writes them, `carried`, and `finish`."""

    def steps() -> Generator[None, dict[str, Tensor] | None, None]:
        with staging as folder:
            with writing.Shards(folder, count) as shards:
                while (group := (yield)) is not None:
                    for key in list(group):
                        shards.add(key, group.pop(key))
                shards.copy(carried)
            finish(folder)
        yield

    # The other ranks hear how each step went, so that a full disk stops them too.
    with closing(steps()) as writer:
        for group in chain([None], tensors, [None]):
            control.from_first("sw.save", partial(writer.send, group))


def describe(
    model: Any,
    source: Path | None,
    folder: Path,
    dtype: torch.dtype,
    tokenizer: Any = None,
    scheme: Scheme | None = None,
) -> None:
    """Writes all but the weights: the config, the generation config, the tokenizer and any code."""
    config.write(model, source, folder, dtype, scheme)
    copy_files(source, folder, [name for name in model_files.FORMAT if scheme and not (folder / name).exists()])
    _write_generation(model, folder)
    _write_tokenizer(source, folder, tokenizer)


def _write_generation(model: Any, folder: Path) -> None:
    if getattr(model, "generation_config", None) is not None:
        # Its `save_pretrained` rejects settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _write_tokenizer(source: Path | None, folder: Path, tokenizer: Any) -> None:
    """Copies the source's tokenizer, processor and code. `tokenizer` is written in place of the first."""
    names = [] if source is None else [*model_files.companions(source), *model_files.own_code(source)]
    if tokenizer is not None:
        is_same = tokenizer.chat_template in (None, source and model_files.tokenizer_template(source))
        kept = ["chat_template.json"] if is_same else []
        names = [name for name in names if name in kept or name.partition("/")[0] not in model_files.TOKENIZER]
    copy_files(source, folder, names)
    try:
        if tokenizer is not None:
            serving.save_tokenizer(tokenizer, folder)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def copy_files(source: Path | None, folder: Path, names: Iterable[str]) -> None:
    """Copies those of these files that `source` has."""
    for name in names:
        if source is not None and (source / name).is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)
