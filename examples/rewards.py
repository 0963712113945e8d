"""A reward and a tool for `train --objective grpo`, in the forms that TRL takes."""

import re


def correct(completions, answer, **_):
    """Gives 1 if the last number that the model wrote is the row's `answer`."""
    written = (
        re.findall(r"\d+", messages[-1]["content"]) if messages[-1]["role"] == "assistant" else []
        for messages in completions
    )
    return [float(numbers[-1:] == [str(right)]) for numbers, right in zip(written, answer, strict=True)]


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b
