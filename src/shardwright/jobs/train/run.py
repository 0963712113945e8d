"""A training run, from the refusals to the saved model."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwright.checkpoint import loading as resuming
from shardwright.checkpoint.folder import Damaged, Folder
from shardwright.config.data import without_secrets
from shardwright.config.declaration import Resume
from shardwright.config.layout import is_auto
from shardwright.config.shared import ParallelOptions
from shardwright.config.train import PLACEMENT, TrainOptions
from shardwright.data import corpus
from shardwright.data.rows import LABELS
from shardwright.errors import Interrupted, JobError, ShardwrightError, counted, some
from shardwright.families import internals, peft
from shardwright.families.vision.images import Image, images_of
from shardwright.jobs import classifying, held_out, preferring, preview
from shardwright.jobs.answering.exam import Exam, Sample
from shardwright.jobs.answering.setting import Setting, code_names
from shardwright.jobs.report.records import About, Listener
from shardwright.jobs.scores import objective_for
from shardwright.jobs.train import best, feed, metrics, objectives, reading
from shardwright.jobs.train.evaluation import Evaluation
from shardwright.jobs.train.meter import Meter
from shardwright.jobs.train.online import tasks
from shardwright.jobs.train.optimizer import code_rate, momentum, peak_rate
from shardwright.jobs.train.output import Output, last_sound
from shardwright.jobs.train.profile import profiling
from shardwright.jobs.train.state import TrainState, verify_config
from shardwright.models import (
    control_tokens,
    keeping,
    loading,
    lora,
    merging,
    overrides,
    quantized,
    saving,
    serving,
    vocabulary,
)
from shardwright.models.blueprint import Blueprint
from shardwright.models.card import Card
from shardwright.models.origin import ORIGIN
from shardwright.parallel.expert.load import ExpertLoad
from shardwright.parallel.state import ParallelState, state_of
from shardwright.plan import automatic
from shardwright.runtime import devices, private
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.launch.signals import noting_sigterm
from shardwright.runtime.logs import log
from shardwright.runtime.memory import transfer, usage
from shardwright.runtime.progress import Progress, silent
from shardwright.step import images, optimizers, training

GENERATIONS = 8
SCORED_ROWS = 8  # at least, in a classifier's step by default


@dataclass(frozen=True)
class Report:
    """What `train` prints with `--json`, and `sw.train` returns."""

    losses: list[float]
    rewards: list[float]  # each step's mean, under GRPO
    first_batch_loss: tuple[float, float]  # before and after: unlike the steps' losses, these two are comparable
    step: int  # the last that is done
    finished: bool  # False after SIGTERM
    tokens_per_second: float
    peak_memory_bytes: int
    layout: str
    dtype: str
    out: str | None
    eval_figures: dict[int, dict[str, float]]  # by step: the loss, and what else suits the objective


def train(settings: TrainOptions, progress: Progress = silent) -> Report:
    """Trains a model, or goes on with an earlier run, and saves the result. All ranks call it."""
    job.join()
    with closing(Output(settings)) as output, ExitStack() as owner:
        log.addHandler(listener := Listener(about := About()))
        owner.callback(log.removeHandler, listener)
        try:
            run = _Run(settings, output, about, owner)
        except Damaged as error:
            sound = control.from_first("train", lambda: output.resumes and last_sound(output.resumes.parent))
            cause = str(error).rpartition("; ")[0]
            raise ShardwrightError(
                f"{cause}; pass --resume-from {sound}, the last sound one" if sound else str(error)
            ) from None
        return run.run(progress)


class _Run:
    def __init__(self, settings: TrainOptions, output: Output, about: About, owner: ExitStack) -> None:
        resumes = output.resumes
        self.train_state = train_state = control.from_first(
            "train", lambda: TrainState.read(resumes) if resumes else TrainState()
        )
        train_state.code = code_names(settings, train_state.code)
        metric: Any = settings.metric or train_state.code["metric"] or None
        settings = asked = train_state.inherited(replace(settings, metric=metric))
        self.about, about.command = about, without_secrets(asked.as_command("train"))
        control.from_first("train", lambda: metrics.verify(asked))
        settings, earlier_type = _with_inherited_type(settings, resumes)
        blueprint = Blueprint.of(settings, settings.overrides()).training_towers(settings.train_towers)
        if not settings.scores:
            blueprint.verify_language_model(f"--objective {settings.objective}")
        adapter, packed = _adapter(settings, blueprint), quantized.EITHER if settings.qlora else None
        blueprint = vocabulary.extended(blueprint, settings.chat_template, settings.add_tokens or (), complete=True)
        if settings.keep_quantized:
            keeping.verify(blueprint)
        tokenizer = cache(blueprint.tokenizer)
        if not resumes:
            train_state.keeps_rows_whole, train_state.adds_router_loss = settings.length is None, settings.prefers
            train_state.adds_router_loss |= settings.objective == "grpo"
        card = blueprint.card() if not settings.random_init else Card()
        self.card = card.after("train", asked)
        setting = Setting(settings, blueprint) if settings.is_online else None
        data = (
            reading.prompts(settings, setting, train_state)
            if setting
            else reading.rows(settings, blueprint, tokenizer, train_state, owner)
        )
        self.data, self.held_out, about.sets = data.trained, data.held_out, list(data.sets)
        if settings.scores:
            blueprint = classifying.for_training(blueprint, settings, self.data, *self.held_out)
            if not settings.accumulation_steps:
                settings = replace(settings, batch_size=settings.batch_size or max(SCORED_ROWS, job.size()))
        self.evaluation = None
        if data.sets:
            with internals.templates_dated(date.fromisoformat(train_state.day)):
                exam = Exam(settings, blueprint, preview.reading_of(blueprint, settings), data.sets)
            self.evaluation = Evaluation(data, exam, settings, train_state)
        length, parts = self.data.length, corpus.sources_of(self.data)
        image = reading.first_image(self.data, *self.held_out)
        if settings.train_towers and reading.first_image(self.data) is None:
            raise ShardwrightError("--train-towers needs rows with images, and the data has none; leave it out")
        teacher = settings.teacher and objectives.read_teacher(
            settings.teacher, blueprint, settings.trust_remote_code, self.data, image is not None
        )
        if (
            not resumes
            and (adapter or blueprint.adapter)
            and not (blueprint.growth or settings.random_init or settings.scores)
        ):
            train_state.trains_vocabulary = settings.train_embeddings or _has_untrained_tokens(blueprint, self.data)
        if train_state.trains_vocabulary:
            blueprint = blueprint.resized(blueprint.vocabulary, {})
        if train_state.adds_router_loss:
            blueprint = preferring.with_router_loss(blueprint)
        settings = replace(settings, length=length)
        if setting:
            settings = replace(settings, generations=settings.generations or (1 if settings.on_policy else GENERATIONS))
        if is_auto(settings.layout):
            settings = replace(settings, batch_size=settings.batch_size or job.size())
            compute = devices.parse_dtype(settings.dtype) or earlier_type
            settings = replace(settings, **_planned(blueprint, compute, settings, adapter, packed, bool(image)))
        placed = ParallelOptions.pick(settings) | {"keeps_quantized": settings.keep_quantized}
        options = loading.options(settings.layout, settings.dtype, earlier_type, **placed)
        settings = replace(settings, batch_size=settings.batch_size or _batch_size(settings, options.layout.data))
        if setting and options.layout.pp > 1:  # a group shares its prompt only within a micro-batch
            settings = replace(settings, micro_batch_size=settings.micro_batch_size or settings.generations)
        train_state.verify_data(settings, self.data)
        self.steps, self.end = train_state.ends(settings, self.data)

        torch.manual_seed(settings.seed)
        frozen = settings.freeze or ()
        loaded = loading.load(blueprint, options, settings.random_init, adapter=adapter, packed=packed, frozen=frozen)
        model = peft.unwrapped(loaded).train(not (settings.prefers or setting or settings.objective == "reward"))
        if settings.keep_quantized:
            train_state.verify_scales(control.from_first("train", partial(keeping.digest, getattr(model, ORIGIN))))
        if settings.merge:
            merging.verify_mergeable(model)
        elif peft.configs(model) and settings.out is not None:
            for note in serving.adapter_notes(model):
                log.warning(note)
        if settings.lora_dropout and not model.training:
            log.info(
                f"--objective {settings.objective} trains with no dropout, as TRL does, so --lora-dropout does nothing"
            )
        if output.path is not None:
            saving.verify_room(model, output.path, settings.merge)
        _record_length(model, length)
        if options.saves_float32 and output.path and torch.float32 not in getattr(model, ORIGIN).dtypes.values():
            log.info(
                "--dtype float32 also saves in float32. A server that loads that in 16 bits rounds small updates away; "
                "`shardwright export --dtype bfloat16` makes a copy that keeps them"
            )
        if stops := [stop for part in parts for stop in part.stops]:
            vocabulary.stop_at(model, tokenizer(), stops)
        self.state: ParallelState = state_of(model)
        rate, self.order = peak_rate(self.state, settings), corpus.Order(self.data, settings.seed)
        if image is not None:
            self._try_images(image, settings)
        if settings.min_learning_rate > rate:
            raise ShardwrightError(f"--min-learning-rate is above the peak rate of {rate:g}; lower it")
        self.settings = settings = replace(settings, learning_rate=rate, code_rate=code_rate(settings, self.steps))
        train_state.follow_schedule(settings, self.steps, self.data)
        self.optimizer = optimizers.make(self.state, settings.optimizer, rate, settings.weight_decay)
        if resumes:
            control.from_first("train", lambda: verify_config(resumes, model.config))
        if setting:
            self.objective = self._on_policy(setting, blueprint, teacher or None, packed)
        else:
            self.objective = self._objective(teacher or None, earlier_type in (None, options.dtype))
        if resumes:
            resuming.load(resumes, self.state, self.optimizer)
            for group in (self.optimizer.param_groups[0], *self.optimizer.param_groups[2:]):
                group["weight_decay"] = settings.weight_decay
            log.info(f"resuming from {resumes}")
        for group in (group for group in self.optimizer.param_groups if "betas" in group):
            group["betas"], group["eps"] = (momentum(settings), settings.adam_beta2), settings.adam_epsilon
        train_state.data, train_state.labels = self.data.digest, LABELS
        train_state.options = settings.record(*set(Resume) - {Resume.FORGETS})
        train_state.options |= {key: getattr(asked, key) for key in PLACEMENT}
        self.dtype = devices.dtype_name(options.dtype)
        self.resolved = settings.record() | ParallelOptions.pick(options) | {"layout": str(options.layout)}
        self.resolved |= {"accumulation_steps": None}
        self.output, self.meter = output, Meter(self.state, counts_flops=settings.objective == "sft")
        self.expert_load = ExpertLoad(self.state) if self.state.experts else None
        self.metrics: metrics.Metrics | None = None
        self._last_loss = math.nan

    def _try_images(self, image: Image, settings: TrainOptions) -> None:
        """Has the probe refuse images now, if it will. Features are kept if the run will need them again."""
        if self.end > len(self.data) or self.held_out or settings.prefers:
            self.state.towers.cache.use_disk()
        first = range(self.train_state.position, self.end)[: 0 if settings.train_towers else settings.batch_size]
        soon = [one for at in first for document in self.data.documents(self.order[at]) for one in images_of(document)]
        with torch.no_grad():
            images.encode(self.state, soon or [image])

    def _on_policy(
        self, setting: Setting, blueprint: Blueprint, teacher: Blueprint | None, packed: Any
    ) -> objectives.Task:
        state, settings = self.state, self.settings
        setting.rewards.load_models(state, settings.micro_batch_size or settings.generations)
        shared = state, settings, setting, self.data, self.train_state
        if teacher:
            return tasks.OnPolicyDistillation(objectives.load_teacher(teacher, state.options, settings), *shared)
        reference = tasks.reference(state, settings, blueprint, packed) if settings.beta else None
        return tasks.Grpo(reference, *shared)

    def _objective(self, teacher: Blueprint | None, same_type: bool) -> objectives.Task:
        """Makes what the run minimises. That is before a checkpoint is read, while the model is still the reference."""
        state, settings = self.state, self.settings
        if teacher:
            return objectives.distilling(state, settings, teacher)
        if settings.scores:
            return objectives.Task(state, settings, partial(objective_for, centering=settings.center_rewards))
        if not settings.prefers:
            return objectives.Task(state, settings)
        made = preferring.Reference(state, settings)
        # A mixture's sources go through their epochs at different rates.
        stop = self.end if isinstance(self.data, corpus.Mixture) else min(self.end, len(self.data))
        needed: list[tuple[corpus.Corpus, Sequence[int]]] = [
            (self.data, [self.order[position] for position in range(stop)])
        ]
        needed += [(data, held_out.indices_of(data)) for data in self.held_out]
        self.train_state.reference = made.refer(needed, self.train_state.reference, same_type)
        return objectives.Task(state, settings, made.objective_for)

    def run(self, progress: Progress) -> Report:
        train_state, settings, output, mesh = self.train_state, self.settings, self.output, self.state.mesh
        self.about.steps, self.about.sets_since = self.steps, train_state.sets_since
        losses, rewards = list[float](), list[float]()
        with ExitStack() as stack:
            stack.enter_context(internals.templates_dated(date.fromisoformat(train_state.day)))
            told_to_stop = stack.enter_context(noting_sigterm())
            output.begin(settings, self.resolved, range(train_state.step + 1, self.steps + 1))
            control.from_first("train", lambda: self._open_metrics(stack))
            stack.enter_context(self._keeping_progress())
            log.info(
                f"training {counted(self.steps, 'step')} of {settings.batch_size} x {settings.length:,} tokens under "
                f"{mesh.layout}, "
                f"in {self.dtype} on {devices.device_name(mesh.device)}"
            )
            traces = output.path / "profile" if settings.profile and output.path else None
            has_no_best = (settings.keep_best and not self._restore_best()) or (
                settings.patience and train_state.best_eval_loss is None
            )
            if self.evaluation and (has_no_best or train_state.owes_eval or not train_state.step):
                self._record(*self._evaluate())
            stepped = stack.enter_context(profiling(traces, self.steps - train_state.step))
            progress(train_state.step, self.steps, "")
            stopping, parts = False, train_state.parts(settings, self.data)
            fed = stack.enter_context(closing(self.objective.batches(self.data, self.order, parts, output.path)))
            while not (self._is_over or stopping):
                values, stopping, writing = self._step(fed, told_to_stop)
                stepped()
                losses.append(values["loss"])
                rewards += [values.get("reward", math.nan)] * (settings.objective == "grpo")
                samples = list[Sample]()
                try:
                    if self.evaluation and (
                        self._is_over or self._is_due(settings.eval_every, settings.evals_per_epoch)
                    ):
                        figures, samples = self._evaluate()
                        values |= figures
                finally:
                    self._record(values, samples)
                progress(
                    train_state.step,
                    self.steps,
                    f"{'reward' if rewards else 'loss'} {(rewards or losses)[-1]:.4f}  {self.meter}",
                )
                self._checkpoint(stopping, writing, self._is_over)
            output.finish()
            self.about.ending = f"It was stopped after step {train_state.step:,}."
            if finished := self._is_over:
                self._finish()
            if self.evaluation:
                self.evaluation.conclude()
        first = [self.order[i] for i in range(min(settings.batch_size or 1, self.end))]
        is_kept = all(at <= len(stream.first) for stream, at in corpus.streams_of(self.data, len(first)).values())
        is_comparable = finished and is_kept and not settings.is_online
        after = self._loss_of(first) if is_comparable else math.nan
        return Report(
            losses=losses,
            rewards=rewards,
            first_batch_loss=(train_state.first_loss, after),
            step=train_state.step,
            finished=finished,
            tokens_per_second=self.meter.tokens_per_second,
            peak_memory_bytes=self.meter.peak_memory,
            layout=str(mesh.layout),
            dtype=self.dtype,
            out=settings.out,
            eval_figures=self.evaluation.figures if self.evaluation else {},
        )

    def _loss_of(self, indices: list[int]) -> float:
        return self.objective.summed(self.data, indices).means()["loss"]

    @property
    def _is_over(self) -> bool:
        return self.train_state.step >= self.steps or bool(self.evaluation and self.evaluation.is_out_of_patience)

    def _is_due(self, every: int | None, per_epoch: float | None) -> bool:
        """Data with no end has the run as its epoch."""
        step, size = self.train_state.step, self.settings.batch_size or 1
        if per_epoch:
            span = (self.steps * size if self.data.endless else len(self.data)) / per_epoch
            return (position := self.train_state.position) // span > (position - size) // span
        return every is not None and step % every == 0

    @contextmanager
    def _keeping_progress(self) -> Iterator[None]:
        """Writes a checkpoint if a reward, a server or an image ends the run: on all ranks, and between updates."""
        begun, state = self.train_state.step, self.train_state
        try:
            yield
        except Interrupted as error:
            self.about.ending = f"It failed after step {state.step:,}: {error}."
            if self.output.path is None or state.step == begun:
                raise ShardwrightError(str(error)) from None
            self.optimizer.zero_grad()
            self._checkpoint(stopping=True, writing=False, last=False)
            raise JobError(f"{error}. Step {state.step} is saved, and --resume goes on from it") from None
        except (ShardwrightError, JobError) as error:
            self.about.ending = f"It failed after step {state.step:,}: {error}."
            raise

    def _restore_best(self) -> bool:
        """Whether the run has a best model to go on from."""
        state, out = self.train_state, self.output.path
        checkpoint = None if state.best_eval_loss is None else self.output.resumes
        if out is None or control.from_first("train", lambda: best.restore(out, checkpoint)):
            return True
        if checkpoint is not None:
            log.warning(f"the best model so far, of step {state.best_step}, is gone; the best from here on is kept")
        state.best_eval_loss = None
        return False

    def _open_metrics(self, stack: ExitStack) -> None:
        if self.output.path is not None:
            opened = metrics.Metrics(self.output.path, self.settings, self.train_state, self.resolved, self.about)
            self.metrics = stack.enter_context(closing(opened))

    def _record(self, values: dict[str, float], samples: Sequence[Sample]) -> None:
        try:
            if self.metrics:
                self.metrics.add(self.train_state.step, values, samples)
        except ShardwrightError as error:
            raise JobError(str(error)) from None

    def _step(self, fed: Iterator[feed.Fed], told_to_stop: Callable[[], bool]) -> tuple[dict[str, float], bool, bool]:
        """Its figures, whether any rank has been told to stop, and whether any is still writing a checkpoint."""
        began, train_state, settings = time.perf_counter(), self.train_state, self.settings
        indices, batch = given = next(fed)
        rate, losses = train_state.rate(settings, train_state.step), []
        for loss, found in self.objective.updates(self.data, given):
            norm, own = self._update(loss, rate), found
            losses.append(loss)
        loss, mesh = torch.stack(losses).mean(), self.state.mesh
        # Reading these back also waits for the device, so the step's time is whole.
        mine = np.array([usage.peak_bytes(mesh.device), told_to_stop(), self.output.is_writing])
        peak, stopping, writing = (
            collectives.all_gather(transfer.upload(mine, mesh.device), mesh.world).amax(0).tolist()
        )
        self._last_loss = float(loss)
        train_state.first_loss = train_state.first_loss if train_state.step else float(loss)
        train_state.step, train_state.position = train_state.step + 1, train_state.position + len(indices)
        if streams := corpus.streams_of(self.data, train_state.position):
            train_state.streams = {str(number): stream.release(at) for number, (stream, at) in streams.items()}
            self.steps, self.end = train_state.ends(settings, self.data)
            train_state.steps = self.about.steps = self.steps
        seconds = time.perf_counter() - began
        self.meter.add(batch, seconds, peak)
        speed = {
            "tokens_per_second": len(batch.ids) / seconds,
            "peak_memory_bytes": self.meter.peak_memory,
        }
        figures = {"loss": float(loss), "grad_norm": float(norm), "learning_rate": rate} | own | speed
        return figures | (self.expert_load.take() if self.expert_load else {}), bool(stopping), bool(writing)

    def _update(self, loss: torch.Tensor, rate: float) -> torch.Tensor:
        """Applies the gradient, and returns the norm that it had."""
        norm = training.clip_grad_norm(self.state, self.settings.max_grad_norm or math.inf)
        if not (loss + norm).isfinite():
            self.output.finish()
            raise JobError(
                f"step {self.train_state.step + 1} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, "
                "and was not applied; lower --learning-rate, or use --dtype float32"
            )
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        codes, peak = self.settings.code_rate, self.settings.learning_rate
        with keeping.in_spacings(self.state, codes / peak) if codes and peak else nullcontext():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _checkpoint(self, stopping: bool, writing: bool, last: bool) -> None:
        often = self.settings.save_every, self.settings.saves_per_epoch
        if self.output.path and (stopping or (any(often) and last) or self._is_due(*often)):
            self._verify_finite()
            self.train_state.card = asdict(self._card(self.train_state.step))
            self.output.save(
                self.train_state.step, self.state, self.optimizer, self.train_state.extra, not (stopping or last)
            )
        elif not writing:
            self.output.finish()

    def _verify_finite(self) -> None:
        """A step with a finite loss can still overflow, which only the next one would show."""
        mine = [private.local(w.parameter) for w in self.state.params if w.parameter.requires_grad]
        ends = [end for x in mine if x.numel() for end in x.aminmax()]
        if not all(control.gather("train", not ends or bool(torch.stack(ends).isfinite().all()))):
            self.output.finish()
            raise JobError(
                f"step {self.train_state.step} left weights that are not finite, and they were not saved; "
                "lower --learning-rate, or use --dtype float32"
            )

    def _finish(self) -> None:
        state, step = self.train_state, self.train_state.best_step if self.settings.keep_best else self.train_state.step
        if self.evaluation and state.step < self.steps:
            count = counted(state.stale_evals, "evaluation")
            log.info(f"the run ends early, since its {self.evaluation.name} has not improved in {count}")
        if self.output.path is None:
            self._verify_finite()
        elif self.evaluation and self.settings.keep_best:
            base = getattr(self.state.spec.model, ORIGIN).folder
            control.from_first("train", partial(best.publish, self.output.path, base, self._card(step)))
            log.info(f"the saved model is that of step {step}, whose held-out {self.evaluation.name} was the best")
        else:
            self._save(self.output.path)
        self.output.model_is_saved()
        early = " early, out of patience" * (state.step < self.steps)
        self.about.ending, self.about.saved_step = f"It ended{early}, and saved the model of step {step:,}.", step

    def _card(self, step: int) -> Card:
        """The card of the model of this step. A set's own figures are left out, since it is named after its file."""
        figures = {"steps": float(step)}
        for when, (at, found) in self.train_state.judged.items():
            for name, value in found.items() if at in (0, step) else ():
                if not name.startswith(tuple(f"{stem}/" for stem in self.about.sets)):
                    figures[f"held out {name}" + ", before" * (when == "first" and step > 0)] = value
        if step and step == self.train_state.step and math.isfinite(self._last_loss):
            figures["loss of the last batch"] = self._last_loss
        return replace(self.card, figures=figures)

    def _save(self, path: Path) -> None:
        self._verify_finite()
        getattr(self.state.spec.model, ORIGIN).card = self._card(self.train_state.step)
        try:
            saving.save(self.state.spec.model, path, None, self.settings.merge)
        except ShardwrightError as error:
            raise self.output.failed(error) from None

    def _evaluate(self) -> tuple[dict[str, float], list[Sample]]:
        assert self.evaluation is not None
        state, self.train_state.owes_eval = self.train_state, True
        (figures, samples, is_best), state.owes_eval = self.evaluation.run(self.objective), False
        for when in ["last" if state.step else "first", *["best"] * (is_best and state.step > 0)]:
            state.judged[when] = [state.step, figures]
        if is_best:
            if self.settings.keep_best and self.output.path:
                self._save(self.output.path / best.HIDDEN)
            self.evaluation.note_best()
        return {f"eval_{name}": value for name, value in figures.items()}, samples


def _batch_size(settings: TrainOptions, data_ranks: int) -> int:
    """The global batch, if none is given. Where the run samples, micro-batches count answers, and it counts prompts."""
    if not settings.accumulation_steps:
        return data_ranks
    rows, each = settings.accumulation_steps * (settings.micro_batch_size or 1) * data_ranks, settings.generations or 1
    if rows % each:
        raise ShardwrightError(
            f"a step has {rows} answers, which --generations {each} does not divide; give --batch-size"
        )
    return rows // each


def _with_inherited_type(settings: TrainOptions, resumes: Path | None) -> tuple[TrainOptions, torch.dtype | None]:
    """The options with the checkpoint's compute type where they name none, and the type that the run has had."""
    if resumes is None:
        return settings, None
    found = control.from_first("train", lambda: Folder.open(resumes))
    earlier = control.from_first("train", found.compute_type)
    if settings.dtype not in (None, name := devices.dtype_name(earlier)):
        log.info(f"--dtype was {name} until now, and is {settings.dtype} from here on")
    # float32 by name also means that the model is saved in it.
    is_named = earlier != torch.float32 or found.saves_float32()
    return replace(settings, dtype=settings.dtype or (name if is_named else None)), earlier


def _has_untrained_tokens(blueprint: Blueprint, data: corpus.Corpus) -> bool:
    """Whether the data teaches control tokens that LoRA alone could not make the model write."""
    tokenizer = blueprint.tokenizer_if_any()
    if tokenizer is None or (blueprint.adapter and blueprint.adapter.vocabulary):
        return False
    taught = corpus.tokens_used(data, labelled=True) & tokenizer.added_tokens_decoder.keys()
    if found := control_tokens.untrained(blueprint, taught):
        log.info(
            f"the model has never learned {some(tokenizer.convert_ids_to_tokens(found), 3)}, which LoRA cannot teach, "
            "so the embedding and the head are trained too"
        )
    return bool(found)


def _planned(blueprint: Blueprint, dtype: torch.dtype | None, settings: TrainOptions, *tuning: Any) -> dict[str, Any]:
    """What the layout auto stands for. A pair is planned as two rows, which is the most that it can take."""
    rows = 2 if settings.objective in ("dpo", "reward") else 1
    if settings.is_online:  # here --batch-size counts prompts, and --micro-batch-size answers
        settings = replace(settings, batch_size=(settings.batch_size or 1) * (settings.generations or 1))

    def choose(micro_batch_size: int | None) -> dict[str, Any]:
        given = ParallelOptions.pick(settings) | {"micro_batch_size": micro_batch_size and rows * micro_batch_size}
        batch_size = rows * (settings.batch_size or 1)
        return automatic.choose(blueprint, dtype, settings.length, batch_size, given, False, *tuning)

    chosen = choose(settings.micro_batch_size)
    chosen = choose(1) if chosen["micro_batch_size"] < rows else chosen
    return chosen | {"micro_batch_size": chosen["micro_batch_size"] // rows}


def _adapter(settings: TrainOptions, blueprint: Blueprint) -> Callable[[Any], Any] | None:
    new = lora.asked_for(settings, blueprint, settings.lora_settings(), settings.revision)
    if settings.merge and not (new or blueprint.adapter):
        raise ShardwrightError("--merge needs --lora; give that too")
    if (new or blueprint.adapter) and settings.out is not None and not settings.merge:
        overrides.verify_adapter_needs_none(blueprint.overrides)
    return new


def _record_length(model: Any, length: int) -> None:
    """Servers stop at the config's limit. Scaled rotary types compute their frequencies from it, so theirs stays."""
    config = model.config.get_text_config()
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "default":
        config.max_position_embeddings = max(config.max_position_embeddings, length)
