"""The output folder of a run: whose it is, its options, and its checkpoints."""

import fcntl
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from shardwright.errors import JobError, ShardwrightError
from shardwright.parallel.state import ParallelState
from shardwright.runtime import documents, durable, environment
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from shardwright.step.state import folder
from shardwright.step.state.saving import Saving
from shardwright.train.settings import Settings
from shardwright.weights import writing

OPTIONS = "options.yaml"


def checkpoints(out: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = {int(p.name[11:]): p for p in out.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", p.name)}
    return dict(sorted(found.items()))


class Output:
    def __init__(self, settings: Settings, given: dict[str, Any]) -> None:
        """`given` are the command's options. All ranks make one, and rank 0 alone touches the folder."""
        self._settings, self._given = settings, given
        self.path = None if settings.out is None else Path(settings.out).expanduser()
        self._saving: Saving | None = None
        self._lock: int | None = None
        restarted = any(control.gather("train", environment.was_restarted()))
        try:
            self.resumes = control.from_first("train", lambda: self._starting_point(restarted))
        except ShardwrightError:
            self.close()
            raise

    def _starting_point(self, restarted: bool) -> Path | None:
        settings, out = self._settings, self.path
        named = None if settings.resume_from is None else Path(settings.resume_from).expanduser()
        if out is None:
            log.info("there is no --out, so the result will not be saved")
            return named
        writing.verify_writable(out)
        if out.is_dir():
            self._take()
            folder.tidy(out, "checkpoint-*")
        newest = next(reversed(checkpoints(out).values()), None)
        again = (restarted or (environment.may_be_restarted() and not settings.overwrite)) and self._holds_this_run()
        if newest is not None and (settings.resume or again):
            return newest
        own = named is not None and named.resolve().parent == out.resolve()
        if (newest or writing.holds_model(out)) and not (settings.overwrite or own or again):
            held, advice = ("another run", "pass --resume, ") if newest else ("a model", "")
            raise ShardwrightError(f"{out} already holds {held}; {advice}choose another --out, or pass --overwrite")
        if settings.resume and named is None:
            log.info(f"{out} holds no checkpoint, so the run starts at its first step")
        return named

    def _holds_this_run(self) -> bool:
        assert self.path is not None
        with suppress(ShardwrightError, AttributeError):
            saved = documents.read(self.path / OPTIONS)
            asked = {"model": self._given["model"]} | self._settings.deciding()
            return all(value is None or saved.get(key) == value for key, value in asked.items())
        return False

    def _take(self) -> None:
        if self._lock is None and self.path is not None:
            self._lock = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShardwrightError(f"another run is writing to {self.path}; choose another --out") from None
            except OSError:
                pass  # some network file systems have no locks

    def begin(self, resolved: dict[str, Any]) -> None:
        def prepare(out: Path) -> None:
            with writing.explained(out):
                out.mkdir(parents=True, exist_ok=True)
                self._take()
                if self.resumes is None or self.resumes.resolve().parent != out.resolve():
                    for old in checkpoints(out).values():
                        folder.remove(old)
                for left in out.glob(".partial-*"):
                    shutil.rmtree(left, ignore_errors=True)
                kept = {
                    k: v for k, v in (self._given | resolved).items() if k not in ("resume", "resume_from", "overwrite")
                }
                durable.replace_text(out / OPTIONS, yaml.safe_dump(kept, sort_keys=False))

        control.from_first("train", lambda: self.path and prepare(self.path))  # type: ignore[func-returns-value]

    def save(
        self, step: int, state: ParallelState, optimizer: torch.optim.Optimizer, extra: dict[str, Any], background: bool
    ) -> None:
        assert self.path is not None
        self.finish()
        try:
            self._saving, self._step = (
                Saving(self.path / f"checkpoint-{step}", state, optimizer, extra, background),
                step,
            )
        except ShardwrightError as error:
            raise self._failed(error) from None
        if not background:
            self.finish()

    @property
    def is_writing(self) -> bool:
        return self._saving is not None and not self._saving.is_written

    def finish(self) -> None:
        """Waits for the checkpoint that is being written. Only then do older ones go."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        try:
            saving.finish()
        except ShardwrightError as error:
            raise self._failed(error) from None

        def prune() -> None:
            for old in [p for step, p in checkpoints(saving.path.parent).items() if step <= self._step][
                : -self._settings.keep
            ]:
                folder.remove(old)

        control.from_first("train", prune)

    def _failed(self, error: ShardwrightError) -> JobError:
        assert self.path is not None
        newest = next(reversed(checkpoints(self.path).values()), None)
        return JobError(f"{error}" + (f". {newest} is whole, and --resume goes on from it" if newest else ""))

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
