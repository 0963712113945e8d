"""A checkpoint's folder: its record, its checksums, and how it appears and goes at once."""

import hashlib
import io
import json
import pickle
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright.errors import ShardwrightError, brief
from shardwright.models.fingerprint import Fingerprint
from shardwright.runtime import durable, model_files, output
from shardwright.runtime.logs import log
from shardwright.weights import files

VERSION = 1
RECORD, VALUES = "state.json", "values.pt"
CARRIED = "carried"  # a folder of the tensors that no module has, under their source's keys
BEST = "best"  # a folder with the best model so far, of a run that keeps that
_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


class Damaged(ShardwrightError):
    """A checkpoint cannot be read."""


def _hidden(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _damaged(file: Path, reason: str) -> Damaged:
    return Damaged(f"{file} is damaged ({reason}); use an earlier checkpoint, or a sound copy of this one")


def pickled(values: Any) -> bytes:
    """Only what torch's restricted reader takes."""
    stream = io.BytesIO()
    try:
        torch.save(values, stream)
        torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        raise ShardwrightError(
            "`extra` or the optimizer holds an object that only code could restore; keep to tensors, numbers, "
            "strings, lists, tuples and dicts"
        ) from None
    return stream.getvalue()


def is_ours(path: Path) -> bool:
    """Whether it is one of our checkpoints, or what is left of one."""
    with suppress(OSError):
        if (path / VALUES).exists() or any(path.glob("shard-*-model-*.safetensors")):
            return True
        return b'"shapes"' in (path / RECORD).read_bytes()
    return False


def may_replace(path: Path) -> bool:
    return not path.exists() or is_ours(path) or (path.is_dir() and not any(path.iterdir()))


def begin(path: Path) -> Path:
    """The hidden folder to write in."""
    output.verify_writable(path.parent)
    if not may_replace(path):
        raise ShardwrightError(f"{path} holds something other than a training checkpoint; choose another path")
    partial = _hidden(path, "partial")
    with output.explained(path):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    return partial


def commit(partial: Path, path: Path, record: dict[str, Any]) -> None:
    """Every file that `record` does not yet list is added to it."""
    with output.explained(path):
        for file in filter(Path.is_file, sorted(partial.rglob("*"))):
            if (name := file.relative_to(partial).as_posix()) not in record["files"]:
                durable.sync(file)
                record["files"][name] = {"sha256": output.checksum(file)}
        record = {"version": VERSION} | record
        durable.replace_text(partial / RECORD, json.dumps(record | {"sha256": _digest(record)}))
        durable.sync(partial)
        old, listed = _hidden(path, "replaced"), _own_names(path)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        durable.sync(path.parent)
        for file in old.glob("*"):  # what the user put beside our files stays
            if file.name not in listed and not (path / file.name).exists():
                file.rename(path / file.name)
        shutil.rmtree(old, ignore_errors=True)


def _own_names(path: Path) -> set[str]:
    """What a checkpoint's record lists in its folder, or without a record, what has one of our files' names."""
    with suppress(ShardwrightError):
        return {RECORD, *(Path(name).parts[0] for name in Folder.open(path).record["files"])}
    names = (file.name for file in path.glob("*"))
    return {RECORD, VALUES, CARRIED, BEST, *(n for n in names if _SHARD.fullmatch(n) or model_files.is_loaded(n))}


def remove(path: Path) -> None:
    """Removes a checkpoint. What the user has put in its folder goes to a folder beside it."""
    partial, own = _hidden(path, "partial"), _own_names(path)
    for file in [file for file in path.iterdir() if file.name not in own]:
        (kept := path.with_name(f"from-{path.name}")).mkdir(exist_ok=True)
        log.info(f"{path} is no longer kept, so {file.name} moves to {kept}")
        shutil.move(file, kept / (f"{secrets.token_hex(3)}-{file.name}" if (kept / file.name).exists() else file.name))
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(path.rename(partial), ignore_errors=True)


def tidy(parent: Path, pattern: str) -> None:
    """Clears up after a writer that was killed."""
    for old in parent.glob(f".{pattern}.replaced"):
        if not (path := parent / old.name[1:].removesuffix(".replaced")).exists():
            old.rename(path)
    for kind in ("partial", "replaced"):
        for left in parent.glob(f".{pattern}.{kind}"):
            shutil.rmtree(left, ignore_errors=True)


@dataclass(frozen=True)
class Folder:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Folder":
        if not path.exists() and _hidden(path, "replaced").exists():
            path = _hidden(path, "replaced")
        file = path / RECORD
        if not file.is_file():
            inside = sorted(path.glob(f"*/{RECORD}"), key=lambda found: (len(str(found)), found))
            example = f", such as {inside[-1].parent}" if inside else ""
            if is_ours(path):
                raise _damaged(file, "it is missing")
            raise ShardwrightError(f"{file} does not exist; give a training checkpoint's folder{example}")
        try:
            record = json.loads(file.read_bytes())
            if record["version"] != VERSION:
                raise ShardwrightError(
                    f"{file} has format {record['version']}, from a later release; upgrade shardwright"
                )
            if record.pop("sha256") != _digest(record):
                raise ValueError("its checksum differs")
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in record["files"]):
                raise ValueError("it names a file outside its folder")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise _damaged(file, brief(error)) from None
        return cls(path, record)

    def verify(self, names: list[str]) -> None:
        for name in names:
            try:
                if output.checksum(self.path / name) != self.record["files"][name]["sha256"]:
                    raise _damaged(self.path / name, "its checksum differs")
            except OSError as error:
                raise _damaged(self.path / name, str(error.strerror)) from None

    def verify_base(self, fingerprint: Fingerprint, name: str) -> None:
        """Adapters mean nothing on other weights than they were trained on."""
        base = self.record.get("base", {})
        if fingerprint.contradicts(Fingerprint.stored(base)):
            raise ShardwrightError(
                f"{self.path} holds adapters for {base['name']} as it was then, and {name} has other weights; "
                "use that model, or put it back there"
            )

    def compute_type(self) -> torch.dtype:
        """The type that the run computed in, which its config records."""
        self.verify(["config.json"])
        config = json.loads((self.path / "config.json").read_bytes())
        return getattr(torch, config.get("dtype") or "float32")

    def saves_float32(self) -> bool:
        """Whether the run's model is to be saved in float32 alone."""
        kinds = (getattr(torch, text) for text in self.record["source"]["dtypes"].values())
        return all(kind == torch.float32 for kind in kinds if kind.is_floating_point)

    def carried(self) -> dict[str, files.Readable]:
        names = (name for name in self.record["files"] if name.startswith(f"{CARRIED}/") and name.endswith("tensors"))
        return files.open_tensors([self.path / name for name in names])

    def values(self) -> dict[str, Any]:
        self.verify([VALUES])
        try:
            return torch.load(self.path / VALUES, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise _damaged(self.path / VALUES, "it holds more than data") from None
