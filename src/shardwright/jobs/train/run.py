"""A training run, from the refusals to the saved model."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwright.checkpoint import loading as resuming
from shardwright.checkpoint.folder import Damaged, Folder
from shardwright.config.declaration import Resume
from shardwright.config.layout import is_auto
from shardwright.config.shared import ParallelOptions
from shardwright.config.train import PLACEMENT, TrainOptions
from shardwright.data import corpus
from shardwright.data.questions import Questions
from shardwright.data.rows import LABELS
from shardwright.errors import Interrupted, JobError, ShardwrightError, some
from shardwright.families import internals, peft
from shardwright.families.vision.images import Image, images_of
from shardwright.jobs import classifying, preview
from shardwright.jobs.train import best, feed, metrics, objectives, preferences
from shardwright.jobs.train.held_out import HeldOut
from shardwright.jobs.train.meter import Meter
from shardwright.jobs.train.online import setting as online_setting
from shardwright.jobs.train.online import tasks
from shardwright.jobs.train.optimizer import peak_rate
from shardwright.jobs.train.output import Output, last_sound
from shardwright.jobs.train.profile import profiling
from shardwright.jobs.train.state import TrainState, verify_config
from shardwright.models import control_tokens, loading, lora, merging, overrides, quantized, saving, serving, vocabulary
from shardwright.models.blueprint import Blueprint
from shardwright.models.origin import ORIGIN
from shardwright.parallel.expert.load import ExpertLoad
from shardwright.parallel.state import ParallelState, state_of
from shardwright.plan import automatic
from shardwright.runtime import devices, private
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.launch.signals import noting_sigterm
from shardwright.runtime.logs import log
from shardwright.runtime.memory import transfer, usage
from shardwright.runtime.progress import Progress, announced, silent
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
    with closing(Output(settings)) as output:
        try:
            run = _Run(settings, output)
        except Damaged as error:
            sound = control.from_first("train", lambda: output.resumes and last_sound(output.resumes.parent))
            cause = str(error).rpartition("; ")[0]
            raise ShardwrightError(
                f"{cause}; pass --resume-from {sound}, the last sound one" if sound else str(error)
            ) from None
        return run.run(progress)


class _Run:
    def __init__(self, settings: TrainOptions, output: Output) -> None:
        resumes = output.resumes
        self.train_state = train_state = control.from_first(
            "train", lambda: TrainState.read(resumes) if resumes else TrainState()
        )
        train_state.code = online_setting.code_names(settings, train_state.code)
        settings = asked = train_state.inherited(settings)
        control.from_first("train", lambda: metrics.verify(asked))
        settings, earlier_type = _with_inherited_type(settings, resumes)
        blueprint = Blueprint.of(settings, settings.overrides()).training_towers(settings.train_towers)
        if not settings.scores:
            blueprint.verify_language_model(f"--objective {settings.objective}")
        adapter, packed = _adapter(settings, blueprint), quantized.EITHER if settings.qlora else None
        blueprint = vocabulary.extended(blueprint, settings.chat_template, settings.add_tokens or (), complete=True)
        tokenizer = cache(blueprint.tokenizer)
        if not resumes:
            train_state.keeps_rows_whole, train_state.adds_router_loss = settings.length is None, settings.prefers
            train_state.adds_router_loss |= settings.objective == "grpo"
        setting = self._read_prompts(blueprint, settings) if settings.is_online else None
        if setting is None:
            self._read_data(blueprint, settings, tokenizer)
        if settings.scores:
            held_out = self.held_out.sets.values() if self.held_out else ()
            blueprint = classifying.for_training(blueprint, settings, self.data, *held_out)
            settings = replace(settings, batch_size=settings.batch_size or max(SCORED_ROWS, job.size()))
        length, parts = self.data.length, corpus.sources_of(self.data)
        image = _first_image(self.data, self.held_out)
        if settings.train_towers and _first_image(self.data) is None:
            raise ShardwrightError("--train-towers needs rows with images, and the data has none; leave it out")
        teacher = settings.teacher and objectives.read_teacher(
            settings.teacher, blueprint, settings.trust_remote_code, self.data, image is not None
        )
        if (
            not resumes
            and (adapter or blueprint.adapter)
            and not (blueprint.growth or settings.random_init or settings.scores)
        ):
            train_state.trains_vocabulary = _has_untrained_tokens(blueprint, self.data)
        if train_state.trains_vocabulary:
            blueprint = blueprint.resized(blueprint.vocabulary, {})
        if train_state.adds_router_loss:
            blueprint = preferences.with_router_loss(blueprint)
        settings = replace(settings, length=length)
        if setting:
            settings = replace(settings, generations=settings.generations or (1 if settings.on_policy else GENERATIONS))
        if is_auto(settings.layout):
            settings = replace(settings, batch_size=settings.batch_size or job.size())
            compute = devices.parse_dtype(settings.dtype) or earlier_type
            settings = replace(settings, **_planned(blueprint, compute, settings, adapter, packed, bool(image)))
        options = loading.options(settings.layout, settings.dtype, earlier_type, **ParallelOptions.pick(settings))
        settings = replace(settings, batch_size=settings.batch_size or options.layout.data)
        if setting and options.layout.pp > 1:  # a group shares its prompt only within a micro-batch
            settings = replace(settings, micro_batch_size=settings.micro_batch_size or settings.generations)
        self.steps, self.end = train_state.ends(settings, self.data)

        torch.manual_seed(settings.seed)
        frozen = settings.freeze or ()
        loaded = loading.load(blueprint, options, settings.random_init, adapter=adapter, packed=packed, frozen=frozen)
        model = peft.unwrapped(loaded).train(not (settings.prefers or setting or settings.objective == "reward"))
        if settings.merge:
            merging.verify_mergeable(model)
        elif peft.configs(model) and settings.out is not None:
            for note in serving.adapter_notes(model):
                log.warning(note)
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
        self.settings = settings = replace(settings, learning_rate=rate)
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
        train_state.data, train_state.labels = self.data.digest, LABELS
        train_state.options = settings.record(*set(Resume) - {Resume.FORGETS})
        train_state.options |= {key: getattr(asked, key) for key in PLACEMENT}
        self.dtype = devices.dtype_name(options.dtype)
        self.resolved = settings.record() | ParallelOptions.pick(options) | {"layout": str(options.layout)}
        self.output, self.meter = output, Meter(self.state, counts_flops=settings.objective == "sft")
        self.expert_load = ExpertLoad(self.state) if self.state.experts else None
        self.eval_figures: dict[int, dict[str, float]] = {}
        self.metrics: metrics.Metrics | None = None

    def _try_images(self, image: Image, settings: TrainOptions) -> None:
        """Has the probe refuse images now, if it will. Features are kept if the run will need them again."""
        if self.end > len(self.data) or self.held_out or settings.prefers:
            self.state.towers.cache.use_disk()
        first = range(self.train_state.position, self.end)[: 0 if settings.train_towers else settings.batch_size]
        soon = [one for at in first for document in self.data.documents(self.order[at]) for one in images_of(document)]
        with torch.no_grad():
            images.encode(self.state, soon or [image])

    def _read_prompts(self, blueprint: Blueprint, settings: TrainOptions) -> online_setting.Setting:
        with internals.templates_dated(date.fromisoformat(self.train_state.day)):
            setting = online_setting.Setting(settings, blueprint)
            self.data: corpus.Corpus = setting.read(settings.data)
            sets: dict[str, corpus.Corpus] = {str(x): setting.read([x], True) for x in settings.eval_data or ()}
        self.held_out = HeldOut(sets, self.data) if sets else None
        return setting

    def _on_policy(
        self, setting: online_setting.Setting, blueprint: Blueprint, teacher: Blueprint | None, packed: Any
    ) -> objectives.Task:
        state, settings = self.state, self.settings
        setting.rewards.load_models(state, settings.micro_batch_size or settings.generations)
        shared = state, settings, setting, self.data, self.train_state
        if teacher:
            return tasks.OnPolicyDistillation(objectives.load_teacher(teacher, state.options, settings), *shared)
        reference = tasks.reference(state, settings, blueprint, packed) if settings.beta else None
        return tasks.Grpo(reference, *shared)

    def _read_data(self, blueprint: Blueprint, settings: TrainOptions, tokenizer: Callable[[], Any]) -> None:
        """With no --length, the length grows until no chat is cut."""
        state, reading = self.train_state, preview.reading_of(blueprint, settings)
        read = partial(corpus.read, tokenizer=tokenizer, reading=reading, day=date.fromisoformat(state.day))
        length, longest = blueprint.length(settings.length), blueprint.positions if state.keeps_rows_whole else None
        self.data = read(
            settings.selection,
            length=length,
            seed=settings.seed,
            packing=state.packing,
            longest=None if settings.length else longest,
        )
        sets = {
            str(source): read(
                replace(settings.selection, sources=[source], weights=None),
                length=self.data.length,
                seed=-1,
                longest=longest,
                held_out=True,
            )
            for source in settings.eval_data or ()
        }
        for data in (self.data, *sets.values()) if settings.length is None else ():
            corpus.verify_whole(data)
        parts = corpus.sources_of(self.data)
        if not state.step and any(part.stops for part in parts):
            for complaint in corpus.unknown_stops(parts, tokenizer()):
                raise ShardwrightError(complaint)
        self.held_out = HeldOut(sets, self.data) if sets else None
        if parts and not settings.scores:
            with suppress(ShardwrightError):  # rows of token ids need no tokenizer
                log.info(f"the first row, with ⟦what is trained on⟧: {preview.brief(parts[0], tokenizer())}")

    def _objective(self, teacher: Blueprint | None, same_type: bool) -> objectives.Task:
        """Makes what the run minimises. That is before a checkpoint is read, while the model is still the reference."""
        state, settings = self.state, self.settings
        if teacher:
            return objectives.distilling(state, settings, teacher)
        if settings.scores:
            return objectives.Task(state, settings, classifying.objective_for)
        if not settings.prefers:
            return objectives.Task(state, settings)
        made = preferences.Reference(state, settings)
        # A mixture's sources go through their epochs at different rates.
        stop = self.end if isinstance(self.data, corpus.Mixture) else min(self.end, len(self.data))
        needed: list[tuple[corpus.Corpus, Sequence[int]]] = [
            (self.data, [self.order[position] for position in range(stop)])
        ]
        if self.held_out is not None:
            needed += self.held_out.sequences()
        self.train_state.reference = made.refer(needed, self.train_state.reference, same_type)
        return objectives.Task(state, settings, made.objective_for)

    def run(self, progress: Progress) -> Report:
        train_state, settings, output, mesh = self.train_state, self.settings, self.output, self.state.mesh
        losses, rewards = list[float](), list[float]()
        with ExitStack() as stack:
            stack.enter_context(internals.templates_dated(date.fromisoformat(train_state.day)))
            stack.enter_context(self._keeping_progress())
            told_to_stop = stack.enter_context(noting_sigterm())
            output.begin(settings, self.resolved, range(train_state.step + 1, self.steps + 1))
            control.from_first("train", lambda: self._open_metrics(stack))
            log.info(
                f"training {self.steps:,} steps of {settings.batch_size} x {settings.length:,} tokens under "
                f"{mesh.layout}, "
                f"in {self.dtype} on {devices.device_name(mesh.device)}"
            )
            traces = output.path / "profile" if settings.profile and output.path else None
            has_no_best = settings.keep_best and not self._restore_best()
            if self.held_out is not None and (has_no_best or not train_state.step):
                self._record(self._evaluate())
            stepped = stack.enter_context(profiling(traces, self.steps - train_state.step))
            progress(train_state.step, self.steps, "")
            stopping, left = False, range(train_state.position, self.end)
            fed = stack.enter_context(closing(self.objective.batches(self.data, self.order, left, output.path)))
            while train_state.step < self.steps and not stopping:
                values, stopping, writing = self._step(fed, told_to_stop)
                stepped()
                losses.append(values["loss"])
                rewards += [values.get("reward", math.nan)] * (settings.objective == "grpo")
                last = train_state.step == self.steps
                if self.held_out is not None and (last or _is_due(train_state.step, settings.eval_every)):
                    values |= self._evaluate()
                self._record(values)
                progress(
                    train_state.step,
                    self.steps,
                    f"{'reward' if rewards else 'loss'} {(rewards or losses)[-1]:.4f}  {self.meter}",
                )
                self._checkpoint(stopping, writing, last)
            output.finish()
            finished = train_state.step == self.steps
            if finished:
                self._finish()
            self._compare_held_out()
        first = [self.order[i] for i in range(min(settings.batch_size or 1, self.end))]
        is_comparable = finished and not settings.is_online
        after = self.objective.means(self.objective.summed(self.data, first))["loss"] if is_comparable else math.nan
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
            eval_figures=self.eval_figures,
        )

    @contextmanager
    def _keeping_progress(self) -> Iterator[None]:
        """Writes a checkpoint if a reward, a server or an image ends the run: on all ranks, and between updates."""
        begun, state = self.train_state.step, self.train_state
        try:
            yield
        except Interrupted as error:
            if self.output.path is None or state.step == begun:
                raise ShardwrightError(str(error)) from None
            self.optimizer.zero_grad()
            self._checkpoint(stopping=True, writing=False, last=False)
            raise JobError(f"{error}. Step {state.step} is saved, and --resume goes on from it") from None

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
            opened = metrics.Metrics(
                self.output.path, self.settings, self.train_state.step, self.train_state.run_id, self.resolved
            )
            self.metrics = stack.enter_context(closing(opened))

    def _record(self, values: dict[str, float]) -> None:
        try:
            if self.metrics:
                self.metrics.add(self.train_state.step, values)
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
        train_state.first_loss = train_state.first_loss if train_state.step else float(loss)
        train_state.step, train_state.position = train_state.step + 1, train_state.position + len(indices)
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
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _checkpoint(self, stopping: bool, writing: bool, last: bool) -> None:
        every = self.settings.save_every
        if self.output.path and (stopping or (every and last) or _is_due(self.train_state.step, every)):
            self._verify_finite()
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
        if self.output.path is None:
            self._verify_finite()
        elif self.settings.keep_best:
            base = getattr(self.state.spec.model, ORIGIN).folder
            control.from_first("train", partial(best.publish, self.output.path, base))
            log.info(
                f"the saved model is that of step {self.train_state.best_step}, whose held-out loss was the lowest"
            )
        else:
            self._save(self.output.path)
        self.output.model_is_saved()

    def _save(self, path: Path) -> None:
        self._verify_finite()
        try:
            saving.save(self.state.spec.model, path, None, self.settings.merge)
        except ShardwrightError as error:
            raise self.output.failed(error) from None

    def _compare_held_out(self) -> None:
        first, last = self.train_state.first_eval_loss, self.eval_figures.get(self.steps, {}).get("loss")
        if first is not None and last is not None and not last <= first:
            log.warning(
                f"the held-out loss ended at {last:.4f}, above the {first:.4f} at which it began; lower "
                "--learning-rate, train for fewer steps, or pass --keep-best with --eval-every"
            )

    @announced("scoring the held-out data")
    def _evaluate(self) -> dict[str, float]:
        assert self.held_out is not None
        figures = self.eval_figures[self.train_state.step] = self.held_out.figures(self.objective)
        loss = figures["loss"]
        others = "".join(f", {name.replace('_', ' ')} {x:.4f}" for name, x in figures.items() if name != "loss")
        log.info(f"step {self.train_state.step}: the held-out loss is {loss:.4f}{others}")
        state = self.train_state
        state.first_eval_loss = state.first_eval_loss if state.step else loss
        if (
            self.settings.keep_best
            and self.output.path
            and (state.best_eval_loss is None or loss < state.best_eval_loss)
        ):
            self._save(self.output.path / best.HIDDEN)
            state.best_eval_loss, state.best_step = loss, state.step
        return {f"eval_{name}": value for name, value in figures.items()}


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


def _first_image(data: corpus.Corpus, held_out: HeldOut | None = None) -> Image | None:
    for one in (data, *(held_out.sets.values() if held_out else ())):
        prompts = (
            (image for row in one.rows for image in images_of(row.ids)) if isinstance(one, Questions) else iter(())
        )
        if image := next(prompts, None) or corpus.first_image(one):
            return image
    return None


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


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _adapter(settings: TrainOptions, blueprint: Blueprint) -> Callable[[Any], Any] | None:
    new = lora.asked_for(settings, blueprint, settings.lora_alpha, settings.revision)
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
