"""Gives a model another chat template, more tokens, and the tokens that it must stop at."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from transformers import AddedToken

from shardwright.data.chat.foreign import is_own, is_token, with_template
from shardwright.data.chat.formats import FORMATS
from shardwright.data.chat.labels import Labeller
from shardwright.errors import ShardwrightError, counted, some
from shardwright.families import internals
from shardwright.models.blueprint import Blueprint, stop_tokens
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log


def extended(blueprint: Blueprint, chat_template: str | None, tokens: Sequence[str], complete: bool) -> Blueprint:
    """Returns the blueprint with another chat template and more tokens. All ranks call it.

    With `complete`, the control tokens that the template needs are added too.
    """
    if chat_template in FORMATS and is_own(blueprint.tokenizer(), str(chat_template)):
        chat_template = None
    if chat_template is None and not tokens:
        return blueprint
    original, lacking = blueprint.tokenizer(), dict[str, bool]()
    if chat_template is None:
        tokenizer = copy.deepcopy(original)
    else:
        tokenizer, lacking = control.together("reading the template", lambda: with_template(original, chat_template))
    stops: set[str | None] = set()
    if tokenizer.chat_template:
        borders = Labeller(tokenizer, ()).dialect({})[1]
        stops = {borders.inner_stop, borders.last_stop, borders.call_stop}
    if known := [token for token in tokens if is_token(original, token)]:
        log.info(f"the tokenizer has {some(known)} already")
    asked = {token: lacking.get(token, token in stops) for token in tokens if token not in known}
    if not complete and (others := [token for token in lacking if token not in asked]):
        log.info(f"train adds {some(others)} for this template; to see that, pass --add-tokens '{','.join(others)}'")
    new = asked | lacking if complete else asked
    # Decoding leaves out special tokens, so only control tokens are made special.
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token, special in new.items()])
    if not new:
        return replace(blueprint, own_tokenizer=tokenizer)
    if blueprint.adapter and blueprint.adapter.vocabulary:
        raise ShardwrightError(
            f"{blueprint.name} has an embedding of its own; export it with --merge, and add tokens to that"
        )
    log.info(f"adding {counted(len(new), 'token')}: {some(new)}")
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in new}
    pieces = {
        ids[token]: [i for i in original(token, add_special_tokens=False)["input_ids"] if i < blueprint.vocabulary]
        or [0]
        for token in new
        if ids[token] >= len(original)  # not a word of the vocabulary that only could not stand alone
    }
    grown = blueprint.resized(max(blueprint.vocabulary, max(ids.values()) + 1), pieces)  # spare rows come first
    return replace(grown, own_tokenizer=tokenizer)


def stop_at(model: Any, tokenizer: Any, stops: Iterable[str]) -> None:
    """Makes `generate` end at these too. An empty one stands for the tokenizer's own end."""
    texts = [stop or tokenizer.eos_token for stop in stops]
    known = stop_tokens(model.generation_config)
    found = {tokenizer.convert_tokens_to_ids(text): text for text in texts if text and is_token(tokenizer, text)}
    if new := [token for token in found if token not in known]:
        internals.set_stop_tokens(model.generation_config, [*new, *known])
        log.info(f"the trained model also stops at {some(found[token] for token in new)}, which ends its answers")
