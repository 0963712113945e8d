"""A checkpoint's folder: its record, its checksums, and how it appears and goes at once."""

import glob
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

from shardwright.checkpoint import migrations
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


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _damaged(file: Path, reason: str) -> Damaged:
    return Damaged(f"{file} is damaged ({reason}); use an earlier checkpoint, or a sound copy of this one")


def pickled(values: Any) -> bytes:
    """Serializes values with `torch.save`, and refuses what `weights_only` could not load."""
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
    """Whether `path` is one of our checkpoints, or what is left of one."""
    with suppress(OSError):
        if (path / VALUES).exists() or any(path.glob("shard-*-model-*.safetensors")):
            return True
        return b'"shapes"' in (path / RECORD).read_bytes()
    return False


def may_replace(path: Path) -> bool:
    """Whether a checkpoint may be written at `path`: it is missing, empty, or a checkpoint of ours."""
    return not path.exists() or is_ours(path) or (path.is_dir() and not any(path.iterdir()))


def begin(path: Path) -> durable.Staging:
    """Starts a checkpoint that is to be at `path`. Its files go to `staging.new / path.name`."""
    output.verify_writable(path.parent)
    with output.explained(path):
        recover(path.parent, glob.escape(path.name))
        if not may_replace(path):
            raise ShardwrightError(f"{path} holds something other than a training checkpoint; choose another path")
        staging = durable.Staging.create(path.parent, f".{path.name}")
        (staging.new / path.name).mkdir()
    return staging


def commit(staging: durable.Staging, path: Path, record: dict[str, Any]) -> None:
    """Writes the record, with a checksum of each file that it does not yet list, and publishes the checkpoint.

    What the user has put in an earlier checkpoint at `path` stays.
    """
    new = staging.new / path.name
    with output.explained(path):
        for file in filter(Path.is_file, sorted(new.rglob("*"))):
            if (name := file.relative_to(new).as_posix()) not in record["files"]:
                record["files"][name] = {"sha256": output.checksum(file)}
        record = {"version": VERSION} | record
        (new / RECORD).write_text(json.dumps(record | {"sha256": _digest(record)}))
        kept = [f"{path.name}/{file.name}" for file in _users_files(path) if not (new / file.name).exists()]
        staging.publish([path.name], kept)


def _users_files(path: Path) -> list[Path]:
    """What the checkpoint's record does not list, or without a record, what has none of our files' names."""
    found = list(path.glob("*"))
    try:
        own = {Path(name).parts[0] for name in Folder.open(path).record["files"]}
    except ShardwrightError:
        names = (file.name for file in found)
        own = {VALUES, CARRIED, BEST, *(n for n in names if _SHARD.fullmatch(n) or model_files.is_loaded(n))}
    return [file for file in found if file.name not in own and file.name != RECORD]


def remove(path: Path) -> None:
    """Removes a checkpoint. What the user has put in its folder goes to a folder beside it."""
    for file in _users_files(path):
        (kept := path.with_name(f"from-{path.name}")).mkdir(exist_ok=True)
        log.info(f"{path} is no longer kept, so {file.name} moves to {kept}")
        shutil.move(file, kept / (f"{secrets.token_hex(3)}-{file.name}" if (kept / file.name).exists() else file.name))
    durable.remove(path)


def recover(parent: Path, pattern: str) -> None:
    """Cleans up after a killed writer of the checkpoints whose names match the glob `pattern`."""
    migrations.recover_checkpoints(parent, pattern)
    durable.recover(parent, f".{pattern}")


def _located(path: Path) -> Path:
    """The checkpoint's folder, which is still hidden if its writer was killed as it swapped it in."""
    if path.exists():
        return path
    swaps = durable.committed(path.parent, glob.escape(f".{path.name}"))
    hidden = [*(ready / durable.NEW / path.name for ready in swaps), migrations.replaced_checkpoint(path)]
    return next(filter(Path.exists, hidden), path)


@dataclass(frozen=True)
class Folder:
    """A checkpoint on disk, with its record from `state.json`."""

    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Folder":
        """Reads and checks the record. The other files are checked by `verify`."""
        path = _located(path)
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
        return cls(path, migrations.checkpoint_record(record))

    def verify(self, names: list[str]) -> None:
        """Checks these files against their checksums."""
        for name in names:
            try:
                if output.checksum(self.path / name) != self.record["files"][name]["sha256"]:
                    raise _damaged(self.path / name, "its checksum differs")
            except OSError as error:
                raise _damaged(self.path / name, str(error.strerror)) from None

    def verify_base(self, fingerprint: Fingerprint, name: str) -> None:
        """Refuses a base model with other weights than the checkpoint's adapters were trained on."""
        base = self.record["base"]
        if fingerprint.contradicts(Fingerprint.stored(base)):
            raise ShardwrightError(
                f"{self.path} holds adapters for {base['name']} as it was then, and {name} has other weights; "
                "use that model, or put it back there"
            )

    def compute_type(self) -> torch.dtype:
        """Returns the dtype that the run computed in, which its config records."""
        self.verify(["config.json"])
        config = json.loads((self.path / "config.json").read_bytes())
        return getattr(torch, config.get("dtype") or "float32")

    def saves_float32(self) -> bool:
        """Whether the run's model is to be saved in float32 alone."""
        kinds = (getattr(torch, text) for text in self.record["source"]["dtypes"].values())
        return all(kind == torch.float32 for kind in kinds if kind.is_floating_point)

    def carried(self) -> dict[str, files.Readable]:
        """Opens the tensors that no module has, such as towers and draft heads."""
        names = (name for name in self.record["files"] if name.startswith(f"{CARRIED}/") and name.endswith("tensors"))
        return files.open_tensors([self.path / name for name in names])

    def values(self) -> dict[str, Any]:
        """Loads `values.pt`: `extra`, the optimizer's groups and step counts, and the random states."""
        self.verify([VALUES])
        try:
            return torch.load(self.path / VALUES, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise _damaged(self.path / VALUES, "it holds more than data") from None
