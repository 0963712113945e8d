"""What the sampler is asked for and gives back, and how the work is divided."""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import content, illustrated, like, types_of
from shardwright.families.vision.splitting import take_images
from shardwright.runtime import seeds

DECODING_COST = 3  # of a sampled token, in tokens of a prompt. Most answers end well before their limit
NOT_FINITE = "not finite"  # the finish reason of a sample whose logits had NaN. It is raised, and never returned


@dataclass
class Completion:
    """One sample of a prompt."""

    token_ids: list[int] = field(default_factory=list)  # the stop token included
    logprobs: list[float] = field(default_factory=list)  # at the temperature, or at 1 if greedy; before any cut
    finish_reason: str = ""  # "stop" or "length"
    # For training: the experts (tokens, routers, K) of the prompt's tokens and of its own, in consecutive parts.
    routes: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Request:
    """One sample to draw. Its random numbers depend on `seed` alone."""

    index: int  # of the prompt
    number: int  # among the prompt's samples
    prompt: np.ndarray  # the same object for each of them
    limit: int
    seed: int
    axes: np.ndarray | None = None  # (axes, L): the prompt's positions, where its images give them several axes
    hand: int | None = None  # which of the ranks that sample apart takes it, if that is not left to `deal`


@dataclass(frozen=True)
class Stops:
    """What ends an answer before its limit."""

    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    tokenizer: Any = None  # for the strings

    def add(self, completion: Completion, token: int, logprob: float, limit: int) -> bool:
        """Appends a token to a completion, and returns whether that has ended it."""
        ids = completion.token_ids
        ids.append(token)
        completion.logprobs.append(logprob)
        if logprob != logprob:
            completion.finish_reason = NOT_FINITE
        elif token in self.tokens or (self.strings and self._ends_a_string(ids)):
            completion.finish_reason = "stop"
        elif len(ids) == limit:
            completion.finish_reason = "length"
        return bool(completion.finish_reason)

    def _ends_a_string(self, ids: list[int]) -> bool:
        # A token has at least one byte. Some tokenizers drop the space before the first that they decode.
        count = max(len(string.encode()) for string in self.strings) + 1
        for more in range(4):  # a run of byte tokens that begins within a character is all decoded as unknown
            if not (tail := self.tokenizer.decode(ids[-count - more :])).startswith("\N{REPLACEMENT CHARACTER}"):
                break
        return any(string in tail for string in self.strings)


def token_ids(prompt: Any, what: str, vocabulary: int, model: Any) -> np.ndarray:
    """Reads a list of token ids, or what a tokenizer or a processor gives for one prompt to `model`."""
    mask, images, types = None, list[Any](), None
    if isinstance(prompt, Mapping):
        images, types, text = take_images(model, prompt)
        prompt, mask = text.get("input_ids"), text.get("attention_mask")
    try:
        ids = torch.as_tensor(prompt).cpu()
        ids = ids if ids.is_floating_point() or ids.dtype == torch.bool else ids.long()
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        ids = ids if mask is None or ids.ndim != 1 else ids[torch.as_tensor(mask).cpu().flatten().bool()]
    except (TypeError, ValueError, RuntimeError, IndexError, OverflowError):
        ids = torch.zeros(())
    if ids.ndim == 1 and not len(ids):
        raise ShardwrightError(f"{what} has no tokens; give it at least one, such as the model's first token")
    if ids.ndim != 1 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ShardwrightError(
            f"{what} is not the token ids of one prompt; give a list of prompts, such as [tokenizer(text).input_ids]"
        )
    if types is None:
        types = np.zeros(len(ids), np.int8)
    else:
        types = types.ravel() if mask is None else types.ravel()[torch.as_tensor(mask).cpu().flatten().bool().numpy()]
    verify_tokens(made := illustrated(ids.numpy(), images, types), what, vocabulary)
    return like(made, ids.numpy().astype(np.int32))


def verify_tokens(ids: np.ndarray, what: str, vocabulary: int) -> None:
    """Refuses a prompt with a token that the model does not have."""
    if len(foreign := np.asarray(ids)[((ids < 0) | (ids >= vocabulary)) & (types_of(ids) == 0)]):
        raise ShardwrightError(
            f"{what} has the token {int(foreign[0])}, and the model has {vocabulary:,}; use the model's own tokenizer"
        )


def verify_room(what: str, length: int, limit: int, positions: int | None, flag: str) -> None:
    """Refuses a prompt that leaves no room for its answer among the model's positions."""
    if positions is not None and length + limit > positions:
        raise ShardwrightError(
            f"the model has {positions} positions, and {what} takes {length}; shorten it, or lower {flag}"
        )


def digest(prompt: np.ndarray) -> str:
    """Returns a hash of a prompt's tokens and images."""
    return hashlib.blake2b(content(like(prompt, prompt.astype("<i4"))), digest_size=12).hexdigest()


def for_prompts(prompts: Sequence[np.ndarray], limits: Iterable[int], n: int, seed: int) -> Iterator[Request]:
    """Yields `n` requests for each prompt.

    A seed depends on the prompt's tokens and on how many equal prompts come before it, but not on the other prompts.
    """
    earlier = Counter[str]()
    for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        earlier[key := digest(prompt)] += 1
        yield from (Request(index, k, prompt, limit, seeds.derive(seed, key, earlier[key], k)) for k in range(n))


def deal(requests: Sequence[Request], hands: int) -> list[list[Request]]:
    """Divides requests by cost, the dearest first. Those of one prompt stay together, unless they outweigh a hand."""
    if hands == 1:
        return [list(requests)]
    if all(request.hand is not None for request in requests):
        return [[request for request in requests if request.hand == hand] for hand in range(hands)]
    alike = defaultdict(list)
    for request in requests:
        alike[digest(request.prompt)].append(request)

    def cost(some: list[Request]) -> int:
        return len(some[0].prompt) + DECODING_COST * sum(request.limit for request in some)

    fair, lots = sum(map(cost, alike.values())) / hands, []
    for some in alike.values():
        count = min(len(some), int(-(-cost(some) // fair)))
        lots += [some[start::count] for start in range(count)]
    dealt, loads = [list[Request]() for _ in range(hands)], [(0, hand) for hand in range(hands)]
    for lot in sorted(lots, key=cost, reverse=True):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + cost(lot), hand))
        dealt[hand] += lot
    return dealt
