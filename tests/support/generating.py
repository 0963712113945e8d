"""What it means for samples to be right: plain transformers' whole forward gives their log-probabilities."""

import copy
from unittest.mock import patch

import torch

import shardwright as sw
from shardwright.generate import budget, own
from tests.support import tiny
from tests.support.equal import assert_close

LIMITS = [9, 4, 14, 7, 3, 5]


def prompts():
    """Three share a prefix, and one of those is the start of another. One is a single token, and one comes twice."""
    first, second = tiny.ids(2, 30).tolist()
    return [first[:21], first[:27], second[:5], [7], [*first[:18], 9, 9], second[:5]]


def small(page=16, sequences=5, chunk=11):
    """So that a few short prompts cross pages and chunks, and wait their turn."""
    limits = sequences, chunk
    return patch.multiple(budget, PAGE=page, LIMITS={"cpu": limits}, ACCELERATOR_LIMITS=limits)


@torch.no_grad()
def plain_logprobs(reference, prompt, tokens, temperature=1.0):
    """(tokens, vocabulary)."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]])
    logits = reference(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return (logits[0, len(prompt) - 1 :].float() / temperature).log_softmax(-1)


def assert_logprobs(reference, given, found, temperature=1.0, stepwise=False):
    ours, theirs = [], []
    for prompt, one in ((prompt, one) for prompt, samples in zip(given, found, strict=True) for one in samples):
        table = plain_logprobs(reference, prompt, one.token_ids, temperature)
        if stepwise:
            ends = range(1, len(table) + 1)
            table = torch.stack(
                [plain_logprobs(reference, prompt, one.token_ids[:end], temperature)[-1] for end in ends]
            )
        theirs.append(table[range(len(table)), one.token_ids])
        ours += one.logprobs
    assert_close(torch.tensor(ours), torch.cat(theirs), "log-probabilities")


def sampled(model, **options):
    """Two samples of each prompt, and whether the model's own `generate` drew any."""
    options = {"n": 2, "max_new_tokens": LIMITS, "temperature": 0.8, "stop": range(0, tiny.VOCABULARY, 15)} | options
    with patch.object(own, "run", wraps=own.run) as slowly:
        return sw.generate(model, prompts(), **options), slowly.called


def tokens_of(found):
    return [[one.token_ids for one in samples] for samples in found]


def assert_sampled(reference, layout, is_fast=True, page=16, **options):
    """Returns the tokens, which must not depend on the layout."""
    with small(page):
        found, was_slow = sampled(sw.parallelize(copy.deepcopy(reference), layout, "float32", **options).train())
    assert was_slow != is_fast
    assert_logprobs(reference, prompts(), found, 0.8)
    return tokens_of(found)
