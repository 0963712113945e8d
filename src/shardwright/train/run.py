"""A training run, from the refusals to the saved model."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright.data import corpus
from shardwright.errors import JobError, ShardwrightError
from shardwright.models import loading, saving
from shardwright.models.blueprint import Blueprint
from shardwright.models.request import Request
from shardwright.parallel.laid_out import state_of
from shardwright.runtime import control, devices
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress
from shardwright.step import scoring, training
from shardwright.train.meter import Meter
from shardwright.train.optimizer import adamw, peak_rate
from shardwright.train.settings import Settings
from shardwright.weights import writing

RANDOM_STEPS = 10


@dataclass(frozen=True)
class Report:
    losses: list[float]
    first_batch_loss: tuple[float, float]  # before and after: unlike the steps' losses, these two are comparable
    tokens_per_second: float
    peak_memory_bytes: int
    layout: str
    dtype: str
    out: str | None


def train(request: Request, settings: Settings, progress: Progress) -> Report:
    options = loading.options(
        settings.layout, request.dtype, zero=settings.zero, grad_checkpoint=settings.grad_checkpoint
    )
    control.from_first("train", lambda: _verify_out(settings))
    overrides = {} if settings.rope_theta is None else {"rope_theta": settings.rope_theta}
    blueprint = Blueprint.read(request.model, request.revision, request.trust_remote_code, overrides)
    length = blueprint.length(settings.length)
    data = corpus.read(
        settings.data,
        blueprint.tokenizer,
        blueprint.vocabulary,
        length,
        settings.seed,
        settings.column,
        not settings.all_tokens,
    )
    batch_size = settings.batch_size or options.layout.data
    if settings.steps or data.endless:
        sequences = (settings.steps or RANDOM_STEPS) * batch_size
    else:
        sequences = math.ceil((settings.epochs or 1) * len(data))
    steps = math.ceil(sequences / batch_size)

    torch.manual_seed(settings.seed)
    model = loading.load(blueprint, options, settings.random_init).train()
    state, optimizer, order = state_of(model), adamw(state_of(model), settings), corpus.Order(data, settings.seed)
    dtype, device = devices.dtype_name(options.dtype), state.mesh.device
    log.info(
        f"training {steps:,} steps of {batch_size} x {length:,} tokens under {options.layout}, "
        f"in {dtype} on {devices.device_name(device)}"
    )
    meter, losses, rate = Meter(state), [], peak_rate(state, settings)
    progress(0, steps, "")
    for step in range(steps):
        began = time.perf_counter()
        batch = corpus.batch_of(
            data, [order[i] for i in range(step * batch_size, min((step + 1) * batch_size, sequences))]
        )
        loss = training.forward_backward(state, batch, settings.micro_batch_size)
        norm = training.clip_grad_norm(state, settings.max_grad_norm or math.inf)
        if not (loss + norm).isfinite():
            raise JobError(
                f"step {step + 1} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, and was not applied; "
                "lower --learning-rate, or use --dtype float32"
            )
        for group in optimizer.param_groups:
            group["lr"] = rate * settings.rate_factor(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        devices.synchronize(device)
        losses.append(float(loss))
        meter.add(batch, time.perf_counter() - began)
        progress(step + 1, steps, f"loss {losses[-1]:.4f}  {meter}")
    if settings.out is not None:
        _record_length(model, length)
        saving.save(model, Path(settings.out), None)
    first = corpus.batch_of(data, [order[i] for i in range(min(batch_size, sequences))])
    total, count = scoring.summed_loss(state, first, settings.micro_batch_size)
    return Report(
        losses,
        (losses[0], total / max(count, 1)),
        meter.tokens_per_second,
        meter.peak_memory,
        str(options.layout),
        dtype,
        settings.out,
    )


def _verify_out(settings: Settings) -> None:
    if settings.out is None:
        log.info("there is no --out, so the result will not be saved")
        return
    out = Path(settings.out)
    writing.verify_writable(out)
    if writing.holds_model(out) and not settings.overwrite:
        raise ShardwrightError(f"{out} already holds a model; choose another --out, or pass --overwrite")


def _record_length(model: Any, length: int) -> None:
    """Servers stop at the config's limit. Scaled rotary types compute their frequencies from it, so theirs stays."""
    config = model.config.get_text_config()
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "default":
        config.max_position_embeddings = max(config.max_position_embeddings, length)
