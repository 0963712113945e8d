"""The public calls. Each is made on all ranks, and works in a single plain process too."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwright.config.layout import is_auto
from shardwright.config.request import Tuning
from shardwright.errors import ShardwrightError
from shardwright.jobs.check.report import Report
from shardwright.jobs.quantize import settings as quantizing
from shardwright.maps.format import ShardingMap, grid_of
from shardwright.models import foreign, loading, offloading, packing, saving
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import state_of
from shardwright.plan import choices
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import control, job
from shardwright.step import optimizers, scoring, training
from shardwright.step.distillation import Distillation
from shardwright.step.objectives import Objective, OfLogprobs
from shardwright.weights.offload import Budget

M = TypeVar("M", bound=nn.Module)
DType = str | torch.dtype | None
_CHOICES = ("zero", "grad_checkpoint", "keep_attention", "activation_offload", "cpu_offload")


def load(
    model: str | PathLike[str],
    layout: str = "fsdp",
    dtype: DType = None,
    *,
    zero: int | None = None,
    grad_checkpoint: bool = False,
    keep_attention: bool = False,
    activation_offload: str | None = None,
    cpu_offload: bool = False,
    compile: bool = False,
    length: int | None = None,
    batch_size: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    config: dict[str, Any] | None = None,
    random_init: bool = False,
    broadcast: bool = False,
    trainable: bool = True,
    offload: str | None = None,
    max_memory: Budget = None,
    adapter: Any = None,
    packed: bool | str | None = None,
    reduce_dtype: DType = None,
) -> Any:
    """Loads a hub id or a folder, laid out and in eval mode. Each rank reads only its own slices.

    It takes `parallelize`'s options. `dtype` is the compute type: by default bfloat16 where the hardware is fast at
    it, else float32. `config` overrides entries of the model's config. With `broadcast`, only rank 0 needs the files.
    `offload` ("cpu", "disk" or "auto", within `max_memory`) keeps one frozen copy of the weights for each host, off
    the devices.

    `adapter` is a peft config or an adapter's folder, and so may `model` be; the result is then a peft model. With
    `packed` the base is frozen and stays quantized in memory: True keeps a checkpoint's own format, "nf4" makes one.
    """
    job.join()
    is_folder, kind = isinstance(adapter, str | PathLike), packing.parse(packed)
    if kind and offload not in (None, "disk"):
        raise ShardwrightError(f"offload={offload!r} holds weights decoded; with packed, use cpu_offload=True instead")
    blueprint = Blueprint.read(model, revision, trust_remote_code, config, broadcast, adapter if is_folder else None)
    new = None if adapter is None or is_folder else lambda _: adapter
    if new and blueprint.adapter:
        raise ShardwrightError(f"{model} is an adapter already; name its base, or leave adapter= out")
    given: dict[str, Any] = dict(
        zip(_CHOICES, (zero, grad_checkpoint, keep_attention, activation_offload, cpu_offload), strict=True)
    )
    if is_auto(layout):
        trains = trainable and not offload and bool(new or blueprint.adapter or not kind)
        layout, given = _automatic(blueprint, dtype, length, batch_size, given, trains, bool(offload), new, kind)
    options = loading.options(layout, dtype, **given, compile=compile, offload=offload, reduce_dtype=reduce_dtype)
    return loading.load(blueprint, options, random_init, trainable, max_memory, new, packed=kind)


def parallelize(
    model: M,
    layout: str = "fsdp",
    dtype: DType = None,
    *,
    zero: int | None = None,
    grad_checkpoint: bool = False,
    keep_attention: bool = False,
    activation_offload: str | None = None,
    cpu_offload: bool = False,
    compile: bool = False,
    length: int | None = None,
    batch_size: int | None = None,
    reduce_dtype: DType = None,
) -> M:
    """Lays out a model or a peft model in place, with rank 0's weights and its mode. Make the optimizer afterwards.

    `dtype` is the compute type, by default the model's own. `zero` is 3 by default. `keep_attention` and
    `activation_offload` ("cpu" or "disk") turn on `grad_checkpoint`. `length` and `batch_size` say what the layout
    "auto" is to be planned for. With `reduce_dtype="bfloat16"`, gradients are summed over ranks in half the bytes.
    """
    own = getattr(model, "dtype", torch.float32)
    checkpointing = grad_checkpoint or any(getattr(m, "gradient_checkpointing", False) for m in model.modules())
    given: dict[str, Any] = dict(
        zip(_CHOICES, (zero, checkpointing, keep_attention, activation_offload, cpu_offload), strict=True)
    )
    if is_auto(layout):
        layout, given = _automatic(Blueprint.of_model(model), dtype or own, length, batch_size, given, True, False)
    loading.parallelize(model, loading.options(layout, dtype, own, **given, compile=compile, reduce_dtype=reduce_dtype))
    return model


def _blueprint(model: Any, revision: str | None, trust_remote_code: bool) -> Blueprint:
    if isinstance(model, nn.Module):
        return Blueprint.of_model(model)
    return Blueprint.read(model, revision, trust_remote_code)


def _automatic(
    blueprint: Blueprint,
    dtype: DType,
    length: int | None,
    batch_size: int | None,
    given: dict[str, Any],
    trains: bool,
    offloads: bool,
    adapter: Callable[[Any], Any] | None = None,
    packed: str | None = None,
) -> tuple[str, dict[str, Any]]:
    """The user's loop sets the micro-batches, so the plan is for a rank's whole share at once."""
    from shardwright.plan.automatic import choose

    fixed = given | {"micro_batch_size": batch_size or job.size(), "cpu_offload": given.get("cpu_offload") or offloads}
    chosen = choose(blueprint, dtype, length, batch_size, fixed, not trains, adapter, packed)
    return chosen["layout"], {key: chosen[key] for key in _CHOICES} if trains else given


def automatic_layout(
    model: Any,
    dtype: DType,
    length: int | None,
    revision: str | None,
    trust_remote_code: bool,
    trains: bool = True,
    offloads: bool = False,
) -> str:
    """For the jobs that take a layout alone."""
    if model is None:
        raise ShardwrightError("the layout auto is chosen for a model; name one")
    blueprint = _blueprint(model, revision, trust_remote_code)
    return _automatic(blueprint, dtype, length, None, {}, trains, offloads)[0]


def forward_backward(
    model: nn.Module,
    batch: Any,
    micro_batch_size: int | None = None,
    local: bool = False,
    *,
    loss_fn: Callable[[Tensor], Tensor] | None = None,
    teacher: nn.Module | None = None,
) -> Tensor:
    """Returns the mean loss over the whole batch's labelled tokens, detached, and adds its gradient to `.grad`.

    Every rank passes the same whole batch, or with `local`, its data rank's own. The loss is the cross-entropy; or
    KL(teacher || model), for a `teacher` under the same layout; or what `loss_fn` makes of the table that
    `token_logprobs` gives, which with `local` is summed over the data ranks.
    """
    state = state_of(model)
    if loss_fn is not None and teacher is not None:
        raise ShardwrightError("loss_fn and teacher each set the loss; make a call with each, and their gradients add")
    if loss_fn is not None and not callable(loss_fn):
        raise ShardwrightError(f"loss_fn is of type {type(loss_fn).__name__}; give a function of the log-probabilities")
    objective: Objective | None = None if loss_fn is None else OfLogprobs(loss_fn)
    if teacher is not None:
        objective = Distillation(state, state_of(teacher))
    return training.forward_backward(state, batch, micro_batch_size, local, objective)


def token_logprobs(model: nn.Module, batch: Any, local: bool = False, *, micro_batch_size: int | None = None) -> Tensor:
    """Each label's log-probability, in the place of that label, and 0 where there is none: (rows, length).

    It is differentiable, except under `pp`, where `forward_backward` takes a `loss_fn`. Every rank must make the same
    loss of it. With `local`, each data rank gets its own rows, and the gradient is that of the sum of their losses.
    """
    return scoring.token_logprobs(state_of(model), batch, local, micro_batch_size)


def logits(model: nn.Module, batch: Any) -> Tensor:
    """Whole logits on every rank, without gradients, and 0 at padding. For small batches."""
    return scoring.logits(state_of(model), batch)


def data_rank(model: nn.Module) -> tuple[int, int]:
    """(index, count) of this rank's share of the data, for a sampler."""
    group = state_of(model).mesh.data
    return group.index, group.size


def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Clips the gradient, and returns the norm that it had over all ranks."""
    return training.clip_grad_norm(state_of(model), max_norm)


def make_optimizer(
    model: nn.Module, name: str = "adamw", *, lr: float, weight_decay: float = 0.0
) -> torch.optim.Optimizer:
    """The optimizers of `train`: "adamw", "muon" or "adamw8bit". Norms and biases are not decayed."""
    return optimizers.make(state_of(model), name, lr, weight_decay)


def save(
    model: nn.Module, path: str | PathLike[str], dtype: DType = None, *, merge: bool = False, tokenizer: Any = None
) -> None:
    """Writes a folder that `from_pretrained` opens. If it fails, what was at `path` is still there.

    Tensors keep the source's types, unless `dtype` is given or the model was loaded with `dtype="float32"`. Of a peft
    model it writes the adapter, or with `merge` the whole model with the adapter merged in. `tokenizer` is
    written in place of the source's.
    """
    job.join()
    saving.save(model, paths.given(path), devices.parse_dtype(dtype), merge, tokenizer)


def save_state(
    path: str | PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer, extra: Any = None
) -> None:
    """Writes a training checkpoint that any layout can resume: weights, optimizer, random state and rank 0's `extra`.

    `extra` may hold tensors, numbers, strings, lists, tuples and dicts. If it fails, what was at `path` is still there.
    """
    from shardwright.checkpoint.saving import CALL, Saving

    state = state_of(model)
    control.roll_call(CALL)
    Saving(paths.given(path), state, optimizer, extra, background=False).finish()


def load_state(path: str | PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    """Restores what `save_state` or `train` wrote, under any layout, and returns its `extra`."""
    from shardwright.checkpoint.loading import load

    return load(paths.given(path), state_of(model), optimizer)


def load_checkpoint(
    model: nn.Module, path: str | PathLike[str], strict: bool = True, broadcast: bool = False
) -> foreign.Loaded:
    """Fills a plain, DDP or FSDP2 model, on meta or not, from a file, an index, a folder or a hub id.

    The result has `missing_keys`, `unexpected_keys` and `misshapen_keys`, any of which `strict` refuses. With
    `broadcast`, only rank 0 needs the files.
    """
    return foreign.load_checkpoint(model, path if isinstance(path, str) else Path(path), strict, broadcast)


def offloaded() -> AbstractContextManager[None]:
    """Inside, `from_pretrained(..., device_map="cuda" | "cpu" | "disk" | "auto")` loads once for a host's ranks."""
    return offloading.offloaded()


def distribute(module: M, sharding_map: Any, mesh: Any = None) -> M:
    """Applies a `ShardingMap`, its file, or a dict of parameters' placements to any module, in place.

    `mesh` is a shape, nested ranks or a DeviceMesh; by default the map's own. Every rank then calls the module on the
    same whole inputs, and gets whole outputs.
    """
    from shardwright.maps import apply

    apply.distribute(module, sharding_map, mesh)
    return module


def autoshard(
    module: nn.Module,
    inputs: Any,
    mesh: Any,
    *,
    hardware: Any = None,
    memory: int | str | None = None,
    time_limit: float = 30,
    device: str | None = None,
) -> ShardingMap:
    """The map with the least predicted time for a forward and a backward on `inputs`. It needs no ranks or weights.

    `hardware` is a preset, a file or a dict; by default this machine, measured. `memory` is a rank's. The map's
    `prediction` has its time, memory, traffic and optimality gap.
    """
    from shardwright.maps.search import search
    from shardwright.plan import measure

    found = measure.resolve(hardware, memory, grid_of(mesh).size, device)
    return search.autoshard(module, inputs, mesh, found, time_limit)


def check(
    model: str | PathLike[str] | nn.Module | None = None,
    layout: str | Sequence[str] | None = None,
    *,
    mode: str = "all",
    length: int | None = None,
    dtype: DType = "float32",
    transform: Callable[[Any], Any] | None = None,
    data: Any = None,
    layers: int | None = None,
    bench_iters: int = 7,
    seed: int = 0,
    zero: int = 3,
    grad_checkpoint: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    sharding_map: Any = None,
    mesh: Any = None,
    inputs: Any = None,
) -> Report:
    """Runs a model under a layout beside plain transformers. Every rank gets the report, which has `.passed`.

    `transform(model)` returns the laid-out model with the user's own change. With no layout it gets a plain model,
    and what it returns is run by its own forward. With `sharding_map`, any module is checked on `inputs`.
    """
    from shardwright.jobs import selftest
    from shardwright.jobs.check import run

    layouts = [layout] if isinstance(layout, str) else list(layout or ())
    layouts = [
        automatic_layout(model, dtype, length, revision, trust_remote_code) if is_auto(name) else name
        for name in layouts
    ]
    values = mode, length, dtype, transform, data, layers, bench_iters, seed, zero, grad_checkpoint
    return selftest.check(
        model, run.Settings(layouts, *values, revision, trust_remote_code, sharding_map, mesh, inputs)
    )


def plan(
    model: str | PathLike[str] | nn.Module,
    *,
    ranks: int | None = None,
    hardware: Any = None,
    memory: int | str | None = None,
    length: int | str | None = None,
    batch_size: int | None = None,
    layout: str | None = None,
    top: int = 10,
    plot: str | PathLike[str] | None = None,
    dtype: DType = None,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    lora: int | None = None,
    lora_targets: str | None = None,
    qlora: bool = False,
) -> choices.Report:
    """Predicts what fits and what is fastest, as the command does. It needs no ranks and no weights."""
    from shardwright.plan import request

    with job.alone():
        blueprint = _blueprint(model, revision, trust_remote_code)
    sizes, tuning = (ranks, hardware, memory, length, batch_size), Tuning(lora, lora_targets, qlora)
    return request.plan(blueprint, *sizes, layout, top, plot, dtype, device, tuning)


def quantize(
    model: str | PathLike[str] | nn.Module,
    data: Any = None,
    *,
    out: str | PathLike[str],
    samples: int = quantizing.Settings.samples,
    length: int | None = None,
    scheme: str | None = None,
    group_size: int | str | None = None,
    method: str | None = None,
    recipe: str | PathLike[str] | None = None,
    ignore: str | Sequence[str] = (),
    held_out: int = 0,
    shuffle: bool = True,
    seed: int = 0,
    column: str | None = None,
    offload: str | None = None,
    max_memory: int | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tokenizer: Any = None,
    dtype: DType = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    kv_cache: str | None = None,
) -> quantizing.Report:
    """Writes a quantized copy of a model to `out`, as the command does. Every rank passes the whole data set.

    A model that is already loaded, as by `offloaded`, is read and not changed. `data` may be a `datasets.Dataset` or
    a list of rows. `tokenizer` is for a model whose folder has none.
    """
    from shardwright.jobs.quantize import run
    from shardwright.jobs.quantize.recipe import resolve

    names = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    resolved = resolve(None if recipe is None else Path(recipe), method, scheme, group_size, names, kv_cache)
    values = samples, length, shuffle, seed, column, held_out, offload or "auto", max_memory, resume, overwrite
    settings = quantizing.Settings(str(out), resolved, names, *values)
    return run.quantize(model, data, settings, dtype, revision, trust_remote_code, tokenizer)
