"""A `Trainer`'s checkpoint is a model that transformers opens, with a folder inside that any layout resumes."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from shardwright import api
from shardwright.checkpoint import migrations
from shardwright.checkpoint.folder import Folder
from shardwright.errors import ShardwrightError
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log

STATE = "training_state"
CALL = "sw.Trainer's checkpoint"


class Checkpointing(transformers.Trainer):
    """The part of `sw.Trainer` that saves models, and saves and resumes checkpoints."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model and its tokenizer with `sw.save`. All ranks call it."""
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        api.save(self.model, output_dir or self.args.output_dir, tokenizer=tokenizer)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.state.best_model_checkpoint = control.gather(CALL, self.state.best_model_checkpoint, patient=True)[0]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        numpy_state = [x.tolist() if isinstance(x, np.ndarray) else x for x in np.random.get_state()]
        extra = {"scheduler": self.lr_scheduler.state_dict(), "python": random.getstate(), "numpy": numpy_state}
        extra["batches"] = self.args.gradient_accumulation_steps  # in a step, over all data ranks
        api.save_state(Path(output_dir, STATE), self.model, self.optimizer, extra)

    def _save_rng_state(self, output_dir: str) -> None:
        """It is saved with the optimizer."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are read with the optimizer."""
        path = Path(resume_from_checkpoint)
        if not all(control.gather(CALL, (path / "trainer_state.json").is_file())):
            raise ShardwrightError(
                f"{path} has no trainer_state.json; resume from a whole checkpoint, in a folder that all hosts see"
            )
        if not all(control.gather(CALL, (path / STATE).is_dir())):
            raise ShardwrightError(
                f"{path} was saved by transformers' Trainer or with save_only_model, so it has no optimizer that we "
                "can lay out; give it to sw.load, and start a new run"
            )
        stored = control.from_first(CALL, lambda: Folder.open(path / STATE).values()["extra"].get("batches"))
        asked = self.args.gradient_accumulation_steps
        batches = stored or migrations.trainer_batches(self, path, state_of(self.model).mesh.data.size)
        if batches != asked:
            log.info(f"a step keeps the checkpoint's {batches} batches over all data ranks, and not {asked}")
            self.args.gradient_accumulation_steps = batches

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        self._resumed = api.load_state(Path(checkpoint, STATE), self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(self._resumed["scheduler"])
        self._generators = {module: module.get_rng_state() for module in _generators()}

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Called once the data has been skipped, which draws numbers too."""
        if checkpoint is None:
            return
        random.setstate(self._resumed["python"])
        np.random.set_state(tuple(self._resumed["numpy"]))
        for module, state in self._generators.items():
            module.set_rng_state(state)

    def _load_best_model(self) -> None:
        api.load_state(Path(self.state.best_model_checkpoint, STATE), self.model, self.optimizer)


def _generators() -> list[Any]:
    device = job.join().device
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
