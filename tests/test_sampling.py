from itertools import combinations, product

import pytest

from tests.support.sampling import covering

CASES = list(product(range(25), "abcde"))


@pytest.mark.parametrize("seed", ["6d01b5b", "e687817"])
def test_a_sample_has_each_value_and_does_not_pair_a_value_with_one_partner(seed):
    chosen = [CASES[index] for index in covering(CASES, seed)]
    assert [number for number, _ in chosen] == list(range(25))
    assert sorted(letter for _, letter in chosen) == sorted("abcde" * 5)


def test_a_pairwise_sample_has_each_pair_in_few_cases():
    cases = list(product(range(8), range(3), range(4), range(2)))
    chosen = [cases[index] for index in covering(cases, "6d01b5b", strength=2)]
    for a, b in combinations(range(4), 2):
        assert {(case[a], case[b]) for case in chosen} == {(case[a], case[b]) for case in cases}
    assert len(chosen) < 40


def test_a_seed_repeats_its_sample_and_the_seeds_together_reach_every_case():
    assert covering(CASES, "a") == covering(CASES, "a")
    assert {index for seed in range(60) for index in covering(CASES, seed)} == set(range(len(CASES)))
