"""The options by which `train` and `eval` judge a model."""

from collections.abc import Iterator

from shardwright.config.data import InMemory
from shardwright.config.declaration import Options, Range, Resume, option

METRICS = ("exact_match", "final_number", "tool_call")


class JudgingOptions(Options, section="Evaluation"):
    """Which rows are held out, and how sampled answers to them are scored."""

    eval_fraction: float | None = option(
        None,
        "Hold out this share of --data, or if 1 or more, so many rows. Rows with one opening stay together.",
        Range(1e-9, 10**9, or_zero=True),
        resume=Resume.REFUSES_CHANGE,
    )
    metric: list[str | InMemory] | None = option(
        None,
        f"Score an answer to each held-out row: by {', '.join(METRICS)}, or a function. May be repeated.",
        metavar="NAME|FILE.py:NAME",
        resume=Resume.FORGETS,
        is_private=True,
    )
    eval_samples: int = option(3, "How many sampled answers of each held-out set to show and keep.", Range(0, 10**9))

    def judging_conflicts(self, objective: str, data: list[str | InMemory]) -> Iterator[str]:
        """Yields a message for each of these options that does not suit the job."""
        if self.eval_fraction and "random" in data:
            yield "--data random has no rows to hold out; give --eval-data random in place of --eval-fraction"
        if self.metric and objective in ("reward", "classify"):
            yield f"--metric scores sampled answers, and the model of --objective {objective} writes none; leave it out"
        for name in self.metric or ():
            if isinstance(name, str) and name not in METRICS and ":" not in name:
                yield f"--metric is {name!r}; use one of {', '.join(METRICS)}, or name a function as FILE.py:NAME"
