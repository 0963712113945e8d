"""Log lines that carry their rank. Only rank 0 speaks, unless SHARDWRIGHT_LOG=all."""

import logging
import os
import sys
import warnings

log = logging.getLogger("shardwright")


def printable(text: str) -> str:
    """Spells out control characters, so that a file name or a model's output cannot steer a terminal."""
    return "".join(
        repr(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" or "\ud800" <= c <= "\udfff" else c
        for c in text
    )


def speaks() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("SHARDWRIGHT_LOG", "").lower() == "all"


class _RankHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if speaks():
            level = "warning: " if record.levelno >= logging.WARNING else ""
            # Looked up each time: a progress bar replaces sys.stderr to keep lines above itself.
            print(f"[rank {os.environ.get('RANK', '0')}] {level}{printable(record.getMessage())}", file=sys.stderr)


def set_up(own_process: bool) -> None:
    """In a process that we started, other libraries' warnings are left to rank 0 as well."""
    if not any(isinstance(handler, _RankHandler) for handler in log.handlers):
        log.addHandler(_RankHandler())
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
    if own_process and not speaks():
        warnings.simplefilter("ignore")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
