"""The errors that are reported as a message, with no traceback."""

from collections.abc import Iterable


class ShardwrightError(Exception):
    """Input that is refused. The message names the value, why it fails and what would work."""


class WriteError(ShardwrightError):
    """The disk is full or has failed. That is no fault of the input, so a command exits as for a `JobError`."""


class Interrupted(ShardwrightError):
    """A step could not get its images, its samples or their rewards. The model is as the step before left it."""


class JobError(RuntimeError):
    """A job that was accepted could not finish: a rank died, or the numbers stopped being finite."""


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,048 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Iterable[str], most: int = 8) -> str:
    """Lists names in a message, without letting a long list bury the rest of it."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def brief(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
