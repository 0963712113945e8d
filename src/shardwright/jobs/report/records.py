"""The files in which a run tells of itself, and how they are read back."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.runtime import documents, durable, output

VERSION = 1
OPTIONS, METRICS, SAMPLES, ROLLOUTS, ABOUT = (
    "options.yaml",
    "metrics.jsonl",
    "eval_samples.jsonl",
    "rollouts.jsonl",
    ".run.json",
)
MOST_NOTES = 200


@dataclass
class About:
    """What the other records do not say."""

    command: str = ""
    sets: list[str] = field(default_factory=list)  # the held-out ones
    sets_since: int = 0  # earlier steps were judged on other sets
    notes: list[str] = field(default_factory=list)  # on the data
    warnings: list[str] = field(default_factory=list)
    steps: int = 0  # that the run is to take
    ending: str = ""  # empty while it runs
    saved_step: int | None = None  # whose model is in the folder

    @classmethod
    def read(cls, out: Path) -> "About":
        """Reads it from a run's folder. Runs of earlier releases have none."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            record = json.loads((out / ABOUT).read_bytes())
            if (version := record.pop("version")) != VERSION:
                raise ShardwrightError(f"{out / ABOUT} has format {version}, from a later release; upgrade shardwright")
            return cls(**record)
        return cls()

    def write(self, out: Path) -> None:
        """Writes it to a run's folder."""
        with output.explained(out):
            durable.replace_text(out / ABOUT, json.dumps({"version": VERSION} | asdict(self), indent=1))


class Listener(logging.Handler):
    """Keeps a run's warnings, and the lines on its data."""

    def __init__(self, about: About) -> None:
        super().__init__()
        self._about = about

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        kept = self._about.warnings if is_warning else self._about.notes
        if (is_warning or hasattr(record, "noted")) and len(kept) < MOST_NOTES and record.getMessage() not in kept:
            kept.append(record.getMessage())


def saved_options(out: Path) -> dict[str, Any]:
    """Reads the `options.yaml` in a run's folder. It is empty if there is none that can be read."""
    with suppress(ShardwrightError):
        if isinstance(saved := documents.read(out / OPTIONS), dict):
            return saved
    return {}


def rows(file: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a file of steps, up to any line that a kill has cut short."""
    with suppress(OSError, ValueError, RecursionError), file.open("rb") as lines:
        for row in map(json.loads, lines):
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def keep_up_to(file: Path, step: int) -> None:
    """Drops a file's lines of later steps, which a resumed run repeats."""
    with output.explained(file), file.open("a+b") as lines:
        kept = lines.seek(0)
        with suppress(ValueError, KeyError, TypeError):
            for line in lines:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
        lines.truncate(kept)


def append(file: Path, step: int, added: Sequence[Mapping[str, Any]]) -> None:
    """Appends a step's rows."""
    with output.explained(file), file.open("a", encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(json.dumps({"step": step, **row}, ensure_ascii=False, default=str) + "\n" for row in added)
