"""The owner of an output folder: its lock, which of its files are ours, and how a new model replaces the old.

One process owns a folder, which in a job is rank 0. docs/output.md gives the rules.
"""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from shardwright.errors import ShardwrightError, WriteError, some
from shardwright.runtime import durable, model_files, paths
from shardwright.runtime.logs import log

VERSION = 1
MANIFEST, LOCK = ".shardwright.json", ".shardwright.lock"
LARGEST_HASHED = 1 << 26
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)  # from `flock`, where a file system has none
_owners: dict[tuple[Path, int], "Owner"] = {}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns an OSError from writing to `path` into a message for the user."""
    try:
        yield
    except OSError as error:
        kind = (
            WriteError
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, None)
            else ShardwrightError
        )
        raise kind(
            f"cannot write to {path}: {error.strerror or error}; make room there, or choose another path"
        ) from None


def verify_writable(path: Path) -> None:
    """Refuses a path that cannot be written.

    It tries a write, since permission bits say nothing of read-only mounts.
    """
    with explained(path):
        nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
        if not nearest.is_dir():
            raise ShardwrightError(f"cannot write to {path}: {nearest} is not a folder; choose another path")
        os.rmdir(tempfile.mkdtemp(prefix=".trial-", dir=nearest))


def verify_apart(data: Iterable[str], out: Path, records: Collection[str] = ()) -> None:
    """Refuses a job's data that has the name and the place of a model's file, or of one of the job's `records`."""
    for file in map(paths.given, data):
        if file.parent.resolve() == out.resolve() and (model_files.is_loaded(file.name) or file.name in records):
            raise ShardwrightError(f"{file} is the run's data, and has the name of a file that it writes; rename it")


def checksum(path: Path) -> str:
    """Returns a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link(source: "str | Path", target: "str | Path") -> None:
    """Makes a hard link, or a copy on a file system that has none."""
    try:
        os.link(source, target)
    except OSError:  # a file system with no hard links
        shutil.copyfile(source, target)


def copy_model(source: Path, target: Path, linked: bool = False) -> None:
    """Copies the model or adapter in one folder into another. Only files that nobody will edit may be `linked`."""
    names = [file.name for file in source.iterdir() if file.is_file() and model_files.is_loaded(file.name)]
    for name in {*names, *model_files.companions(source), *model_files.own_code(source)}:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (link if linked else shutil.copyfile)(source / name, target / name)


@contextmanager
def locked(file: Path, what: Path) -> Iterator[None]:
    """Holds the lock `file` on `what`. Folders that were made for it go again if they stay empty."""
    verify_writable(file.parent)
    with ExitStack() as stack:
        for made in reversed([folder for folder in file.absolute().parents if not folder.exists()]):
            stack.callback(_remove_if_empty, made)
        with explained(what):
            _lock(file, what, stack)
        stack.callback(file.unlink, missing_ok=True)
        yield


def _lock(file: Path, what: Path, stack: ExitStack) -> None:
    refusal = f"another run is writing to {what}; wait for it, or choose another --out"
    try:
        try:
            stack.enter_context(filelock.FileLock(file, timeout=0.2, thread_local=False, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            marker = file.with_name(f"{file.name}.owner")  # it names its process, so its own host can tell that it died
            refusal += f". If that run has died on another host, remove {marker}"
            stack.enter_context(filelock.SoftFileLock(marker, timeout=0.2, thread_local=False))
    except filelock.Timeout:
        raise ShardwrightError(refusal) from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def owning(path: Path, overwrite: bool = False) -> Iterator["Owner"]:
    """Locks an output folder, recovers it from any crash, and yields its `Owner`.

    A job that owns it already gets the same owner again.
    """
    key = path.resolve(), threading.get_ident()
    if key in _owners:
        yield _owners[key]
        return
    with locked(path / LOCK, path):
        with explained(path):
            durable.recover(path)
            _owners[key] = owner = Owner(path, overwrite)
        try:
            yield owner
        finally:
            del _owners[key]


def _signature(file: Path) -> str:
    if file.is_dir():
        return " ".join(f"{inner.name} {_signature(inner)}" for inner in sorted(file.iterdir()))
    size = file.stat().st_size
    return f"{size} bytes" if size > LARGEST_HASHED or file.suffix == ".safetensors" else checksum(file)


class Owner:
    """A locked output folder, which decides what files a new model replaces."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite  # the user has asked that the model there be replaced, whoever wrote it
        self.continues = False  # the model or adapter that we wrote there is this job's own earlier result
        self._published = self._manifest_identity()  # tells one manifest from the next

    def names(self) -> list[str]:
        """Lists the folder's entries."""
        return sorted(file.name for file in self.path.iterdir())

    def ours(self) -> dict[str, str]:
        """Returns the files that we published and that have not changed since, each with its checksum or size."""
        file = self.path / MANIFEST
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if (record := json.loads(file.read_bytes()))["version"] != VERSION:
                raise ShardwrightError(
                    f"{file} has format {record['version']}, from a later release; upgrade shardwright"
                )
            listed = {name: record["files"][name] for name in self.names() if name in record["files"]}
            return {name: known for name, known in listed.items() if _signature(self.path / name) == known}
        return {}

    def verify_vacant(self, *others: str) -> None:
        """Refuses a folder with files that a new model would replace or mix with. `others` are the job's files."""
        if self.overwrite:
            return
        if taken := [name for name in self.names() if model_files.is_loaded(name) or name in others]:
            held = "a model" if any(map(model_files.is_weights, taken)) else some(taken, 3)
            raise ShardwrightError(f"{self.path} already holds {held}; choose another --out, or pass --overwrite")

    def verify_kind(self, is_adapter: bool, base: Path | None) -> None:
        """Refuses to put an adapter where another model than its `base` is, or a model where an adapter is.

        They cannot both stay, since transformers would load the one on top of the other.
        """
        if self.overwrite or (is_adapter and self._is(base)):
            return
        own = self.ours() if self.continues else {}
        is_other = model_files.MODEL_WEIGHTS.fullmatch if is_adapter else model_files.ADAPTER.__contains__
        if taken := [name for name in self.names() if is_other(name) and name not in own]:
            there, new = ("a whole model", "an adapter") if is_adapter else ("an adapter", "a whole model")
            raise ShardwrightError(
                f"{self.path} holds {there} ({some(taken, 2)}), which {new} would replace; save to another folder, "
                "or remove those files"
            )

    def _is(self, folder: Path | None) -> bool:
        return folder is not None and folder.resolve() == self.path.resolve()

    def _manifest_identity(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = (self.path / MANIFEST).stat()
            return status.st_size, status.st_mtime_ns
        return None

    @contextmanager
    def staged(self, keeps_tokenizer: bool = False, base: Path | None = None) -> Iterator[Path]:
        """Yields a hidden folder to write a model in, and publishes its files once all are written.

        With `keeps_tokenizer`, one that the user put there stays in place of the new one. `base` is an adapter's.
        """
        with explained(self.path), durable.Staging.create(self.path) as staging:
            yield (new := staging.new)
            if self._manifest_identity() != self._published:  # some file systems lock for one host only
                aside = new.rename(self.path / staging.path.name.replace(".partial", "unpublished", 1))
                raise WriteError(
                    f"another job has saved a model to {self.path} while this one ran; that one stays, and this "
                    f"job's is in {aside}"
                )
            ours = self.ours()
            kept = self._users_tokenizer(new, ours) if keeps_tokenizer and not self.overwrite else []
            card = model_files.CARD
            if (new / card).exists() and card in self.names() and card not in ours:
                log.info(f"{self.path / card} is yours, and stays in place of a model card")
                (new / card).unlink()
            names = {file.name for file in new.iterdir()}
            stale = [name for name in self.names() if name in names or self._is_stale(name, names, ours, base)]
            files = {name: known for name, known in ours.items() if name not in stale and name not in kept}
            files |= {file.name: _signature(file) for file in new.iterdir()}
            (new / MANIFEST).write_text(json.dumps({"version": VERSION, "files": files}, indent=1))
            staging.publish([name for name in (*stale, MANIFEST) if name not in kept])
            self._published = self._manifest_identity()

    def _users_tokenizer(self, new: Path, ours: dict[str, str]) -> list[str]:
        """If any file there is not ours and not the same as the new one, all of that tokenizer stays."""
        there = [name for name in self.names() if name in model_files.TOKENIZER]
        theirs = [name for name in there if name not in ours]
        if all((new / name).exists() and _signature(new / name) == _signature(self.path / name) for name in theirs):
            return []
        log.info(f"{self.path} has a tokenizer of its own, which stays; to replace it, pass tokenizer= or remove it")
        is_whole = any(name not in model_files.TEMPLATES for name in theirs)  # and not just a template
        for file in new.iterdir():
            if file.name in model_files.TOKENIZER and (is_whole or file.name in theirs):
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        return there if is_whole else theirs

    def _is_stale(self, name: str, new: set[str], ours: dict[str, str], base: Path | None) -> bool:
        if "adapter_config.json" not in new:
            return model_files.is_weights(name) or name in ours or (self.overwrite and model_files.is_loaded(name))
        if self._is(base):  # the adapter is for the model that is there
            return name in model_files.ADAPTER
        return name in ours or name in model_files.ADAPTER or (self.overwrite and model_files.is_loaded(name))
