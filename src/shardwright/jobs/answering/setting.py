"""All that a run on its own samples reads before any weights: the user's code, and the prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.config.data import InMemory
from shardwright.config.inference import EvalOptions
from shardwright.config.judging import METRICS
from shardwright.config.online import CODE
from shardwright.config.train import TrainOptions
from shardwright.data import questions
from shardwright.data.examples import Chat, Completion
from shardwright.data.questions import Questions
from shardwright.data.rows import Encoder
from shardwright.errors import ShardwrightError, counted, some
from shardwright.families.vision.images import images_of
from shardwright.jobs.answering.episodes import Dialogue
from shardwright.jobs.answering.judges import Judge
from shardwright.jobs.answering.rewards import Rewards
from shardwright.jobs.answering.tools import Toolbox
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log

CALL = "reading the prompts"


def code_names(settings: TrainOptions, before: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns the names of the run's code, for its checkpoints. It refuses a resume that has left some out."""
    names = {option: list(map(str, getattr(settings, option) or ())) for option in CODE}
    for option, earlier in before.items():
        if option == "metric" and not names[option] and set(earlier) <= set(METRICS):
            names[option] = earlier
        if earlier and not names[option]:
            raise ShardwrightError(
                f"the checkpoint's run had --{option} {some(earlier)}, and checkpoints run no code; pass that again"
            )
        if earlier != names[option]:
            log.info(
                f"--{option} was {some(earlier) or 'not given'} until now, and is {some(names[option])} from here on"
            )
    return names


class Setting:
    """The run's tools, rewards and tokenizer. All ranks make one."""

    def __init__(self, settings: TrainOptions | EvalOptions, blueprint: Blueprint) -> None:
        self._settings, self._blueprint, tokenizer = settings, blueprint, blueprint.tokenizer()
        reading = blueprint.reading(None, True).with_images(settings.max_pixels, settings.fetch_images)
        self._encoder = Encoder(lambda: tokenizer, reading)
        self.dialogue = Dialogue(self._encoder)
        self.toolbox = control.together(CALL, lambda: Toolbox(settings))
        judges = {name: Judge(name, settings.trust_remote_code) for name in settings.reward_models()}
        self.rewards = control.together(CALL, lambda: Rewards(settings, self.toolbox, judges))
        if settings.objective == "grpo" and not self.rewards.weights:
            raise ShardwrightError("the environment has no method get_reward; give it one, or pass --reward")

    def _encode(self, example: Chat | Completion, columns: dict[str, Any]) -> np.ndarray:
        ids = self.dialogue.ids(offered := self.toolbox.offered(example, columns))
        if isinstance(offered, Chat) and offered.given != getattr(example, "given", None):
            self.dialogue.syntax(offered)
        return ids

    def read(self, names: Sequence[str | InMemory], held_out: bool = False) -> Questions:
        """Reads prompts, and refuses any that leaves no room for an answer."""
        settings, is_open = self._settings, self.toolbox.has_environments
        has_template = bool(self.dialogue.tokenizer.chat_template)
        ways = self._encoder.with_images, self._encode
        rows = control.from_first(CALL, lambda: questions.read(names, has_template, *ways, held_out, is_open))
        if getattr(settings, "sampler", None) and not held_out and any(images_of(row.ids) for row in rows):
            raise ShardwrightError("the prompts have images, which --sampler cannot send; leave that option out")
        if settings.reward_models() and any(images_of(row.ids) for row in rows):
            raise ShardwrightError("the prompts have images, which a reward model would not get; use a reward function")
        most = self._blueprint.positions if held_out or not settings.length else self._blueprint.length(settings.length)
        longest = max(rows, key=lambda row: len(row.ids))
        if len(longest.ids) >= most:
            raise ShardwrightError(
                f"the prompt at {longest.place} has {len(longest.ids):,} tokens, and a sequence may have {most:,}; "
                "shorten it, or raise --length"
            )
        is_free = is_open or settings.tools or (settings.length and not held_out)  # later turns are rendered anew
        found = Questions(rows, most if is_free else min(most, len(longest.ids) + settings.max_new_tokens))
        if short := sum(len(row.ids) + settings.max_new_tokens > most for row in rows):
            log.warning(
                f"{short:,} prompts leave less than --max-new-tokens of the {most:,} tokens that a sequence may have"
            )
        if not held_out:
            plain = sum(isinstance(row.example, Completion) for row in rows)
            log.info(
                f"{counted(len(rows), 'prompt')} of up to {len(longest.ids):,} tokens"
                + (f", {plain:,} of them plain text with no chat template" if plain else "")
                + (f"; the rewards get the columns {some(found.names)}" if found.names and self.rewards.weights else "")
            )
        return found

    def stops(self, data: Questions) -> frozenset[int]:
        """Returns the tokens that end a turn."""
        first = data.rows[0]
        return frozenset(self.dialogue.stops(self.toolbox.offered(first.example, first.columns)))
