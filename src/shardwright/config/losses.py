"""The options that choose among an objective's losses. Their names and defaults are TRL's."""

import math
from collections.abc import Iterator

from shardwright.config.declaration import AMOUNT, Options, Range, Resume, flag, option
from shardwright.errors import some

LOGGED = Resume.LOGS_CHANGE
WITHOUT_REFERENCE = ("sft", "simpo", "orpo")
DPO_LOSSES = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", *WITHOUT_REFERENCE),
)
LOSSES = {"dpo": DPO_LOSSES, "grpo": ("dapo", "dr_grpo", "grpo")}  # the first is the default


class LossOptions(Options, section="Losses"):
    """The form of an objective's loss."""

    beta: float | None = option(
        None,
        "The weight of the KL from the first model. By default 0.1, or 0 for GRPO.",
        Range(1e-6, 1e3, or_zero=True),
        resume=LOGGED,
    )
    loss_type: str | None = option(
        None,
        f"For DPO, one or more of {', '.join(DPO_LOSSES)}. For GRPO, dapo is the mean over tokens; dr_grpo divides by "
        "a constant; grpo is the mean of each answer's mean. By default the first.",
        resume=LOGGED,
    )
    loss_weights: str | None = option(None, "Each DPO loss's weight, such as 1,0.2.", needs="loss_type", resume=LOGGED)
    label_smoothing: float = option(
        0.0, "The share of wrong labels, for robust and exo_pair.", Range(0.0, 0.499), resume=LOGGED
    )
    simpo_gamma: float = option(0.5, "The margin of the loss simpo.", AMOUNT, resume=LOGGED)
    desirable_weight: float = option(1.0, "KTO's weight of good answers.", AMOUNT, resume=LOGGED)
    undesirable_weight: float = option(1.0, "KTO's weight of bad answers.", AMOUNT, resume=LOGGED)
    center_rewards: float = option(
        0.0, "The weight of a loss that holds a reward model's scores near 0.", AMOUNT, resume=LOGGED
    )

    def losses(self, objective: str) -> dict[str, float]:
        """Returns each loss with its weight. It is empty if the weights do not fit."""
        names = (self.loss_type or LOSSES.get(objective, [""])[0]).replace(",", " ").lower().split()
        try:
            weights = list(map(float, (self.loss_weights or "1 " * len(names)).replace(",", " ").split()))
            return dict(zip(names, weights, strict=True)) if all(map(math.isfinite, weights)) else {}
        except ValueError:
            return {}

    def needs_reference(self, objective: str) -> bool:
        """Whether the loss on preferences compares the model with a reference."""
        return objective == "kto" or bool(self.losses(objective).keys() - set(WITHOUT_REFERENCE))

    def loss_conflicts(self, objective: str) -> Iterator[str]:
        """Yields a message for each of these options that does not suit the objective."""
        losses, known = self.losses(objective), LOSSES.get(objective, ())
        if self.beta is not None and objective not in ("dpo", "kto", "grpo"):
            yield "--beta needs --objective dpo, kto or grpo; give one of them"
        if self.beta == 0 and objective in ("dpo", "kto"):
            yield f"--beta is 0, at which {objective} has no gradient; give more, such as 0.1"
        if self.loss_type is not None and not known:
            yield "--loss-type needs --objective dpo or grpo; give one of them"
        elif known and not losses:
            yield f"--loss-weights is {self.loss_weights!r}; give one number for each --loss-type"
        elif losses.keys() - set(known) or (objective == "grpo" and (len(losses) > 1 or self.loss_weights)):
            yield f"--loss-type is {self.loss_type!r}; for {objective}, use one of {some(known, len(known))}"
        if "exo_pair" in losses and not self.label_smoothing:
            yield "--loss-type exo_pair needs --label-smoothing; give that too, such as 0.001"
        users = {
            "label_smoothing": (losses.keys() & {"robust", "exo_pair"}, "--loss-type robust or exo_pair"),
            "simpo_gamma": ("simpo" in losses, "--loss-type simpo"),
            "desirable_weight": (objective == "kto", "--objective kto"),
            "undesirable_weight": (objective == "kto", "--objective kto"),
            "center_rewards": (objective == "reward", "--objective reward"),
        }
        for name, (is_used, needed) in users.items():
            if getattr(self, name) != self.declared()[name].default and not is_used:
                yield f"{flag(name)} needs {needed}; give that too"
