"""A run's step, its place in the data, and its options. This is what a checkpoint of `train` keeps as its `extra`."""

import json
import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from shardwright.checkpoint import migrations
from shardwright.checkpoint.folder import Folder
from shardwright.config.data import InMemory
from shardwright.config.declaration import Resume
from shardwright.config.layout import is_auto, parse
from shardwright.config.train import RANDOM_STEPS, TrainOptions, replaced_by
from shardwright.data.corpus import Corpus, end_of, sources_of, streams_of
from shardwright.data.rows import LABELS
from shardwright.data.source import name_of
from shardwright.errors import ShardwrightError, some
from shardwright.jobs.report.records import saved_options
from shardwright.jobs.train.optimizer import rate_factor, warmup_steps
from shardwright.runtime.comm import job
from shardwright.runtime.logs import log

INCIDENTAL = "architectures dtype torch_dtype transformers_version use_cache tie_word_embeddings rope_scaling".split()
INCIDENTAL += ["output_router_logits"]
SCHEDULE = ("learning_rate", "warmup", "schedule", "decay", "min_learning_rate")


@dataclass
class TrainState:
    """All that a run needs to go on, besides its weights and its optimizer."""

    step: int = 0
    position: int = 0  # sequences that have been trained on
    first_loss: float = math.nan
    data: str = ""  # its digest
    options: dict[str, Any] = field(default_factory=dict)  # those that a resumed run inherits
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    labels: int = LABELS
    packing: str = "best fit"
    day: str = field(default_factory=lambda: date.today().isoformat())  # for a chat template that writes the date
    first_eval_loss: float | None = None
    best_eval_loss: float | None = None  # the figure of --best-by, negated if more is better
    best_step: int = 0
    stale_evals: int = 0  # since the best
    owes_eval: bool = False  # this step's evaluation failed, so a resume begins with it
    sets_since: int = 0  # the first step that was judged on today's held-out sets
    reference: dict[str, Any] = field(default_factory=dict)  # for preferences: documents' hashes, and their scores
    steps: int = 0  # that the schedule runs to
    warmup_steps: int = 0
    rate_scale: float = 1.0  # of the schedule, which is stretched when a run's length changes
    keeps_rows_whole: bool = False  # we chose the length
    trains_vocabulary: bool = False  # beside LoRA, for control tokens that the base has not learned
    adds_router_loss: bool = False  # to a loss on preferences or rewards
    code: dict[str, list[str]] = field(
        default_factory=dict
    )  # the names of its rewards, tools, environments and metrics
    streams: dict[str, Any] = field(default_factory=dict)  # the place of each streamed source, by its number
    scales: str = ""  # a digest of them, under --keep-quantized
    card: dict[str, Any] = field(default_factory=dict)  # for a model that is exported from the checkpoint
    judged: dict[str, Any] = field(default_factory=dict)  # for the card: the figures at first, at best and at last

    @classmethod
    def read(cls, path: Path) -> "TrainState":
        """Reads the state from a checkpoint of `train`."""
        extra = Folder.open(path).values()["extra"]
        if not isinstance(extra, dict) or "shardwright.train" not in extra:
            raise ShardwrightError(f"{path} was not written by `train`; export it, and train the result")
        return cls(**migrations.train_state(extra["shardwright.train"], saved_options(path.parent)))

    @property
    def extra(self) -> dict[str, Any]:
        """The state, as a checkpoint stores it."""
        return {"step": self.step, "shardwright.train": dict(vars(self))}

    def inherited(self, settings: TrainOptions) -> TrainOptions:
        """Gives each option that the user left out the checkpoint's value, and refuses a change that cannot be."""
        declared, given = TrainOptions.declared(), settings.given
        taken = {name: value for name, value in self.options.items() if given is not None and name not in given}
        if settings.out is None:
            taken = {name: value for name, value in taken.items() if "out" not in declared[name].needs.split()}
        if "layout" in taken and not _fits(layout := taken["layout"]):
            log.info(f"the run's layout, {layout}, does not fit this job's ranks, so it is {settings.layout}")
            del taken["layout"]
        taken = {name: value for name, value in taken.items() if name not in replaced_by(given or ())}
        step = ("accumulation_steps", "micro_batch_size")
        if settings.accumulation_steps and all(getattr(settings, name) == self.options.get(name) for name in step):
            taken["batch_size"] = self.options["batch_size"]  # also on another count of ranks
        if str(InMemory(None)) in (taken.get("eval_data") or ()):
            raise ShardwrightError("the checkpoint's run had its held-out data in memory; pass eval_data= again")
        settings = replace(settings, **taken)
        for name, value in settings.record(Resume.REFUSES_CHANGE, Resume.LOGS_CHANGE).items():
            before, flag = self.options.get(name, value), declared[name].flag
            if before != value and declared[name].resume is Resume.REFUSES_CHANGE:
                raise ShardwrightError(
                    f"the checkpoint's run had {flag} {before}, not {value}; repeat that, "
                    "or export it and train the result"
                )
            if before != value and name not in ("data", "chat_template"):  # `ends` compares the tokens themselves
                log.info(f"{flag} was {before} until now, and is {value} from here on")
        if self.options and settings.record()["eval_data"] != self.options.get("eval_data"):
            self.first_eval_loss = self.best_eval_loss = None
            self.judged, self.sets_since = {}, self.step + 1
        before = self.options.get("best_by"), bool(self.options.get("keep_best"))
        if not (settings.keep_best or settings.patience) or before != (settings.best_by, settings.keep_best):
            self.best_eval_loss = None
        if self.best_eval_loss is None:
            self.stale_evals = 0
        elif settings.keep_best and settings.merge != self.options.get("merge", settings.merge):
            raise ShardwrightError(
                "the run's best model so far was saved with another --merge; leave that out, or pass --no-keep-best"
            )
        return replace(settings, given=None)

    def verify_data(self, settings: TrainOptions, data: Corpus) -> None:
        """Refuses other data than the checkpoint's, and a run that ends before the checkpoint."""
        names = some(map(name_of, settings.data))
        relabelled = self.data not in ("", data.digest) and migrations.may_be_relabelled(
            self.options, self.labels, settings, sources_of(data)
        )
        if relabelled:
            log.warning(
                f"an earlier release began this run, and this one corrects the labels of {names}, so it cannot "
                "be checked against the checkpoint; the run goes on with the corrected ones"
            )
        elif self.data not in ("", data.digest):
            raise ShardwrightError(
                f"{names} is not the data of the checkpoint's run, or has another chat "
                "template; use that run's, or export it and train the result"
            )
        planned = self._end(settings, data, self.position) if not (relabelled or streams_of(data)) else self.position
        if planned < self.position or (settings.steps or self.step) < self.step:
            raise ShardwrightError(
                f"the checkpoint is at step {self.step}, past this run's end; raise --steps or --epochs"
            )

    def verify_scales(self, digest: str) -> None:
        """Refuses another quantized model than the run's, since only its weights come from the checkpoint."""
        if self.scales not in ("", digest):
            raise ShardwrightError("the model has other scales than that of the checkpoint's run; name the run's own")
        self.scales = digest

    def _end(self, settings: TrainOptions, data: Corpus, position: int) -> int:
        assert settings.batch_size is not None
        if settings.steps or data.endless:
            return self.position + ((settings.steps or RANDOM_STEPS) - self.step) * settings.batch_size
        return end_of(data, settings.epochs or 1, position + settings.batch_size)

    def ends(self, settings: TrainOptions, data: Corpus) -> tuple[int, int]:
        """Returns the run's last step, and the position in the data after it. A stream's are estimates at first."""
        end = max(self.position, self._end(settings, data, self.position))
        return self.step + math.ceil((end - self.position) / (settings.batch_size or 1)), end

    def parts(self, settings: TrainOptions, data: Corpus) -> Iterator[range]:
        """Yields the positions of each step that is left, once their sequences are ready. All ranks call it."""
        start = self.position
        while part := range(start, min(start + (settings.batch_size or 1), self._end(settings, data, start))):
            for stream, position in streams_of(data, part.stop).values():
                stream.reach(position + 1)
            yield part
            start = part.stop

    def follow_schedule(self, settings: TrainOptions, steps: int, data: Corpus) -> None:
        """Fits the schedule to a run of `steps`. A change of length alone goes on from the rate that was reached."""
        earlier = {key: self.options.get(key, settings.declared()[key].default) for key in SCHEDULE}
        if not self.step or any(value != getattr(settings, key) for key, value in earlier.items()):
            self.steps, self.warmup_steps, self.rate_scale = steps, warmup_steps(settings, steps), 1.0
            return
        if not self.steps:
            self.steps = max(self.step, migrations.planned_steps(self.options, None if data.endless else len(data)))
            self.warmup_steps = warmup_steps(settings, self.steps)
        before, after = (rate_factor(settings, self.step - 1, end, self.warmup_steps) for end in (self.steps, steps))
        self.steps, self.rate_scale = steps, self.rate_scale * (before / after)
        if before != after:
            log.info(
                f"the learning rate goes on from {self.rate(settings, self.step - 1):.2g}, and decays over the steps "
                "that are left; to schedule it anew, give another --learning-rate"
            )

    def rate(self, settings: TrainOptions, step: int) -> float:
        """The learning rate at `step`, counted from 0."""
        assert settings.learning_rate is not None
        least = settings.min_learning_rate if step >= self.warmup_steps else 0.0
        factor = self.rate_scale * rate_factor(settings, step, self.steps, self.warmup_steps)
        return least + (settings.learning_rate - least) * factor


def _fits(layout: str) -> bool:
    with suppress(ShardwrightError):
        return is_auto(layout) or bool(parse(layout, job.size()))
    return False


def verify_config(path: Path, config: Any) -> None:
    """Refuses a model whose config is not the checkpoint's, since only the weights come from the checkpoint."""
    with suppress(OSError, ValueError):
        before, now = json.loads((path / "config.json").read_bytes()), json.loads(config.to_json_string())
        if before.get("model_type") == config.get_text_config().model_type:  # the first release left towers out
            now = json.loads(config.get_text_config().to_json_string())
        shared = (before.keys() & now.keys()) - set(INCIDENTAL)
        if differing := sorted(key for key in shared if _plain(before[key]) != _plain(now[key])):
            raise ShardwrightError(
                f"{path} is of a model whose config has another {some(differing, 3)}; name the run's own model"
            )


def _plain(value: Any) -> Any:
    """Of an inner config, the keys that came or went with a release of transformers would differ."""
    return None if isinstance(value, dict) and "model_type" in value else value
