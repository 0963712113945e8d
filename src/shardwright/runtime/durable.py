"""Writes small files so that a crash leaves them whole."""

import os
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """A reader finds the old text or the new, whenever this process dies."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
