import itertools

from tests.sampling import sample

CASES = list(itertools.product("abcde", range(3), "xy"))


def test_a_sample_has_every_value_in_as_few_cases_as_can_be():
    chosen = [CASES[i] for i in sample(CASES)]
    assert len(chosen) == 5
    assert set(itertools.chain(*chosen)) == set(itertools.chain(*CASES))


def test_a_count_is_met_if_there_are_that_many():
    assert [len(sample(CASES, count)) for count in (2, 9, 99)] == [2, 9, 30]
