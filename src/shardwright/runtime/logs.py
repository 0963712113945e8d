"""Log lines that carry their rank. Only rank 0 speaks, unless SHARDWRIGHT_LOG=all."""

import errno
import logging
import os
import sys
import warnings
from functools import cache
from typing import Any

log = logging.getLogger("shardwright")
NOTED = {"noted": True}  # as a line's `extra`: a run's report has it, as it has every warning


@cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has logged the same one."""
    log.warning(message)


def printable(text: str) -> str:
    """Spells out control characters, so that a file name or a model's output cannot steer a terminal."""
    return "".join(
        repr(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" or "\ud800" <= c <= "\udfff" else c
        for c in text
    )


def speaks() -> bool:
    """Whether this rank prints log lines."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("SHARDWRIGHT_LOG", "").lower() == "all"


class _RankHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if speaks():
            level = "warning: " if record.levelno >= logging.WARNING else ""
            # Looked up each time: a progress bar replaces sys.stderr to keep lines above itself.
            print(f"[rank {os.environ.get('RANK', '0')}] {level}{printable(record.getMessage())}", file=sys.stderr)


def set_up(own_process: bool) -> None:
    """Installs our log handler. In a process that we started, other libraries' warnings are left to rank 0 as well."""
    if not any(isinstance(handler, _RankHandler) for handler in log.handlers):
        log.addHandler(_RankHandler())
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
    if own_process and not speaks():
        warnings.simplefilter("ignore")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")


class _Outliving:
    """A standard stream that goes quiet when its pipe or its terminal has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _call(self, name: str, *args: Any) -> Any:
        try:
            return getattr(self._stream, name)(*args)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
        return getattr(self._stream, name)(*args)

    def write(self, text: str) -> int:
        return self._call("write", text)

    def flush(self) -> None:
        self._call("flush")


def outlive_readers() -> None:
    """Makes stdout and stderr ignore a closed pipe or terminal, so that a job does not die with its log's reader."""
    sys.stdout, sys.stderr = (stream and _Outliving(stream) for stream in (sys.stdout, sys.stderr))
