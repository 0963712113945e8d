"""The steps of a run on its own samples: sample, score, and update."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.data.questions import Questions
from shardwright.errors import Interrupted
from shardwright.families import peft, routing
from shardwright.generate import sampler
from shardwright.generate.drawing import Distribution
from shardwright.generate.requests import Stops
from shardwright.jobs import held_out
from shardwright.jobs.answering.episodes import Episode
from shardwright.jobs.answering.rewards import held_out_totals, summed_rewards, totals
from shardwright.jobs.answering.rollouts import Order, Roller, Source, sampling
from shardwright.jobs.answering.setting import Setting
from shardwright.jobs.report.records import ROLLOUTS, keep_up_to
from shardwright.jobs.train.feed import Fed
from shardwright.jobs.train.objectives import Figures, Task
from shardwright.jobs.train.online import records
from shardwright.jobs.train.online.server import Server
from shardwright.jobs.train.state import TrainState
from shardwright.models import loading
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState, state_of
from shardwright.runtime import seeds
from shardwright.runtime.comm import control
from shardwright.runtime.logs import warn_once
from shardwright.step import policy, scoring, training
from shardwright.step.batch import IGNORED, ROUTES, Batch
from shardwright.step.distillation import ReverseDistillation
from shardwright.step.objectives import Totals
from shardwright.weights.offload import parse_size

# The model whose log-probabilities the KL term takes, and a context in which it is that model.
Reference = tuple[ParallelState, Callable[[], AbstractContextManager[Any]]]
PROOF_PROMPTS, PROOF_TOKENS = 4, 32
# On the mean gap between a server's log-probabilities and ours. Rounding to bfloat16 gives 0.01 to 0.06.
MOST_GAP_AT_START, MOST_GAP = 0.15, 1.0


def batch_of(state: ParallelState, episodes: Sequence[Episode]) -> Batch:
    """Returns a batch with a row for each episode, and the sampler's log-probabilities as a column."""
    batch = Batch.read(corpus.as_batch([[document.tokens for document in x.documents] for x in episodes]), state)
    sampled = np.concatenate([document.logprobs for x in episodes for document in x.documents])
    return replace(batch, columns={policy.SAMPLED: np.roll(sampled, -1).astype(np.float32)})


def reference(state: ParallelState, settings: TrainOptions, blueprint: Blueprint, packed: Any) -> Reference:
    """Returns the model as the run began. Under a new adapter that is its base, and otherwise a frozen copy."""
    if peft.configs(state.spec.model) and not blueprint.adapter:
        return state, partial(peft.without_adapters, state.spec.model)
    options = loading.options(str(state.options.layout), state.options.dtype, cpu_offload=state.options.cpu_offload)
    with seeds.seeded(settings.seed, state.mesh.device):
        frozen = loading.load(blueprint, options, settings.random_init, trainable=False, packed=packed)
    return state_of(peft.unwrapped(frozen)), nullcontext


class OnPolicy(Task):
    """What GRPO and on-policy distillation share. Each step's batch is sampled when the step begins."""

    def __init__(
        self, state: ParallelState, settings: TrainOptions, setting: Setting, data: Questions, run: TrainState
    ) -> None:
        super().__init__(state, settings)
        self._run, self._weights = run, setting.rewards.weights
        self._roller = Roller(state, setting.dialogue, setting.toolbox, setting.rewards, settings.max_turns)
        budget = None if settings.cache_memory is None else max(1, parse_size(settings.cache_memory))
        self._sampling = sampler.Settings(Distribution(settings.temperature), Stops(setting.stops(data)), None, budget)
        self._groups: list[list[Episode]] = []
        self._figures: Figures = {}

    def _order(self, data: Corpus, indices: Sequence[int], purpose: object, count: int | None = None) -> Order:
        assert isinstance(data, Questions)
        count, seed = count or self.settings.generations or 1, seeds.derive(self.settings.seed, purpose)
        return Order(data, indices, count, self.settings.max_new_tokens, seed)

    def _roll(self, order: Order, source: Source) -> tuple[list[list[Episode]], Figures]:
        return self._roller.roll(order, source, TrainerState(global_step=self._run.step, max_steps=self._run.steps))

    def _held_out(self, data: Corpus, indices: Sequence[int], source: Source) -> list[list[Episode]]:
        groups = self._roll(self._order(data, indices, "held out", 1), source)[0]
        self._answered = [episode for (episode,) in groups]
        return groups

    def answered(self, data: Corpus) -> list[Episode] | None:
        return self._answered

    def batches(
        self, data: Corpus, order: corpus.Order, parts: Iterator[range], out: Path | None
    ) -> Generator[Fed, None, None]:
        settings, server = self.settings, None
        orders = (self._order(data, [order[position] for position in part], part.start) for part in parts)
        if out is not None:
            control.from_first("train", lambda: keep_up_to(out / ROLLOUTS, self._run.step))
        try:
            coming, is_first = next(orders, None), True
            if settings.sampler and out and coming:
                server = Server(
                    settings.sampler, self.state, self._sampling, out, self._run.run_id, settings.call_timeout
                )
                server.hand_over()
                self._prove(server, coming)
            while now := coming:
                is_ahead = server and not self._roller.toolbox.has_environments
                if server and not (is_ahead or is_first):
                    server.hand_over()
                self._groups, logged = self._roll(now, server or sampling(self.state, self._sampling))
                self._figures, coming = logged | records.of_step(self._groups, self._weights), next(orders, None)
                if server and is_ahead and coming:  # the server works on the next batch during this one's update
                    if not is_first:
                        server.hand_over()
                    server.begin(coming.first_turns())
                rows, is_first = [now.data.rows[index] for index in now.indices], False
                if out is not None:
                    control.from_first("train", partial(records.add, out, self._run.step + 1, rows, self._groups))
                yield Fed(list(now.indices), batch_of(self.state, [x for group in self._groups for x in group]))
        finally:
            if server:
                server.close()

    @torch.no_grad()
    def _logprobs(self, state: ParallelState, batch: Batch) -> np.ndarray:
        size, temperature = self.settings.micro_batch_size, self.settings.temperature
        table = scoring.token_logprobs(state, replace(batch, columns={}), False, size, temperature)
        return table.cpu().numpy().ravel()[batch.label_places]

    def _prove(self, server: Server, first: Order) -> None:
        """Refuses a server whose samples do not have the log-probabilities that our weights give them."""
        few = replace(
            first, indices=first.indices[:PROOF_PROMPTS], count=2, max_new_tokens=PROOF_TOKENS, seed=first.seed + 1
        )
        mine: list[Episode] = []
        server(few.first_turns(), lambda request, answer: mine.append(Episode.of(request.prompt, answer)))
        batch = batch_of(self.state, [episode for theirs in control.gather("train", mine) for episode in theirs])
        gaps = (self._logprobs(self.state, batch) - batch.columns[policy.SAMPLED])[batch.targets != IGNORED]
        self._verify_gap(float(np.abs(gaps).mean()), MOST_GAP_AT_START)

    def _verify_gap(self, gap: float, most: float) -> None:
        if self.settings.sampler and not gap <= most:
            raise Interrupted(
                f"the server's log-probabilities are {gap:.2f} a token from ours, so it has other weights; "
                "serve the same model, unquantized, with --logprobs-mode processed_logprobs"
            )


class Grpo(OnPolicy):
    """Group relative policy optimization."""

    def __init__(self, reference: Reference | None, *args: Any) -> None:
        super().__init__(*args)
        settings, self._reference = self.settings, reference
        if settings.replay_routing and self.state.spec.top_k:
            self._sampling = replace(self._sampling, routers=routing.watch(self.state.spec))
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        by_sequence = settings.importance_sampling_level == "sequence"
        rules = settings.beta or 0.0, by_sequence, settings.sampler_correction, settings.temperature
        self._objective = policy.PolicyGradient((settings.epsilon, high), *rules)

    def updates(self, data: Corpus, fed: Fed) -> Iterator[tuple[Tensor, Figures]]:
        settings, rewards = self.settings, summed_rewards(self._groups, self._weights)
        advantages = policy.advantages(rewards, settings.scale_rewards)
        deviations = np.ma.masked_invalid(rewards).std(ddof=1) if np.isfinite(rewards).sum() > 1 else 0.0
        figures = self._figures | {"reward_std": float(deviations), "equal_groups": float((~advantages.any(1)).mean())}
        if (batch := self._trained(advantages.ravel())) is None:
            for _ in range(settings.iterations):
                training.zero_gradients(self.state)
                yield torch.zeros((), device=self.state.mesh.device), figures
            return
        if self._reference is not None:
            with self._reference[1]():
                batch = _with(batch, policy.REFERENCE, self._logprobs(self._reference[0], batch))
        for _ in range(settings.iterations):
            loss = training.forward_backward(self.state, batch, settings.micro_batch_size, objective=self._objective)
            found = self._objective.logprobs(batch)
            figures |= self._objective.describe(batch, found)
            self._verify_gap(figures["sampler_gap"], MOST_GAP)
            yield loss, figures
            batch = _with(batch, policy.OLD, batch.columns.get(policy.OLD, found))

    def _trained(self, advantages: np.ndarray) -> Batch | None:
        """The episodes that have a gradient, or None if none has. The others still count in the mean."""
        settings, episodes = self.settings, [episode for group in self._groups for episode in group]
        lengths = np.array([x.length * (not (x.is_cut and settings.mask_truncated_completions)) for x in episodes])
        divisors = {
            "dapo": np.full(len(episodes), lengths.sum()),
            "dr_grpo": np.full(len(episodes), len(episodes) * settings.max_new_tokens),
            "grpo": len(episodes) * lengths,
        }[next(iter(settings.losses("grpo")))]
        # The KL term and the routers' loss have a gradient at every token.
        kept = np.flatnonzero((lengths > 0) & ((advantages != 0) | bool(self._reference or self.state.routers)))
        if not len(kept):
            return None
        batch = batch_of(self.state, chosen := [episodes[index] for index in kept])
        for name, values in ((policy.ADVANTAGE, advantages[kept]), (policy.WEIGHT, 1 / divisors[kept])):
            batch = _with(batch, name, np.repeat(values, np.diff(batch.offsets)).astype(np.float32))
        return _with(batch, ROUTES, routes) if (routes := self._routes(chosen)) is not None else batch

    def _routes(self, episodes: list[Episode]) -> np.ndarray | None:
        if not (self.settings.replay_routing and (top_k := self.state.spec.top_k)):
            return None
        parts = []
        for document in (document for episode in episodes for document in episode.documents):
            rest = len(document.tokens) - sum(map(len, document.routes))
            parts += [*document.routes, np.full((rest, self._sampling.routers, top_k), routing.UNKNOWN, np.int16)]
        if ((routes := np.concatenate(parts)) != routing.UNKNOWN).any():
            return routes
        warn_once("the sampler does not tell which experts it chose, so the update chooses its own")
        return None

    def summed(self, data: Corpus, indices: Sequence[int]) -> Totals:
        """Scores each prompt's likeliest answer. The loss is the negative of its reward."""
        greedy = sampling(self.state, replace(self._sampling, distribution=Distribution(), routers=0))
        return held_out_totals(self._held_out(data, indices, greedy), self._weights)


class OnPolicyDistillation(OnPolicy):
    """The reverse KL from a teacher, on the model's own samples."""

    def __init__(self, teacher: ParallelState, *args: Any) -> None:
        super().__init__(*args)
        self._objective = ReverseDistillation(self.state, teacher, self.settings.temperature)
        common = replace(self._sampling.distribution, vocabulary=min(teacher.embedded, teacher.head.outputs))
        self._sampling = replace(self._sampling, distribution=common)

    def updates(self, data: Corpus, fed: Fed) -> Iterator[tuple[Tensor, Figures]]:
        size = self.settings.micro_batch_size
        yield training.forward_backward(self.state, fed.batch, size, objective=self._objective), self._figures

    def summed(self, data: Corpus, indices: Sequence[int]) -> Totals:
        found = totals(groups := self._held_out(data, indices, sampling(self.state, self._sampling)), {})
        for some in held_out.batches(range(len(groups)), self.settings.batch_size):
            batch = batch_of(self.state, [groups[index][0] for index in some])
            found += self._objective.evaluate(self.state, batch, self.settings.micro_batch_size)
        return found


def _with(batch: Batch, name: str, column: np.ndarray) -> Batch:
    return replace(batch, columns={**batch.columns, name: column})
