import itertools

from tests.sampling import half, needs_oldest, sample

CASES = list(itertools.product("abcde", range(3), "xy"))


def test_a_sample_has_every_value_in_as_few_cases_as_can_be():
    chosen = [CASES[i] for i in sample(CASES)]
    assert len(chosen) == 5
    assert set(itertools.chain(*chosen)) == set(itertools.chain(*CASES))


def test_a_count_is_met_if_there_are_that_many():
    assert [len(sample(CASES, count)) for count in (2, 9, 99)] == [2, 9, 30]


def test_each_case_is_in_one_half_and_each_value_in_both():
    halves = [half(CASES, which) for which in (0, 1)]
    assert sorted(halves[0] + halves[1]) == CASES
    assert all(set(itertools.chain(*one)) == set(itertools.chain(*CASES)) for one in halves)
    assert half(["only"], 0) == half(["only"], 1) == ["only"]


def test_a_library_counts_for_its_own_test_or_for_the_whole_file():
    source = "def test_a():\n    import torch\n\n\ndef test_b():\n    pass"
    assert needs_oldest(source, "test_a") and not needs_oldest(source, "test_b")
    assert needs_oldest("import flax\n\n\n" + source, "test_b")
