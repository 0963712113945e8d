"""Under any budget and any delay, each token sees exactly its own sequence, through the pages and through the slots."""

from collections import deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.generate import requests, tree
from shardwright.generate.requests import Stops
from shardwright.generate.scheduler import FIRST_PAGE, Capacity, Scheduler, pages_for

PAGE, STOP = 3, 0


def following(sequence, seed):
    return hash((*sequence, seed)) % 9


def alone(request):
    sequence = request.prompt.tolist()
    for count in range(request.limit):
        sequence.append(following(sequence, request.seed))
        if sequence[-1] == STOP or count + 1 == request.limit:
            return sequence[len(request.prompt) :]


def run(scheduler, stages, delay):
    """A model whose cache holds the tokens themselves. Returns how many it was given."""
    pages, states, newest = np.full((FIRST_PAGE + scheduler.capacity.pages, PAGE), -1), {0: ()}, {}
    drawn, late, count = deque(), deque(), 0
    for tick in range(10_000):
        while drawn and drawn[0][0] <= tick - stages:
            _, sample, slot, newest[slot] = drawn.popleft()
            late.append((tick, sample, newest[slot]))
        while late and late[0][0] <= tick - delay:
            _, sample, token = late.popleft()
            if not sample.completion.finish_reason:
                scheduler.accept(sample, token, 0.0)
        if not scheduler.unfinished:
            return count
        if not any(plan := scheduler.plan(tick)):
            continue
        step = scheduler.step(*plan)
        (ids, page, place), table = step.by_token, step.sequences
        first = len(ids) - len(step.samples)
        ids[first:] = [newest[slot] if x < 0 else x for x, slot in zip(ids[first:], step.by_sample[1], strict=True)]
        pages[page, place], count = ids, count + len(ids)
        assert first <= scheduler.capacity.chunk and len(step.samples) <= scheduler.capacity.sequences
        singles = [(slice(first + i, first + i + 1), *slots) for i, slots in enumerate(step.by_sample[:2].T.tolist())]
        for index, (rows, source, slot) in enumerate([*step.chunks, *singles]):
            states[slot] = (*states[source], *ids[rows].tolist())
            positions = np.arange(table.positions[rows][-1] + 1)
            entries = np.searchsorted(table.starts[index], positions, "right") - 1
            assert tuple(pages[table.pages[index, entries], positions - table.starts[index, entries]]) == states[slot]
        for sample, slot in zip(step.samples, step.by_sample[1].tolist(), strict=True):
            drawn.append((tick, sample, slot, following(states[slot], sample.request.seed)))
    raise AssertionError("it makes no progress")


@settings(max_examples=250, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=12), st.integers(1, 14)), min_size=1, max_size=7
    ),
    st.tuples(*(st.integers(*bounds) for bounds in [(1, 3), (0, 9), (0, 6), (1, 9), (1, 9), (1, 3), (0, 5)])),
)
def test_every_sample_is_what_it_would_be_alone(prompts, sizes):
    n, spare_pages, spare_slots, sequences, chunk, stages, delay = sizes
    asked = list(requests.for_prompts([np.array(ids, np.int32) for ids, _ in prompts], [x for _, x in prompts], n, 0))
    samples = tree.samples(asked, 2)
    least = max(sum(pages_for(node.most, PAGE) for node in sample.path()) for sample in samples)
    slots = max(len(sample.path()) for sample in samples) + spare_slots
    capacity = Capacity(least + spare_pages, slots, PAGE, sequences, chunk)
    run(Scheduler(samples, capacity, Stops(frozenset([STOP])), stages), stages, delay)
    assert len(samples) == len(asked)
    assert [sample.completion.token_ids for sample in samples] == [alone(sample.request) for sample in samples]


def test_a_prompt_and_a_shared_prefix_are_read_once_though_their_samples_take_turns():
    system = list(range(100, 140))
    prompts = [np.array(system + [index] * 30, np.int32) for index in range(1, 6)]
    samples = tree.samples(list(requests.for_prompts(prompts, [7] * 5, 8, 0)))
    count = run(Scheduler(samples, Capacity(60, 20, PAGE, 3, 16), Stops()), 1, 0)
    assert count == 40 + 5 * 29 + 5 * 8 * 7


def test_work_is_dealt_by_cost_and_a_prompts_samples_part_only_if_they_must():
    prompts = [np.full(length, length, np.int32) for length in (600, 10, 290, 300)]
    hands = requests.deal(list(requests.for_prompts(prompts, [1] * 4, 2, 0)), 2)
    assert [sorted(request.index for request in hand) for hand in hands] == [[0, 0], [1, 1, 2, 2, 3, 3]]
    assert list(map(len, requests.deal(list(requests.for_prompts(prompts[:1], [99], 8, 0)), 4))) == [2] * 4
