"""A run's step, its place in the data, and its options. This is what a checkpoint of `train` keeps as its `extra`."""

import math
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwright.data.corpus import Corpus
from shardwright.errors import ShardwrightError
from shardwright.runtime.logs import log
from shardwright.step.state.folder import Folder
from shardwright.train.settings import Settings

RANDOM_STEPS = 10
FIXED = ("seed", "length", "column", "all_tokens", "rope_theta", "lora", "lora_alpha", "lora_targets")


@dataclass
class TrainState:
    step: int = 0
    position: int = 0  # sequences that have been trained on
    first_loss: float = math.nan
    data: str = ""  # its digest
    options: dict[str, Any] = field(default_factory=dict)  # those that decide the losses
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))

    @classmethod
    def read(cls, path: Path) -> "TrainState":
        extra = Folder.open(path).values()["extra"]
        if not isinstance(extra, dict) or "shardwright.train" not in extra:
            raise ShardwrightError(f"{path} was not written by `train`; export it, and train the result")
        return cls(**extra["shardwright.train"])

    @property
    def extra(self) -> dict[str, Any]:
        return {"step": self.step, "shardwright.train": dict(vars(self))}

    def inherited(self, settings: Settings) -> Settings:
        """What is left unsaid stays as it was, also where its default depends on the layout."""
        asked = settings.deciding()
        unsaid = [key for key in self.options if asked[key] is None]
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
            if before != value and key != "data":
                log.info(f"{flag} was {before} until now, and is {value} from here on")
        return settings

    def ends(self, settings: Settings, data: Corpus) -> tuple[int, int]:
        """The last step, and the position after it."""
        assert settings.batch_size is not None
        if self.data not in ("", data.digest):
            raise ShardwrightError(
                f"{settings.data} is not the data of the checkpoint's run; use that, or export it and train the result"
            )
        if settings.steps or data.endless:
            steps = settings.steps or RANDOM_STEPS
            end = self.position + (steps - self.step) * settings.batch_size
        else:
            end = math.ceil((settings.epochs or 1) * len(data))
            steps = self.step + math.ceil((end - self.position) / settings.batch_size)
        if end < self.position:
            raise ShardwrightError(
                f"the checkpoint is at step {self.step}, past this run's end; raise --steps or --epochs"
            )
        return steps, end
