"""A run's step, its place in the data, and its options. This is what a checkpoint of `train` keeps as its `extra`."""

import json
import math
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from shardwright.checkpoint.folder import Folder
from shardwright.config.layout import is_auto, parse
from shardwright.config.train import NEEDS, Settings
from shardwright.data.corpus import Corpus, sources_of
from shardwright.data.rows import LABELS
from shardwright.errors import ShardwrightError, some
from shardwright.jobs.train.output import OPTIONS
from shardwright.runtime import documents
from shardwright.runtime.comm import job
from shardwright.runtime.logs import log

RANDOM_STEPS = 10
INCIDENTAL = "architectures dtype torch_dtype transformers_version use_cache tie_word_embeddings rope_scaling".split()
INCIDENTAL += ["output_router_logits"]
FIXED: tuple[str, ...] = ("seed", "length", "column", "all_tokens", "rope_theta", "lora", "lora_alpha", "lora_targets")
FIXED += ("data_weights", "add_tokens", "per_turn", "qlora", "freeze", "set", "objective", "optimizer")


PLACING = ("layout", "micro_batch_size", *Settings("random").layout_options())  # what the layout auto may choose
SCHEDULE = ("learning_rate", "warmup", "schedule")


@dataclass
class TrainState:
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
    best_eval_loss: float | None = None
    best_step: int = 0
    reference: dict[str, Any] = field(default_factory=dict)  # for preferences: documents' hashes, and their scores
    steps: int = 0  # that the schedule runs to
    warmup_steps: int = 0
    rate_scale: float = 1.0  # of the schedule, which is stretched when a run's length changes
    revision: str | None = None
    keeps_rows_whole: bool = False  # we chose the length
    trains_vocabulary: bool = False  # beside LoRA, for control tokens that the base has not learned
    adds_router_loss: bool = False  # to a loss on preferences

    @classmethod
    def read(cls, path: Path) -> "TrainState":
        extra = Folder.open(path).values()["extra"]
        if not isinstance(extra, dict) or "shardwright.train" not in extra:
            raise ShardwrightError(f"{path} was not written by `train`; export it, and train the result")
        found = cls(**{"labels": 1, "packing": "next fit"} | extra["shardwright.train"])
        found.options = {"objective": "sft", "optimizer": "adamw"} | found.options
        with suppress(ShardwrightError, TypeError):  # earlier releases kept these only beside their checkpoints
            beside = documents.read(path.parent / OPTIONS)
            found.options = {key: beside[key] for key in ("merge", *PLACING) if key in beside} | found.options
        return found

    @property
    def extra(self) -> dict[str, Any]:
        return {"step": self.step, "shardwright.train": dict(vars(self))}

    def inherited(self, settings: Settings) -> Settings:
        """Gives each option that the user left out the checkpoint's value, also where its default depends on others."""
        asked = settings.lasting()
        unsaid = [key for key in self.options if key in asked and (asked[key] is None or key in settings.unsaid)]
        if settings.out is None:
            unsaid = [key for key in unsaid if key not in NEEDS["out"]]
        if "layout" in unsaid and not _fits(self.options["layout"]):
            log.info(
                f"the run's layout, {self.options['layout']}, does not fit this job's ranks, so it is {settings.layout}"
            )
            unsaid.remove("layout")
        if settings.steps or settings.epochs:
            unsaid = [key for key in unsaid if key not in ("steps", "epochs")]
        settings = replace(settings, **{key: self.options[key] for key in unsaid})
        for key, value in settings.deciding().items():
            before, flag = self.options.get(key, value), f"--{key.replace('_', '-')}"
            if before != value and key in FIXED:
                raise ShardwrightError(
                    f"the checkpoint's run had {flag} {before}, not {value}; repeat that, "
                    f"or export it and train the result"
                )
            if before != value and key not in ("data", "chat_template"):
                log.info(f"{flag} was {before} until now, and is {value} from here on")
        if self.options and settings.eval_data != self.options.get("eval_data"):
            self.first_eval_loss = self.best_eval_loss = None
        if not settings.keep_best:
            self.best_eval_loss = None
        if self.best_eval_loss is not None and settings.merge != self.options.get("merge", settings.merge):
            raise ShardwrightError(
                "the run's best model so far was saved with another --merge; leave that out, or pass --no-keep-best"
            )
        if settings.eval_data is None and (settings.eval_every or settings.keep_best):
            raise ShardwrightError("--eval-every and --keep-best need --eval-data; give that too")
        settings.verify_objective()
        return settings

    def ends(self, settings: Settings, data: Corpus) -> tuple[int, int]:
        """The last step, and the position after it."""
        assert settings.batch_size is not None
        relabelled = self.data not in ("", data.digest) and self._may_be_relabelled(settings, data)
        if relabelled:
            log.warning(
                f"an earlier release began this run, and this one corrects the labels of {settings.data}, so it cannot "
                "be checked against the checkpoint; the run goes on with the corrected ones"
            )
        elif self.data not in ("", data.digest):
            raise ShardwrightError(
                f"{some(settings.selection.names)} is not the data of the checkpoint's run, or has another chat "
                "template; use that run's, or export it and train the result"
            )
        if settings.steps or data.endless:
            steps = settings.steps or RANDOM_STEPS
            end = self.position + (steps - self.step) * settings.batch_size
        else:
            end = math.ceil((settings.epochs or 1) * len(data))
            end = max(end, self.position) if relabelled else end
            steps = self.step + math.ceil((end - self.position) / settings.batch_size)
        if end < self.position:
            raise ShardwrightError(
                f"the checkpoint is at step {self.step}, past this run's end; raise --steps or --epochs"
            )
        return steps, end

    def follow_schedule(self, settings: Settings, steps: int, data: Corpus) -> None:
        """Fits the schedule to a run of `steps`. A change of length alone goes on from the rate that was reached."""
        if not self.step or any(self.options.get(key) != getattr(settings, key) for key in SCHEDULE):
            self.steps, self.warmup_steps, self.rate_scale = steps, settings.warmup_steps(steps), 1.0
            return
        if not self.steps:  # earlier releases did not record it
            sequences = math.ceil((self.options["epochs"] or 1) * len(data))
            planned = RANDOM_STEPS if data.endless else math.ceil(sequences / self.options["batch_size"])
            self.steps = max(self.step, self.options["steps"] or planned)
            self.warmup_steps = settings.warmup_steps(self.steps)
        before, after = (settings.rate_factor(self.step - 1, end, self.warmup_steps) for end in (self.steps, steps))
        self.steps, self.rate_scale = steps, self.rate_scale * (before / after)
        if before != after:
            log.info(
                f"the learning rate goes on from {self.rate(settings, self.step - 1):.2g}, and decays over the steps "
                "that are left; to schedule it anew, give another --learning-rate"
            )

    def rate(self, settings: Settings, step: int) -> float:
        assert settings.learning_rate is not None
        return settings.learning_rate * self.rate_scale * settings.rate_factor(step, self.steps, self.warmup_steps)

    def _may_be_relabelled(self, settings: Settings, data: Corpus) -> bool:
        """Whether this may be the same data, as read by later rules. Plain text is read as it always was."""
        parts, before = sources_of(data), self.options.get("data")
        names = [Path(name).name for name in (before if isinstance(before, list) else [str(before)])]
        same = names == [Path(part.name).name for part in parts]
        same &= settings.chat_template == self.options.get("chat_template")
        return self.labels < LABELS and same and not all(part.cached.is_text for part in parts)


def _fits(layout: str) -> bool:
    with suppress(ShardwrightError):
        return is_auto(layout) or bool(parse(layout, job.size()))
    return False


def verify_config(path: Path, config: Any) -> None:
    """The weights come from the checkpoint, and all else from the model that was named."""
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
