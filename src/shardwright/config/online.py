"""The options of training on the model's own samples: GRPO, and on-policy distillation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shardwright.config.data import InMemory
from shardwright.config.declaration import COUNT, ROWS, Options, Range, Resume, flag, option

FIXED, LOGGED, FORGOTTEN = Resume.REFUSES_CHANGE, Resume.LOGS_CHANGE, Resume.FORGETS
# Options that name code to run, or a server to trust. A checkpoint must not choose those, so a resume needs them again.
CODE = ("reward", "tools", "environment", "metric")
FOR_BOTH = ("generations", "max_new_tokens", "temperature", "cache_memory", "sampler", "call_timeout")
FOR_JUDGING = ("max_new_tokens", "cache_memory", "call_timeout")


@dataclass(frozen=True, eq=False)
class Code(InMemory):
    """A function or a class that a Python call gives as an object."""

    name: str = ""

    def __str__(self) -> str:
        return self.name or str(getattr(getattr(self.rows, "func", self.rows), "__name__", type(self.rows).__name__))


def named_or_code(given: Any) -> Any:
    """Marks what is not the name of a file. A dict gives each its name."""
    if isinstance(given, dict):
        return [Code(value, name) for name, value in given.items()]
    listed = given if isinstance(given, list | tuple) else [given]
    return None if given is None else [Code(one) if callable(one) else one for one in listed]


class RewardOptions(Options, section="Sampling and rewards"):
    """How answers are sampled and rewarded, in training and in evaluation."""

    reward: list[str | InMemory] | None = option(
        None,
        "A reward function of GRPO, or a reward model. May be repeated.",
        metavar="FILE.py:NAME",
        resume=FORGOTTEN,
        is_private=True,
    )
    reward_weights: str | None = option(None, "Each --reward's weight in the sum, such as 1,0.1.", resume=LOGGED)
    max_new_tokens: int = option(512, "The most tokens of an answer, with its tools' results.", COUNT, resume=FIXED)
    cache_memory: str | None = option(None, "A rank's budget for the KV cache, such as 8GB.", metavar="SIZE")
    tools: list[str | InMemory] | None = option(
        None,
        "Tools: a file's public functions, or one by name. May be repeated.",
        metavar="FILE.py",
        resume=FORGOTTEN,
        is_private=True,
    )
    environment: list[str | InMemory] | None = option(
        None,
        "A class with reset(), whose methods are tools. May be repeated.",
        metavar="FILE.py:CLASS",
        is_private=True,
        resume=FORGOTTEN,
    )
    max_turns: int = option(16, "The most turns of the model in an answer that uses tools.", COUNT, resume=LOGGED)
    call_timeout: float = option(300.0, "Seconds that one call of a reward or a tool may take.", Range(1e-3, 1e9))

    def reward_models(self) -> list[str]:
        """Returns the values of --reward that name a model, and not a function."""
        return [x for x in self.reward or () if isinstance(x, str) and not x.endswith(".py") and ":" not in x]

    def weights(self) -> list[float]:
        """Returns each reward's weight. It is empty if they are not numbers."""
        try:
            given = (self.reward_weights or "").replace(",", " ").split()
            return list(map(float, given)) if given else [1.0] * len(self.reward or ())
        except ValueError:
            return []

    def reward_conflicts(self, objective: str, samples: bool, judges: bool) -> Iterator[str]:
        """Yields a message for each of these options that does not suit the job, which may sample to train or judge."""
        declared = (OnlineOptions if isinstance(self, OnlineOptions) else RewardOptions).declared()
        for name, one in declared.items():
            if getattr(self, name) == one.default or objective == "grpo" or name == "on_policy":
                continue
            if name not in FOR_BOTH:
                yield f"{flag(name)} needs --objective grpo; give that too"
            elif not (samples or (judges and name in FOR_JUDGING)):
                more = ", or held-out data" * (name in FOR_JUDGING)
                yield f"{flag(name)} needs --objective grpo, or distill with --on-policy{more}; give one of them"
        if objective == "grpo" and not (self.reward or self.environment):
            yield "--objective grpo needs --reward FILE.py:NAME; name that function, or a reward model"
        if len(weights := self.weights()) != len(self.reward or ()) or not all(map(math.isfinite, weights)):
            yield f"--reward-weights is {self.reward_weights!r}; give one number for each --reward"


class OnlineOptions(RewardOptions, section="GRPO"):
    """How the policy gradient is made of the answers. The defaults are TRL's."""

    on_policy: bool = option(False, "Distil on the model's own samples, by the reverse KL.", resume=FIXED)
    generations: int | None = option(
        None, "Answers for each prompt. By default 8, or 1 for distillation.", ROWS, resume=LOGGED
    )
    temperature: float = option(1.0, "Of sampling, and of the loss.", Range(1e-3, 1e3), resume=LOGGED)
    sampler: str | None = option(
        None,
        "Sample on this vLLM server, which must see --out.",
        needs="out",
        metavar="URL",
        resume=FORGOTTEN,
        is_private=True,
    )

    iterations: int = option(1, "Updates on each batch of samples.", Range(1, 1000), resume=LOGGED)
    epsilon: float = option(0.2, "How far below 1 the policy's ratio is clipped.", Range(0.0, 1e3), resume=LOGGED)
    epsilon_high: float | None = option(None, "How far above 1. By default as far.", Range(0.0, 1e3), resume=LOGGED)
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "Clip each token's ratio, or as GSPO does, each answer's.", resume=LOGGED
    )
    scale_rewards: Literal["group", "batch", "none"] = option(
        "group", "Whose standard deviation the advantages are divided by.", resume=LOGGED
    )
    mask_truncated_completions: bool = option(False, "Do not train on answers that were cut off.", resume=LOGGED)
    sampler_correction: Literal["truncate", "mask", "none"] = option(
        "truncate",
        "What happens to a token that is over 3 times as likely to the trainer as to the sampler.",
        resume=LOGGED,
    )
    replay_routing: bool = option(True, "Send each token to the experts that the sampler chose.", resume=LOGGED)

    def online_conflicts(self, objective: str, judges: bool) -> Iterator[str]:
        """Yields a message for each of these options that does not suit the objective."""
        yield from self.reward_conflicts(objective, self.on_policy, judges)
        if self.on_policy and objective != "distill":
            yield "--on-policy needs --objective distill; give that too"
        if objective == "grpo" and self.generations == 1:
            yield "--generations is 1, and GRPO compares a prompt's answers with each other; use 2 or more"
        if self.sampler is not None and not self.sampler.startswith(("http://", "https://")):
            yield f"--sampler is {self.sampler!r}; give the server's address, such as http://localhost:8000"
