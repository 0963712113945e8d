"""The public calls. Each is made on all ranks, and works in a single plain process too."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import MISSING, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from shardwright.config.check import CheckOptions
from shardwright.config.data import named_or_in_memory
from shardwright.config.declaration import Options
from shardwright.config.layout import is_auto
from shardwright.config.online import CODE, named_or_code
from shardwright.config.plan import PlanOptions, SearchOptions
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.shared import ParallelOptions
from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError
from shardwright.generate import call as sampling
from shardwright.generate.requests import Completion
from shardwright.maps.format import ShardingMap
from shardwright.models import foreign, loading, offloading, quantized, saving
from shardwright.models.blueprint import Blueprint
from shardwright.models.outputs import Outputs
from shardwright.parallel.state import state_of
from shardwright.plan.automatic import choose_for_whole_batches
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import control, job
from shardwright.step import optimizers, scoring, training
from shardwright.step.distillation import Distillation
from shardwright.step.objectives import Objective, OfLogprobs
from shardwright.weights.offload import Budget

if TYPE_CHECKING:
    from shardwright.jobs.check.report import Report as CheckReport
    from shardwright.jobs.quantize.report import Report as QuantizeReport
    from shardwright.jobs.train.run import Report as TrainReport
    from shardwright.plan.choices import Report as PlanReport

M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])
DType = str | torch.dtype | None


def _keywords(group: type[Options]) -> Callable[[F], F]:
    """Shows a group's options in place of a call's `**options`, for `help` and for editors."""

    def show(call: F) -> F:
        signature = inspect.signature(call)
        *named, rest = signature.parameters.values()
        for name, one in group.declared().items():
            if name not in signature.parameters:
                default = rest.empty if one.default is MISSING else one.default
                named.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=one.annotation))
        vars(call)["__signature__"] = signature.replace(parameters=named)
        return call

    return show


@_keywords(ParallelOptions)
def load(
    model: str | PathLike[str],
    layout: str = "fsdp",
    dtype: DType = None,
    *,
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
    train_towers: bool = False,
    num_labels: int | None = None,
    **options: Any,
) -> Any:
    """Loads a hub id or a folder, laid out and in eval mode. Each rank reads only its own slices.

    It takes `parallelize`'s options. `dtype` is the compute type: by default bfloat16 where the hardware is fast at
    it, else float32. `config` overrides entries of the model's config. With `broadcast`, only rank 0 needs the files.
    `offload` ("cpu", "disk" or "auto", within `max_memory`) keeps one frozen copy of the weights for each host, off
    the devices.

    `adapter` is a peft config or an adapter's folder, and so may `model` be; the result is then a peft model. With
    `packed` the base is frozen and stays quantized in memory: True keeps a checkpoint's own format, "nf4" makes one.

    A vision-language model's towers are frozen, and read at the first image. `train_towers` trains them too.

    A sequence classifier loads as its own class. `num_labels` makes one of a language model, with a new head.
    """
    job.join()
    asked, is_folder, kind = ParallelOptions.of(options), isinstance(adapter, str | PathLike), quantized.parse(packed)
    if kind and offload not in (None, "disk"):
        raise ShardwrightError(f"offload={offload!r} holds weights decoded; with packed, use cpu_offload=True instead")
    blueprint = Blueprint.read(model, revision, trust_remote_code, config, broadcast, adapter if is_folder else None)
    if num_labels is not None:
        counted, named = Outputs.counted(num_labels), Outputs.of(blueprint.config)
        blueprint = blueprint.with_head(named if len(named.names) == num_labels else counted)
    blueprint = blueprint.training_towers(train_towers)
    new = None if adapter is None or is_folder else lambda _: adapter
    if new and blueprint.adapter:
        raise ShardwrightError(f"{model} is an adapter already; name its base, or leave adapter= out")
    if is_auto(layout):
        trains = trainable and not offload and bool(new or blueprint.adapter or not kind)
        fixed = replace(asked, cpu_offload=asked.cpu_offload or bool(offload))
        layout, chosen = choose_for_whole_batches(blueprint, dtype, length, batch_size, fixed, not trains, new, kind)
        asked = replace(asked, **chosen)
    resolved = loading.options(layout, dtype, offload=offload, **ParallelOptions.pick(asked))
    return loading.load(blueprint, resolved, random_init, trainable, max_memory, new, packed=kind)


@_keywords(ParallelOptions)
def parallelize(
    model: M,
    layout: str = "fsdp",
    dtype: DType = None,
    *,
    length: int | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> M:
    """Shards a model or a peft model in place, broadcasting its weights from rank 0. Make the optimizer afterwards.

    `dtype` is the compute type, by default the model's own. `zero` is 3 by default. `keep_attention` and
    `activation_offload` ("cpu" or "disk") turn on `grad_checkpoint`. `length` and `batch_size` say what the layout
    "auto" is to be planned for. With `reduce_dtype="bfloat16"`, gradients are summed over ranks in half the bytes.
    """
    asked, own = ParallelOptions.of(options), getattr(model, "dtype", torch.float32)
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        asked = replace(asked, grad_checkpoint=True)
    if is_auto(layout):
        layout, chosen = choose_for_whole_batches(Blueprint.of_model(model), dtype or own, length, batch_size, asked)
        asked = replace(asked, **chosen)
    loading.parallelize(model, loading.options(layout, dtype, own, **ParallelOptions.pick(asked)))
    return model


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

    For a classifier, `labels` has a value for each document, the loss is transformers', and `loss_fn` gets the scores.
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


def token_logprobs(
    model: nn.Module, batch: Any, local: bool = False, *, micro_batch_size: int | None = None, temperature: float = 1.0
) -> Tensor:
    """Returns a (rows, length) table with each label's log-probability in that label's place, and 0 elsewhere.

    It is differentiable, except under `pp`, where `forward_backward` takes a `loss_fn`. Every rank must make the same
    loss of it. With `local`, each data rank gets its own rows, and the gradient is that of the sum of their losses.
    The logits are divided by `temperature`, as in `generate`.
    """
    state_of(model).verify_language_model("sw.token_logprobs")
    temperature = sampling.checked({"temperature": temperature}).temperature or 1.0
    return scoring.token_logprobs(state_of(model), batch, local, micro_batch_size, temperature)


def generate(
    model: nn.Module,
    prompts: Any,
    *,
    n: int = 1,
    max_new_tokens: int | Sequence[int],
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    stop: int | str | Iterable[int | str] | None = None,
    seed: int = 0,
    local: bool = False,
    tokenizer: Any = None,
    batch_size: int | None = None,
    cache_memory: int | str | None = None,
) -> list[list[Completion]]:
    """Returns `n` `Completion`s for each prompt, in order, on every rank. A seed gives the same ones under any layout.

    A prompt is a list of token ids, or what a tokenizer or a processor gives for one. With `local`, each data rank
    passes and gets its own. `stop` has token ids, in place of the model's, and strings, which are found with
    `tokenizer` or the model's. A rank writes at most `batch_size` answers at once, in a cache of `cache_memory`.
    """
    options: dict[str, Any] = {
        "samples": n,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "seed": seed,
    }
    options |= {"batch_size": batch_size, "cache_memory": cache_memory}
    return sampling.generate(state_of(model), prompts, max_new_tokens, stop, tokenizer, local, options)


def logits(model: nn.Module, batch: Any) -> Tensor:
    """Returns whole logits on every rank, without gradients, and with 0 at padding. It is for small batches.

    A classifier's are its scores (documents, labels).
    """
    return scoring.logits(state_of(model), batch)


def data_rank(model: nn.Module) -> tuple[int, int]:
    """Returns this rank's data-parallel rank and the number of those ranks, as a `DistributedSampler` takes them."""
    group = state_of(model).mesh.data
    return group.index, group.size


def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Clips the gradient, and returns the norm that it had over all ranks."""
    return training.clip_grad_norm(state_of(model), max_norm)


def make_optimizer(
    model: nn.Module, name: str = "adamw", *, lr: float, weight_decay: float = 0.0
) -> torch.optim.Optimizer:
    """Makes one of the optimizers of `train`: "adamw", "muon" or "adamw8bit". Norms and biases are not decayed."""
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
    """Returns a context in which `from_pretrained` loads one copy of the weights for all the ranks of a host.

    The call's `device_map` says where that copy is: "cuda", "cpu", "disk" or "auto".
    """
    return offloading.offloaded()


def distribute(module: M, sharding_map: Any, mesh: Any = None) -> M:
    """Applies a `ShardingMap`, its file, or a dict of parameters' placements to any module, in place.

    `mesh` is a shape, nested ranks or a DeviceMesh; by default the map's own. Every rank then calls the module on the
    same whole inputs, and gets whole outputs.
    """
    from shardwright.maps import apply

    apply.distribute(module, sharding_map, mesh)
    return module


@_keywords(SearchOptions)
def autoshard(module: nn.Module, inputs: Any, mesh: Any, **options: Any) -> ShardingMap:
    """Finds the sharding map with the least predicted time for a forward and a backward on `inputs`.

    It needs no ranks or weights. `hardware` is a preset, a file or a dict; by default this machine, measured.
    `memory` is a rank's. The map's `prediction` has its time, memory, traffic and optimality gap.
    """
    from shardwright.jobs.autoshard import best_map

    return best_map(module, inputs, mesh, SearchOptions.of(options))


@_keywords(TrainOptions)
def train(model: str | PathLike[str], data: Any, **options: Any) -> "TrainReport":
    """Runs `shardwright train` on the ranks of this job, with its flags as keywords, and returns its report.

    A flag that may be repeated takes a list. `data` and `eval_data` may also be a `datasets.Dataset`, or a list of
    rows that are dicts. `reward` and `tools` may be functions, and `environment` a class.
    """
    from shardwright.jobs.train import run

    for name, given in {"data": data, "eval_data": options.get("eval_data")}.items():
        options[name] = named_or_in_memory(given, text_rows=False)
    options |= {name: named_or_code(options.get(name)) for name in CODE}
    return run.train(TrainOptions.of(options | {"model": model}))


@_keywords(CheckOptions)
def check(
    model: str | PathLike[str] | nn.Module | None = None, layout: str | Sequence[str] | None = None, **options: Any
) -> "CheckReport":
    """Runs a model under a layout beside plain transformers. Every rank gets the report, which has `.passed`.

    `transform(model)` returns the laid-out model with the user's own change. With no layout it gets a plain model,
    and what it returns is run by its own forward. With `sharding_map`, any module is checked on `inputs`.
    """
    from shardwright.jobs import selftest

    data = named_or_in_memory(options.get("data"))
    return selftest.check(CheckOptions.of(options | {"model": model, "layout": layout, "data": data}))


@_keywords(PlanOptions)
def plan(model: str | PathLike[str] | nn.Module, **options: Any) -> "PlanReport":
    """Predicts what fits and what is fastest, as the command does. It needs no ranks and no weights."""
    from shardwright.jobs.plan import plan

    return plan(PlanOptions.of(options | {"model": model}))


@_keywords(QuantizeOptions)
def quantize(model: str | PathLike[str] | nn.Module, data: Any = None, **options: Any) -> "QuantizeReport":
    """Writes a quantized copy of a model to `out`, as the command does. Every rank passes the whole data set.

    A model that is already loaded, as by `offloaded`, is read and not changed. `data` may be a `datasets.Dataset`,
    or a list of rows or of paths. `tokenizer` is for a model whose folder has none.
    """
    from shardwright.jobs.quantize import run

    return run.quantize(QuantizeOptions.of(options | {"model": model, "data": named_or_in_memory(data)}))
