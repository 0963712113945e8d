"""Text from a prompt or from many, by the model's own `generate`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwright.config import layout as layouts
from shardwright.config.request import Request
from shardwright.data.prompts import Prompter
from shardwright.errors import ShardwrightError
from shardwright.families.spec import position_limit
from shardwright.generate.sampling import Sampler, Sampling
from shardwright.models import activations
from shardwright.models.blueprint import Blueprint
from shardwright.models.inference import Placing
from shardwright.parallel.state import state_of
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, silent


@dataclass(frozen=True)
class Report:
    """The answers, and how many tokens they have in all."""

    text: str
    tokens: int
    texts: list[str]  # one for each prompt, of which `text` is the first


def generate(
    request: Request, placing: Placing, prompt: str, sampling: Sampling, write: Callable[[str], None]
) -> Report:
    """Answers one prompt, and gives the text to `write` as it comes."""
    blueprint, tokenizer, placing = _read(request, placing)
    try:
        ids = Prompter(tokenizer, sampling.raw).ids(prompt)
    except ShardwrightError as error:
        raise ShardwrightError(f"--prompt: {error}") from None
    _verify_room(blueprint, "the prompt", ids, sampling)
    sampler = Sampler(placing.load(blueprint), tokenizer, sampling)
    torch.manual_seed(sampling.seed)
    return _report(sampler, sampler.answer([ids], write if job.rank() == 0 else None))


def generate_many(
    request: Request, placing: Placing, name: str, sampling: Sampling, batch_size: int, progress: Progress = silent
) -> Report:
    """Answers each prompt of the file `name`.

    Prompts of like length share a batch, and each data rank takes its own batches.
    """
    blueprint, tokenizer, placing = _read(request, placing)
    read = control.from_first("generate", lambda: Prompter(tokenizer, sampling.raw).read(name))
    for place, ids in read:
        _verify_room(blueprint, f"the prompt at {place}", ids, sampling)
    prompts, model = [ids for _, ids in read], placing.load(blueprint)
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    data, found = state_of(model).mesh.data, dict[int, list[int]]()
    torch.manual_seed(seeds.derive(sampling.seed, data.index))
    sampler, most = Sampler(model, tokenizer, sampling, samples_apart=True), batch_size * data.size
    together, alone = ([i for i in order if sampler.may_share_a_batch(prompts[i]) == may] for may in (True, False))
    rounds = [alone[start : start + data.size] for start in range(0, len(alone), data.size)]
    rounds += [together[start : start + most] for start in range(0, len(together), most)]
    done = 0
    for indices in rounds:
        progress(done, len(order), "")
        mine, done = indices[data.index :: data.size], done + len(indices)
        # A rank that has no prompt left must still lend its weights.
        found |= zip(mine, sampler.answer([prompts[index] for index in mine or order[-1:]]), strict=False)
    progress(len(order), len(order), "")
    every = {index: ids for theirs in control.gather("generate", found, patient=True) for index, ids in theirs.items()}
    return _report(sampler, [every[index] for index in range(len(prompts))])


def _read(request: Request, placing: Placing) -> tuple[Blueprint, Any, Placing]:
    """The layout auto is tp, the one axis that divides the work on one token, unless the model cannot take that."""
    if not layouts.is_auto(placing.layout) and layouts.parse(placing.layout, job.size()).pp > 1:
        raise ShardwrightError("generate does not run under pp; use tp, or --offload")
    blueprint = Blueprint.read(request.model, request.revision, request.trust_remote_code)
    if layouts.is_auto(placing.layout):
        placing = replace(placing, layout="fsdp" if activations.wanted(blueprint, layouts.Layout()) else "tp")
        if job.size() > 1:
            log.info(f"auto chose {placing.layout}")
    return blueprint, blueprint.tokenizer(), placing


def _verify_room(blueprint: Blueprint, what: str, ids: list[int], sampling: Sampling) -> None:
    if (limit := position_limit(blueprint.config)) is not None and len(ids) + sampling.max_new_tokens > limit:
        raise ShardwrightError(
            f"{blueprint.source.name} has {limit} positions, and {what} takes {len(ids)}; shorten it, "
            "or lower --max-new-tokens"
        )


def _report(sampler: Sampler, answers: list[list[int]]) -> Report:
    texts = [sampler.text(answer) for answer in answers]
    return Report(texts[0], sum(map(len, answers)), texts)
