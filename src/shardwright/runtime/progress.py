"""How a job tells of its progress, without knowing how that is shown."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, done: int, total: int, status: str) -> None: ...


def silent(done: int, total: int, status: str) -> None:
    """Shows nothing."""


def size_text(count: float) -> str:
    if count < 1e3:
        return f"{count:.0f} B"
    unit, scale = next(
        ((unit, scale) for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= scale), ("kB", 1e3)
    )
    return f"{count / scale:.{0 if count >= 100 * scale else 1 if count >= 10 * scale else 2}f} {unit}"
