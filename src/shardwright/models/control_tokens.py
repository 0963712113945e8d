"""Checks on a tokenizer's added tokens: whether a model has learned them, and whether two models mean the same."""

from collections.abc import Collection
from typing import Any

import torch

from shardwright.errors import ShardwrightError
from shardwright.families.spec import ModelSpec
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime.comm import control
from shardwright.weights import files
from shardwright.weights.files import Readable

ALIKE = 0.1  # the distance below which two rows of a head are alike, as a share of its rows' mean norm


def untrained(blueprint: Blueprint, tokens: Collection[int]) -> list[int]:
    """Finds those of these tokens whose row in the head is all but equal to another's. All ranks call it.

    A base model's control tokens are like that. No hidden state can then prefer one of them, whatever LoRA learns.
    """
    if not tokens:
        return []
    model = blueprint.build(torch.float32)
    find = blueprint.source.weight_files
    checkpoint = Checkpoint.of_files("train", model, find, blueprint.broadcast, blueprint.growth, blueprint.scheme)
    name = f"{ModelSpec.of(model).head_name}.weight"
    if name not in checkpoint.verdict.dtypes:  # loading will say what is missing
        return []
    return control.from_first("train", lambda: _with_twins(checkpoint.tensors[name], sorted(tokens)))


def _with_twins(head: Readable, tokens: list[int]) -> list[int]:
    rows = torch.cat([files.read(head, (slice(i, i + 1), *files.whole(head.shape[1:]))) for i in tokens]).float()
    nearest, norms, own = torch.full((len(tokens),), torch.inf, device="cpu"), 0.0, torch.tensor(tokens, device="cpu")
    for box in files.slabs(head.shape, 4):
        others, ids = files.read(head, box).float(), torch.arange(box[0].start, box[0].stop, device="cpu")
        nearest = nearest.minimum(torch.cdist(rows, others).masked_fill(own[:, None] == ids, torch.inf).amin(1))
        norms += float(others.norm(dim=1).sum())
    return own[nearest < ALIKE * norms / head.shape[0]].tolist()


def verify_same_meaning(ours: Any, theirs: Any, used: Collection[int], other: str) -> None:
    """Refuses a second model that would read our token ids as other tokens. `other` is what to call it.

    A chat model may give its base's spare tokens new names. That does no harm unless they are among those `used`.
    """
    if ours is None or theirs is None:
        return
    their_ids = theirs.get_vocab()
    their_tokens = {index: token for token, index in their_ids.items()}
    added = {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}
    for token, index in sorted(ours.get_vocab().items(), key=lambda entry: entry[1]):
        if their_tokens.get(index) != token and (index not in added or token in their_ids or index in used):
            raise ShardwrightError(
                f"token {index} is {token!r} to the model and {their_tokens.get(index)!r} to {other}; use two models "
                "with the same tokenizer"
            )
