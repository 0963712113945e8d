"""`sw.generate`: reads its arguments, and has all ranks agree on them."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple
from numbers import Integral
from typing import Any

import numpy as np
import torch
import transformers

from shardwright.config.inference import SamplingOptions
from shardwright.errors import ShardwrightError
from shardwright.generate import requests, sampler
from shardwright.generate.drawing import Distribution
from shardwright.generate.requests import Completion, Stops
from shardwright.generate.sampler import CALL, Settings
from shardwright.models.blueprint import stop_tokens
from shardwright.models.origin import Origin
from shardwright.parallel.state import ParallelState
from shardwright.runtime import model_files, seeds
from shardwright.runtime.comm import collectives, control
from shardwright.weights.offload import parse_size


def generate(
    state: ParallelState, prompts: Any, limits: Any, stop: Any, tokenizer: Any, local: bool, options: Mapping[str, Any]
) -> list[list[Completion]]:
    """Returns the samples of each prompt. `options` are those of `SamplingOptions`."""

    def read() -> tuple[SamplingOptions, Stops, list[np.ndarray], list[int]]:
        return checked(options), _stops(state, stop, tokenizer), *_prompts(state, prompts, limits)

    state.verify_language_model(CALL)
    asked, stops, ids, counts = control.together(CALL, read)
    owner, common = state.mesh.data.index * local, (astuple(asked), sorted(stops.tokens), stops.strings, bool(local))
    given = seeds.derive(list(map(requests.digest, ids)), counts)
    every = control.gather(CALL, (owner, given, seeds.derive(common), collectives.unfinished()))
    collectives.settle([unfinished for *_, unfinished in every])
    if len({theirs[2] for theirs in every}) > 1:
        raise ShardwrightError(
            f"{CALL} was given different options on different ranks; give all the same, the seed too"
        )
    if len({theirs[:2] for theirs in every}) > len({theirs[0] for theirs in every}):
        way_out = (
            "give ranks with one sw.data_rank the same" if local else "give all ranks the same, or pass local=True"
        )
        raise ShardwrightError(f"{CALL} was given different prompts on different ranks; {way_out}")
    mine = range(len(ids))
    if local:  # all the prompts are dealt afresh, so that ranks end together
        shares = sorted(dict(control.gather(CALL, (owner, (ids, counts)))).items())
        before = sum(len(share[0]) for index, share in shares if index < owner)
        mine = range(before, before + len(ids))
        ids, counts = [x for _, share in shares for x in share[0]], [x for _, share in shares for x in share[1]]
    distribution = Distribution(asked.temperature, asked.top_k or 0, asked.top_p or 1.0, asked.min_p or 0.0)
    settings = Settings(distribution, stops, asked.batch_size, cache_bytes(asked))
    found = sampler.collected(state, list(requests.for_prompts(ids, counts, asked.samples, asked.seed)), settings)
    return [[found[index, number] for number in range(asked.samples)] for index in mine]


def cache_bytes(options: SamplingOptions) -> int | None:
    """Returns the cache's budget, if one was given."""
    return None if options.cache_memory is None else max(1, parse_size(options.cache_memory))


def checked(given: Mapping[str, Any]) -> SamplingOptions:
    """Checks a call's keywords, and names a wrong one as Python does."""
    try:
        cache_bytes(options := SamplingOptions.of(given))
    except ShardwrightError as error:
        message = str(error).replace("--samples", "n")
        for name, one in SamplingOptions.declared().items():
            message = message.replace(one.flag, name)
        raise ShardwrightError(message) from None
    return options


def _prompts(state: ParallelState, prompts: Any, limits: Any) -> tuple[list[np.ndarray], list[int]]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise ShardwrightError(
            "prompts must be a list with an entry for each prompt, such as [tokenizer(text).input_ids]"
        )
    ids = [
        requests.token_ids(x, f"prompt {index}", state.embedded, state.spec.model) for index, x in enumerate(prompts)
    ]
    limits = limits.tolist() if isinstance(limits, torch.Tensor | np.ndarray) else limits
    counts = list(limits) if isinstance(limits, Iterable) else [limits] * len(ids)
    if len(counts) != len(ids) or not all(_is_whole(count) and count > 0 for count in counts):
        raise ShardwrightError(
            f"max_new_tokens is {limits!r:.100}; give a whole number above 0, or one for each of the {len(ids)} prompts"
        )
    for index, (prompt, count) in enumerate(zip(ids, counts, strict=True)):
        requests.verify_room(f"prompt {index}", len(prompt), count, state.spec.position_limit, "max_new_tokens")
    return ids, list(map(int, counts))


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _stops(state: ParallelState, stop: Any, tokenizer: Any) -> Stops:
    model = state.spec.model
    own = stop_tokens(model.generation_config)
    stop = stop.tolist() if isinstance(stop, torch.Tensor | np.ndarray) else own if stop is None else stop
    given = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    tokens, strings = [int(x) for x in given if _is_whole(x)], tuple(x for x in given if isinstance(x, str) and x)
    if len(tokens) + len(strings) < len(given):
        raise ShardwrightError(f"stop is {stop!r:.100}; give token ids, or strings that are not empty")
    if strings and (tokenizer := tokenizer or (origin := Origin.of(model)).tokenizer) is None:
        if origin.folder is None or not set(model_files.companions(origin.folder)) & set(model_files.VOCABULARIES):
            raise ShardwrightError("a stop string needs the model's tokenizer, which it came without; pass tokenizer=")
        tokenizer = transformers.AutoTokenizer.from_pretrained(origin.folder, trust_remote_code=False)
    return Stops(frozenset(own if strings and not tokens else tokens), strings, tokenizer)
