"""Text from a prompt or from many, by the model's own `generate`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shardwright.config import layout as layouts
from shardwright.config.inference import GenerateOptions
from shardwright.data.prompts import Prompter
from shardwright.errors import ShardwrightError
from shardwright.families.spec import position_limit
from shardwright.generate.sampling import Sampler
from shardwright.models import activations, inference
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import state_of
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, silent


@dataclass(frozen=True)
class Report:
    """The answers, and how many tokens they have in all."""

    texts: list[str]  # one for each prompt
    tokens: int


def generate(
    options: GenerateOptions, progress: Progress = silent, write: Callable[[str], None] | None = None
) -> Report:
    """Answers `--prompt`, and gives the text to `write` as it comes; or answers each prompt of `--prompts`."""
    if options.layout != "auto" and layouts.parse(options.layout, job.size()).pp > 1:
        raise ShardwrightError("generate does not run under pp; use tp, or --offload")
    blueprint = Blueprint.of(options)
    if options.layout == "auto":
        # tp is the one axis that divides the work on one token, but it cannot quantize activations.
        options = replace(options, layout="fsdp" if activations.wanted(blueprint, layouts.Layout()) else "tp")
        if job.size() > 1:
            log.info(f"auto chose {options.layout}")
    tokenizer = blueprint.tokenizer()
    prompts = _prompts(options, Prompter(tokenizer, options.raw), blueprint)
    model = inference.load(blueprint, options)
    sampler = Sampler(model, tokenizer, options, samples_apart=options.prompt is None)
    if options.prompt is None:
        answers = _answer_all(sampler, prompts, state_of(model).mesh.data, options, progress)
    else:
        torch.manual_seed(options.seed)
        answers = sampler.answer(prompts, write if job.rank() == 0 else None)
    return Report(list(map(sampler.text, answers)), sum(map(len, answers)))


def _prompts(options: GenerateOptions, prompter: Prompter, blueprint: Blueprint) -> list[list[int]]:
    """The tokens of each prompt. One that leaves no room for its answer is refused."""
    if options.prompt is None:
        read = control.from_first("generate", lambda: prompter.read(str(options.prompts)))
        named = [(f"the prompt at {place}", ids) for place, ids in read]
    else:
        try:
            named = [("the prompt", prompter.ids(options.prompt))]
        except ShardwrightError as error:
            raise ShardwrightError(f"--prompt: {error}") from None
    for what, ids in named:
        if (limit := position_limit(blueprint.config)) is not None and len(ids) + options.max_new_tokens > limit:
            raise ShardwrightError(
                f"{blueprint.source.name} has {limit} positions, and {what} takes {len(ids)}; shorten it, "
                "or lower --max-new-tokens"
            )
    return [ids for _, ids in named]


def _answer_all(
    sampler: Sampler, prompts: list[list[int]], data: Group, options: GenerateOptions, progress: Progress
) -> list[list[int]]:
    """Prompts of like length share a batch, and each of the `data` ranks takes its own batches."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    found, most = dict[int, list[int]](), options.batch_size * data.size
    torch.manual_seed(seeds.derive(options.seed, data.index))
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
    return [every[index] for index in range(len(prompts))]
