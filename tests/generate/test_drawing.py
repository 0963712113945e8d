"""The draws follow the distribution that transformers' warpers leave, and depend on nothing but a seed and a step."""

import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shardwright.generate.drawing import Distribution, exponentials
from shardwright.runtime import seeds

WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
COUNT = 20_000
SEEDS = torch.tensor([seeds.derive(index) for index in range(COUNT)])
LOGITS = 1.5 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))  # two groups and a part of one


def sigmas(tokens, chances):
    """By how many standard deviations Pearson's statistic is above its mean. Rare tokens count as one."""
    counts, expected = tokens.long().bincount(minlength=len(chances)), chances.double() * len(tokens)
    assert not counts[chances == 0].any()
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    cells = int((expected > 0).sum()) - 1
    return (float(((counts - expected) ** 2 / expected).nansum()) - cells) / (2 * cells) ** 0.5


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize(
    "cuts", [{}, {"top_k": 30}, {"top_p": 0.7}, {"min_p": 0.05}, {"top_k": 90, "top_p": 0.8, "min_p": 0.02}], ids=str
)
def test_tokens_follow_the_cut_distribution_and_logprobs_the_whole(temperature, cuts):
    drawn = Distribution(temperature, **cuts).draw(LOGITS.expand(COUNT, -1), SEEDS, torch.zeros_like(SEEDS))
    cut = LogitsProcessorList(WARPERS[name](value) for name, value in cuts.items())(None, LOGITS / temperature)
    assert sigmas(drawn[:, 0], cut[0].softmax(0)) < 4
    assert sigmas(drawn[:, 0], (cut[0] * 1.1).softmax(0)) > 4
    assert not cuts or set(drawn[:, 0].tolist()) == set(cut[0].isfinite().nonzero().flatten().tolist())
    torch.testing.assert_close(drawn[:, 1], (LOGITS[0] / temperature).log_softmax(0)[drawn[:, 0].long()])


def test_a_samples_steps_are_independent():
    logits = torch.zeros(COUNT, 700).index_fill_(1, torch.arange(0, 700, 100), 30)
    tokens = Distribution(1.0).draw(logits, SEEDS[:1].expand(COUNT), torch.arange(COUNT))[:, 0] // 100
    assert sigmas(7 * tokens[::2] + tokens[1::2], torch.full((49,), 1 / 49)) < 4


def test_rounding_in_the_logits_changes_next_to_no_draw():
    logits, steps = torch.randn(1, 30_000, generator=torch.Generator().manual_seed(0)), torch.zeros(1000).long()
    nudged = logits + 1e-4 * torch.linspace(-1, 1, 30_000)
    a, b = (Distribution(1.0).draw(x.expand(1000, -1), SEEDS[:1000], steps)[:, 0] for x in (logits, nudged))
    assert (a != b).sum() <= 1


def test_the_random_numbers_are_splitmix64s():
    published = torch.tensor([6457827717110365317, 3203168211198807973, 9817491932198370423.0], dtype=torch.float64)
    torch.testing.assert_close(
        exponentials(torch.tensor([1234567]), torch.tensor([0]), 3)[0], -(published / 2.0**64).log()
    )


def test_greedy_takes_the_first_of_equal_logits():
    logits = LOGITS.repeat(2, 1).index_fill_(1, torch.tensor([300, 310, 650]), 9)
    logits[1, 699] = 10
    assert Distribution().draw(logits, SEEDS[:2], SEEDS[:2])[:, 0].tolist() == [300, 699]
