"""Crash-safe writes: whenever the process dies, a reader or the next writer finds the old content or the new.

`Staging` is the one way in which models and checkpoints are published. It has three steps:

1. The new entries are written to `.partial-*/new`. A crash here leaves a folder that `recover` deletes.
2. They are flushed to disk, and that folder is renamed to `.ready-*`. This rename is the commit.
3. The old entries move to `.ready-*/old`, and the new ones into place. After a crash here, `recover` finishes the job.
"""

import json
import os
import secrets
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

# What a staging folder holds. REPLACED and KEPT are the journal, and REPLACED becomes SET_ASIDE once that is done.
NEW, OLD, REPLACED, KEPT, SET_ASIDE = "new", "old", "replaced.json", "kept.json", "set aside"


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """Writes a small text file atomically."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    sync(partial)
    partial.replace(path)


@dataclass(frozen=True)
class Staging:
    """A hidden folder in which files and folders are written, to replace those of its parent in one commit."""

    path: Path

    @classmethod
    def create(cls, folder: Path, prefix: str = "") -> "Staging":
        """Makes one inside `folder`. Writers that do not hold the folder's lock each use a `prefix` of their own."""
        staging = cls(folder / f"{prefix}.partial-{secrets.token_hex(4)}")
        staging.new.mkdir(parents=True)
        return staging

    @property
    def new(self) -> Path:
        """The folder to write in."""
        return self.path / NEW

    def publish(self, replaced: Collection[str], kept: Collection[str] = ()) -> None:
        """Moves all that is in `new` to the parent folder, and deletes the entries `replaced` there.

        `kept` are paths of the form "folder/name", which move from a replaced folder to the new one of that name.
        """
        (self.path / REPLACED).write_text(json.dumps(list(replaced)))
        (self.path / KEPT).write_text(json.dumps(list(kept)))
        for file in self.path.rglob("*"):
            sync(file)
        _swap(self.path.rename(self.path.with_name(".ready-".join(self.path.name.rsplit(".partial-", 1)))))

    def discard(self) -> None:
        """Deletes what has not been published."""
        shutil.rmtree(self.path, ignore_errors=True)

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


def remove(path: Path) -> None:
    """Deletes a folder atomically, if it exists. Its parent must be locked, so that `recover` clears what is left."""
    if path.exists():
        with Staging.create(path.parent) as trash:
            path.rename(trash.path / OLD)


def committed(folder: Path, prefix: str = "") -> list[Path]:
    """Lists the staging folders that are committed and not yet swapped in. `prefix` is a glob pattern."""
    return list(filter(_is_staging, folder.glob(f"{prefix}.ready-*")))


def recover(folder: Path, prefix: str = "") -> None:
    """Cleans up after a killed writer: finishes what it committed, and deletes the rest. `prefix` is a glob pattern."""
    for ready in committed(folder, prefix):
        _swap(ready)
    for left in filter(_is_staging, folder.glob(f"{prefix}.partial-*")):
        Staging(left).discard()


def _is_staging(folder: Path) -> bool:
    """Whether we made this folder. One of the user's may have such a name too."""
    return folder.is_dir() and set(os.listdir(folder)) <= {NEW, OLD, REPLACED, KEPT, SET_ASIDE}


def _swap(ready: Path) -> None:
    """Moves the old entries aside and the new ones in, from any point of an earlier try. A failure undoes the moves."""
    folder, new, old, journal = ready.parent, ready / NEW, ready / OLD, ready / REPLACED
    old.mkdir(exist_ok=True)
    done: list[tuple[Path, Path]] = []

    def move(source: Path, target: Path) -> None:
        source.rename(target)
        done.append((source, target))

    try:
        if journal.exists():
            for name in set(json.loads(journal.read_text())) & set(os.listdir(folder)):
                move(folder / name, old / name)
            kept = json.loads((ready / KEPT).read_text()) if (ready / KEPT).exists() else []
            for name in {str(file.relative_to(old)) for file in old.glob("*/*")}.intersection(kept):
                move(old / name, new / name)
            move(journal, ready / SET_ASIDE)
        # Loaders look for the config first, so it comes last.
        for file in sorted(new.glob("*"), key=lambda file: file.name.endswith("config.json")):
            move(file, folder / file.name)
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        if journal.exists() and not any(old.iterdir()):
            shutil.rmtree(ready, ignore_errors=True)
        raise
    sync(folder)
    shutil.rmtree(ready, ignore_errors=True)
