"""Text from a prompt, by the model's own `generate`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import TextStreamer

from shardwright.errors import ShardwrightError
from shardwright.families.spec import position_limit
from shardwright.infer.model import Placing
from shardwright.models.blueprint import Blueprint
from shardwright.models.request import Request
from shardwright.parallel import layout as layouts
from shardwright.runtime import limits
from shardwright.runtime.comm import job


@dataclass(frozen=True)
class Report:
    text: str
    tokens: int


def generate(
    request: Request,
    placing: Placing,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    raw: bool,
    write: Callable[[str], None],
) -> Report:
    limits.verify(max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    if layouts.parse(placing.layout, job.size()).pp > 1:
        raise ShardwrightError("generate does not run under pp; use tp, or --offload")
    blueprint = Blueprint.read(request.model, request.revision, request.trust_remote_code)
    tokenizer = blueprint.tokenizer()
    if tokenizer.chat_template and not raw:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True
        )["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"]
    if not ids:
        raise ShardwrightError("the prompt has no tokens; give --prompt some text")
    if (limit := position_limit(blueprint.config)) is not None and len(ids) + max_new_tokens > limit:
        raise ShardwrightError(
            f"{request.model} has {limit} positions, and the prompt takes {len(ids)}; shorten it, "
            "or lower --max-new-tokens"
        )
    model = placing.load(blueprint)

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    inputs = torch.tensor([ids], device=job.join().device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    torch.manual_seed(seed)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_new_tokens,
        pad_token_id=tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id,
        use_cache=True,
        num_beams=1,
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if job.rank() == 0 else None,
        **sampling,
    )[0, len(ids) :]
    return Report(tokenizer.decode(output, skip_special_tokens=True), len(output))
