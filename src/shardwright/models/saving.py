"""Saves a model as an ordinary Hugging Face folder, one tensor at a time."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError
from shardwright.families import internals, peft
from shardwright.models import config, lora, merging, serving
from shardwright.models.foreign import box_of
from shardwright.models.loading import ORIGIN, Origin, layer_of, saved_buffers
from shardwright.parallel.mesh import NESTING
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.runtime import output, private
from shardwright.runtime.comm import control, job
from shardwright.runtime.progress import announced
from shardwright.weights import hub, writing
from shardwright.weights.files import Readable
from shardwright.weights.pieces import Collector, Piece


def _is_first(x: Tensor) -> bool:
    if not isinstance(x, DTensor):
        return job.rank() == 0
    if box_of(x) is None:
        raise ShardwrightError(
            "this model has strided or partial parameters; save it with torch.distributed.checkpoint"
        )
    return not any(
        index for index, p in zip(x.device_mesh.get_coordinate() or (), x.placements, strict=True) if p.is_replicate()
    )


def first_copies(model: Any) -> list[Piece]:
    """The pieces that this rank answers for. Over all ranks they cover each tensor of the state dict once."""
    state: ParallelState | None = getattr(model, ATTRIBUTE, None)
    if state is None:
        boxes = {name: (p, box_of(p)) for name, p in model.named_parameters() if _is_first(p)}
        mine = [Piece(name, p.shape, box, private.local(p)) for name, (p, box) in boxes.items() if box is not None]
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
    control.roll_call("sw.save")
    model = peft.unwrapped(model)
    origin = getattr(model, ORIGIN, None) or Origin(hub.locate_cached(model.config.name_or_path), {})
    if loss := getattr(model, lora.INCOMPLETE, None):
        raise ShardwrightError(loss)
    origin = origin if tokenizer is None else replace(origin, tokenizer=tokenizer)
    if peft.configs(model) and not merge:
        _save_adapters(model, path, dtype, origin)
        return
    merging.verify_mergeable(model)
    if dtype is None and hasattr(model, ATTRIBUTE) and getattr(model, ATTRIBUTE).options.saves_float32:
        dtype = torch.float32
    collector = Collector("sw.save", first_copies(model))
    held_as = {peft.plain_name(name): name for name in collector.dtypes if not peft.adapter_of(name)}
    dtypes = {
        name: (dtype if collector.dtypes[key].is_floating_point else None)
        or origin.dtypes.get(name, collector.dtypes[key])
        for name, key in held_as.items()
    }

    def collect(name: str) -> Tensor | None:
        if not (layers := merging.layers_on(model, held_as[name])):
            return collector.collect(held_as[name], dtypes[name])
        wide = partial(collector.collect, dtype=torch.float32)
        weight = wide(held_as[name])
        for path, layer in layers.items():
            for adapter in (adapter for adapter in layer.active_adapters if adapter in layer.lora_A):
                a, b = (wide(f"{path}.lora_{side}.{adapter}.weight") for side in "AB")
                if weight is not None and a is not None and b is not None:
                    merging.merge(layer, adapter, weight, a, b)
        return None if weight is None else weight.to(dtypes[name])

    groups = control.from_first("sw.save", lambda: _groups(model, origin, dtypes))

    def tensors() -> Iterable[dict[str, Tensor]]:
        for names in groups:
            found = {name: tensor for name in names if (tensor := collect(name)) is not None}
            if found and names[0] in origin.keys:
                yield {origin.keys[name]: tensor for name, tensor in found.items()}
            elif found and internals.converts_keys(model):
                yield internals.revert_weight_conversion(model, found)
            else:
                yield found

    sizes: Counter[torch.dtype] = Counter()
    for name, key in held_as.items():
        sizes[dtypes[name]] += collector.shapes[key].numel()
    main_dtype = next(kind for kind, _ in sizes.most_common() if kind.is_floating_point)
    described = partial(describe, model, origin.folder, dtype=main_dtype, tokenizer=origin.tokenizer)
    _write(_staged(path, origin), tensors(), len(dtypes), origin.carried, described)


@contextmanager
def _staged(path: Path, origin: Origin) -> Iterator[Path]:
    with output.owning(path) as owner, owner.staged(origin.tokenizer is None, origin.folder) as folder:
        yield folder


def _save_adapters(model: Any, path: Path, dtype: torch.dtype | None, origin: Origin) -> None:
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if (stored := _stored_vocabulary(origin)) not in (None, model.config.get_text_config().vocab_size):
        trained |= lora.vocabulary_weights(model, stored).keys()  # as peft does, or the new rows would be lost
    mine = [piece for piece in first_copies(model) if piece.name in trained or lora.belongs(model, piece.name)]
    collector = Collector("sw.save", mine)
    tensors: Any = {name: collector.collect(name, dtype or held) for name, held in collector.dtypes.items()}

    def write_all() -> None:
        with _staged(path, origin) as folder:
            lora.write_configs(model, folder)
            lora.write_weights(tensors, folder, origin.base)
            _write_generation(model, folder)
            _write_tokenizer(origin.folder, folder, origin.tokenizer)

    control.from_first("sw.save", write_all)


def _stored_vocabulary(origin: Origin) -> Any:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads((origin.folder / "config.json").read_bytes())  # type: ignore[operator]
        return (stored.get("text_config") or stored)["vocab_size"]
    return None


def _groups(model: Any, origin: Origin, dtypes: dict[str, torch.dtype]) -> list[list[str]]:
    """Tensors go alone, widest types first. Those that are stored fused or split go a layer at a time."""
    groups = defaultdict(list)
    converts = internals.converts_keys(model)
    for name in sorted(dtypes, key=lambda name: -dtypes[name].itemsize):
        layer = layer_of(name) if converts and name not in origin.keys else None
        groups[layer or name].append(name)
    return list(groups.values())


def _write(
    staging: AbstractContextManager[Path],
    tensors: Iterable[dict[str, Tensor]],
    count: int,
    carried: Mapping[str, Readable],
    finish: Callable[[Path], None],
) -> None:
    """All ranks run through `tensors`, which may be a collective. Rank 0 writes them, `carried`, and `finish`."""

    def steps() -> Generator[None, dict[str, Tensor] | None, None]:
        with staging as folder:
            with writing.Shards(folder, count + len(carried)) as shards:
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


def describe(model: Any, source: Path | None, folder: Path, dtype: torch.dtype, tokenizer: Any = None) -> None:
    """Writes all but the weights: the config, the generation config, the tokenizer and any code."""
    config.write(model, source, folder, dtype)
    _write_generation(model, folder)
    _write_tokenizer(source, folder, tokenizer)
    if hasattr(model.config, "auto_map"):
        copy_files(source, folder, "*.py")


def _write_generation(model: Any, folder: Path) -> None:
    if getattr(model, "generation_config", None) is not None:
        # Its `save_pretrained` rejects settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _write_tokenizer(source: Path | None, folder: Path, tokenizer: Any) -> None:
    if tokenizer is None:
        copy_files(source, folder, *hub.COMPANIONS)
    else:
        copy_files(
            source, folder, "*processor_config.json", *(() if tokenizer.chat_template else ["chat_template.json"])
        )
        serving.save_tokenizer(tokenizer, folder)


def copy_files(source: Path | None, folder: Path, *patterns: str) -> None:
    if source is None:
        return
    for pattern in patterns:
        for file in filter(Path.is_file, source.glob(pattern)):
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
