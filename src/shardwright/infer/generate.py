"""Text from a prompt or from many, by the model's own `generate`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from shardwright.data.prompts import Prompter
from shardwright.errors import ShardwrightError
from shardwright.families.spec import position_limit
from shardwright.infer.model import Placing
from shardwright.models.blueprint import Blueprint, stop_tokens
from shardwright.models.request import Request
from shardwright.parallel import layout as layouts
from shardwright.parallel.state import state_of
from shardwright.runtime import limits, seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.progress import Progress, silent


@dataclass(frozen=True)
class Report:
    text: str
    tokens: int
    texts: list[str]  # one for each prompt, of which `text` is the first


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    seed: int
    raw: bool

    def __post_init__(self) -> None:
        limits.verify(max_new_tokens=self.max_new_tokens, temperature=self.temperature, seed=self.seed)


def generate(
    request: Request, placing: Placing, prompt: str, sampling: Sampling, write: Callable[[str], None]
) -> Report:
    blueprint, tokenizer = _read(request, placing)
    try:
        ids = Prompter(tokenizer, sampling.raw).of_text(prompt)
    except ShardwrightError as error:
        raise ShardwrightError(f"--prompt: {error}") from None
    _verify_room(blueprint, "the prompt", ids, sampling)
    model = placing.load(blueprint)

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    torch.manual_seed(sampling.seed)
    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if job.rank() == 0 else None
    return _report(tokenizer, _answers(model, tokenizer, [ids], sampling, streamer))


def generate_many(
    request: Request, placing: Placing, name: str, sampling: Sampling, batch_size: int, progress: Progress = silent
) -> Report:
    """Prompts of like length share a batch, and each data rank takes its own batches."""
    blueprint, tokenizer = _read(request, placing)
    read = control.from_first("generate", lambda: Prompter(tokenizer, sampling.raw).read(name))
    for place, ids in read:
        _verify_room(blueprint, f"the prompt at {place}", ids, sampling)
    prompts, model = [ids for _, ids in read], placing.load(blueprint)
    state, order = state_of(model), sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    data, found = state.mesh.data, dict[int, list[int]]()
    state.samples_apart = True
    torch.manual_seed(seeds.derive(sampling.seed, data.index))
    for start in range(0, len(order), batch_size * data.size):
        progress(start, len(order), "")
        mine = order[start : start + batch_size * data.size][data.index :: data.size]
        # A rank that has no prompt left must still lend its weights.
        answers = _answers(model, tokenizer, [prompts[index] for index in mine or order[-1:]], sampling)
        found |= zip(mine, answers, strict=False)
    progress(len(order), len(order), "")
    every = {index: ids for theirs in control.gather("generate", found, patient=True) for index, ids in theirs.items()}
    return _report(tokenizer, [every[index] for index in range(len(prompts))])


def _read(request: Request, placing: Placing) -> tuple[Blueprint, Any]:
    if layouts.parse(placing.layout, job.size()).pp > 1:
        raise ShardwrightError("generate does not run under pp; use tp, or --offload")
    blueprint = Blueprint.read(request.model, request.revision, request.trust_remote_code)
    return blueprint, blueprint.tokenizer()


def _verify_room(blueprint: Blueprint, what: str, ids: list[int], sampling: Sampling) -> None:
    if (limit := position_limit(blueprint.config)) is not None and len(ids) + sampling.max_new_tokens > limit:
        raise ShardwrightError(
            f"{blueprint.source.name} has {limit} positions, and {what} takes {len(ids)}; shorten it, "
            "or lower --max-new-tokens"
        )


def _answers(
    model: Any, tokenizer: Any, prompts: list[list[int]], sampling: Sampling, streamer: Any = None
) -> list[list[int]]:
    """Each through its stop token."""
    filler = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)
    width, device = max(map(len, prompts)), job.join().device
    output = model.generate(
        torch.tensor([[filler] * (width - len(ids)) + ids for ids in prompts], device=device),
        attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
        max_new_tokens=sampling.max_new_tokens,
        pad_token_id=filler,
        use_cache=True,
        num_beams=1,
        streamer=streamer,
        **({"do_sample": True, "temperature": sampling.temperature} if sampling.temperature else {"do_sample": False}),
    )
    stops, rows = stop_tokens(model.generation_config), output[:, width:].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), len(row))] for row in rows]


def _report(tokenizer: Any, answers: list[list[int]]) -> Report:
    texts = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    return Report(texts[0], sum(map(len, answers)), texts)
