from itertools import combinations, product

from tests.support.sampling import covering


def test_a_sample_has_each_value_and_does_not_pair_a_value_with_one_partner():
    cases = list(product(range(25), ["a", "b", "c", "d", "e"]))
    chosen = [cases[index] for index in covering(cases)]
    assert [number for number, _ in chosen] == list(range(25))
    assert sorted(letter for _, letter in chosen) == sorted("abcde" * 5)


def test_a_pairwise_sample_has_each_pair_in_few_cases():
    cases = list(product(range(8), range(3), range(4), range(2)))
    chosen = [cases[index] for index in covering(cases, strength=2)]
    for a, b in combinations(range(4), 2):
        assert {(case[a], case[b]) for case in chosen} == {(case[a], case[b]) for case in cases}
    assert len(chosen) < 40


def test_a_capped_sample_takes_the_cases_that_cover_the_most():
    cases = [(family, layout) for family in "ab" for layout in range(6)]
    chosen = [cases[index] for index in covering(cases, most=2)]
    assert [len(set(values)) for values in zip(*chosen, strict=True)] == [2, 2]
