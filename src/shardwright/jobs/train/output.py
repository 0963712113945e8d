"""The output folder of a run: where it starts from, its options, and its checkpoints."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from shardwright.checkpoint import folder, migrations
from shardwright.checkpoint.folder import Damaged, Folder
from shardwright.checkpoint.saving import Saving
from shardwright.config.declaration import Resume
from shardwright.config.train import TrainOptions
from shardwright.data.source import name_of
from shardwright.errors import JobError, ShardwrightError, some
from shardwright.jobs.report import page
from shardwright.jobs.report.records import ABOUT, METRICS, OPTIONS, ROLLOUTS, SAMPLES, saved_options
from shardwright.jobs.train import best
from shardwright.parallel.state import ParallelState
from shardwright.runtime import durable, environment, output, paths
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log

RECORDS = (OPTIONS, METRICS, SAMPLES, ABOUT, "loss.png")  # and ROLLOUTS, of a run that samples
# Under --overwrite, the old run's records wait here until the new run has something whole. While it exists, the
# checkpoints are the old run's.
EARLIER = ".earlier-run"


def _numbered(out: Path) -> dict[int, Path]:
    found = {int(p.name[11:]): p for p in out.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", p.name)}
    return dict(sorted(found.items()))


def _serials(found: dict[int, Path]) -> dict[int, int]:
    """By step, each readable checkpoint's number in the order of writing."""
    serials = {}
    for step, path in found.items():
        with suppress(Damaged):
            serials[step] = Folder.open(path).record["history"]["serial"]
    return serials


def checkpoints(out: Path) -> dict[int, Path]:
    """Lists our checkpoints by step, oldest first. After --resume-from, that is not the order of their steps."""
    found = {step: path for step, path in _numbered(out).items() if folder.is_ours(path)}
    serials = _serials(found)
    order = sorted(serials, key=lambda step: (serials[step], step))
    # One that cannot be read is the newest, unless a later one was written after it was damaged.
    unread = [step for step in found if step not in serials]
    newest = found[order[-1]].stat().st_mtime if order else 0
    later = [step for step in unread if not order or (step > order[-1] and found[step].stat().st_mtime >= newest)]
    return {step: found[step] for step in [*(step for step in unread if step not in later), *order, *later]}


def last_sound(out: Path) -> Path | None:
    """Finds the newest checkpoint whose files all match their checksums."""
    for path in reversed(checkpoints(out).values()):
        with suppress(ShardwrightError):
            found = Folder.open(path)
            found.verify(list(found.record["files"]))
            return path
    return None


def _samples(options: dict[str, Any]) -> bool:
    return options.get("objective") == "grpo" or bool(options.get("on_policy"))


class Output:
    """The output folder of a training run.

    It holds the lock, finds where to resume, and saves and prunes checkpoints.
    """

    def __init__(self, settings: TrainOptions) -> None:
        """All ranks make one, and rank 0 alone touches the folder."""
        self._settings, self._records = settings, (*RECORDS, *[ROLLOUTS] * settings.is_online)
        self.path = None if settings.out is None else paths.given(settings.out)
        self._saving: Saving | None = None
        self._owned, self._serial = ExitStack(), 0
        self._replaces = False  # on rank 0: the folder holds an old run, which goes once this one has something whole
        restarted = any(control.gather("train", environment.was_restarted()))
        try:
            self.resumes = control.from_first("train", lambda: self._starting_point(restarted))
        except BaseException:
            self.close()
            raise

    def _starting_point(self, restarted: bool) -> Path | None:
        settings, out = self._settings, self.path
        named = None if settings.resume_from is None else paths.given(settings.resume_from)
        if out is None:
            log.info("there is no --out, so the result will not be saved")
            return named
        output.verify_apart(map(name_of, [*settings.data, *(settings.eval_data or ())]), out, self._records)
        owner = self._owned.enter_context(output.owning(out, settings.overwrite))
        with output.explained(out):
            folder.recover(out, "checkpoint-[0-9]*")
            self._restore_records()
        newest = next(reversed(checkpoints(out).values()), None)
        may_be_again = restarted or (environment.may_be_restarted() and not settings.overwrite)
        again = may_be_again and not (out / EARLIER).exists() and self._holds_this_run(out)
        own = named is not None and named.resolve().parent == out.resolve()
        if newest is not None and (again or (settings.resume and not own)):
            return self._continuing(owner, newest)
        if again or own:
            return self._continuing(owner, named)
        if newest and not settings.overwrite:
            raise ShardwrightError(
                f"{out} already holds another run; pass --resume, choose another --out, or pass --overwrite"
            )
        # A run of ours that stopped before it saved anything has left only its records.
        owner.verify_vacant(*(() if saved_options(out).keys() >= {"model", "data", "layout"} else self._records))
        if settings.resume and named is None:
            log.info(f"{out} holds no checkpoint, so the run starts at its first step")
        if settings.is_online and not _samples(saved_options(out)):
            owner.verify_vacant(ROLLOUTS)
        if not (out / ABOUT).exists():
            owner.verify_vacant(SAMPLES)
        self._replaces = settings.overwrite
        return named

    def _continuing(self, owner: output.Owner, checkpoint: Path | None) -> Path | None:
        owner.overwrite |= migrations.has_model_without_manifest(owner.path)
        owner.continues = True
        return checkpoint

    def _holds_this_run(self, out: Path) -> bool:
        saved, settings = migrations.run_options(saved_options(out)), self._settings
        asked = {"model": settings.model} | settings.record(Resume.LOGS_CHANGE, Resume.REFUSES_CHANGE)
        return all(value is None or saved[key] == value for key, value in asked.items())

    def _restore_records(self) -> None:
        assert self.path is not None
        for file in (self.path / EARLIER).glob("*"):
            file.replace(self.path / file.name)

    def begin(self, settings: TrainOptions, resolved: dict[str, Any], steps: range) -> None:
        """Writes `options.yaml`, and sets aside the records of a run that is to be overwritten.

        `settings` have what the run has inherited, and `steps` are those that it will end.
        """
        self._settings, every = settings, settings.save_every or (settings.saves_per_epoch and 1)

        def prepare(out: Path) -> int:
            due = [
                step for step in _numbered(out) if step in steps and every and (not step % every or step == steps[-1])
            ]
            if taken := [f"checkpoint-{step}" for step in due if not folder.may_replace(out / f"checkpoint-{step}")]:
                raise ShardwrightError(
                    f"{out} holds {some(taken, 3)}, which another tool wrote; move that away, or choose another --out"
                )
            with output.explained(out):
                if self._replaces:
                    (out / EARLIER).mkdir(exist_ok=True)
                    for name in (name for name in self._records if (out / name).exists()):
                        (out / name).replace(out / EARLIER / name)
                else:
                    durable.remove(out / EARLIER)
                kept = {key: x for key, x in resolved.items() if key not in ("resume", "resume_from", "overwrite")}
                durable.replace_text(out / OPTIONS, yaml.safe_dump(kept, sort_keys=False))
            return max(_serials(checkpoints(out)).values(), default=0)

        if (out := self.path) is not None:
            self._serial = control.from_first("train", lambda: prepare(out))

    def save(
        self, step: int, state: ParallelState, optimizer: torch.optim.Optimizer, extra: dict[str, Any], background: bool
    ) -> None:
        """Starts the checkpoint of `step`, and unless `background`, waits for it."""
        assert self.path is not None
        self.finish()
        self._step, self._serial = step, self._serial + 1
        history = {"serial": self._serial, "resumed_from": self.resumes and str(self.resumes.absolute())}
        try:
            path, kept = self.path / f"checkpoint-{step}", self.path / best.HIDDEN if self._settings.keep_best else None
            self._saving = Saving(path, state, optimizer, extra, background, history, kept)
        except ShardwrightError as error:
            raise self.failed(error) from None
        if not background:
            self.finish()

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing a checkpoint in the background."""
        return self._saving is not None and not self._saving.is_written

    def finish(self) -> None:
        """Waits for the checkpoint that is being written. Only then do older ones go."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        try:
            saving.finish()
        except ShardwrightError as error:
            raise self.failed(error) from None

        def prune() -> None:
            self._supersede(self._step)
            earlier = [path for step, path in checkpoints(saving.path.parent).items() if step <= self._step]
            for old in earlier[: -self._settings.keep]:
                folder.remove(old)

        control.from_first("train", prune)

    def model_is_saved(self) -> None:
        """Removes the run that this one overwrites, now that the new model is whole."""
        control.from_first("train", self._supersede)

    def _supersede(self, own: int | None = None) -> None:
        if self._replaces and self.path is not None:
            for old in (path for step, path in checkpoints(self.path).items() if step != own):
                folder.remove(old)
            durable.remove(self.path / EARLIER)
            self._replaces = False

    def failed(self, error: ShardwrightError) -> JobError:
        """Turns a failed write into an error that names the last sound checkpoint. All ranks call it."""
        sound = control.from_first("train", lambda: None if self._replaces or not self.path else last_sound(self.path))
        return JobError(
            f"{error}" + (f". {sound} is whole, and --resume-from {sound} goes on from it" if sound else "")
        )

    def close(self) -> None:
        """Releases the lock. If this run saved nothing, the records of the run that it was to overwrite come back."""
        with self._owned, suppress(OSError):
            if self._replaces and self.path is not None and any((self.path / EARLIER).glob("*")):
                for name in (SAMPLES, ABOUT):  # which the earlier run may not have had
                    (self.path / name).unlink(missing_ok=True)
                self._restore_records()
                page.refresh(self.path)
