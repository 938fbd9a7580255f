"""Several criteria on one shuffled suite."""

import random

import pytest

from pinfold.stats.criteria import CriteriaTest, Slice
from pinfold.stats.sequential import EveryCaseTest, NonInferiorityTest, PassRateTest


def run(slices, scores, least=1, **options):
    test, tried = CriteriaTest(slices, **options), []
    while wave := test.next_wave(least):
        tried += wave
        test.add(wave, lambda _, case: scores[case])
    assert len(tried) == len(set(tried))
    return test.verdict, tried


@pytest.mark.parametrize("seed", range(20))
def test_each_slice_ends_as_it_would_alone_whatever_is_tried_for_the_others(seed):
    chance = random.Random(seed)
    scores = [float(chance.random() < 0.9) for _ in range(300)]
    members = [range(300), *(sorted(chance.sample(range(300), size)) for size in (100, 30))]
    slices = [Slice(PassRateTest(0.6, 0.85), each) for each in members]
    verdict, tried = run(slices, scores, least=chance.randint(1, 9))
    for each in slices:
        alone = PassRateTest(0.6, 0.85)
        for case in each.members[: each.test.cases]:
            assert alone.verdict is None
            alone.add(scores[case])
        assert (alone.verdict, alone.mean) == (each.test.verdict, each.test.mean)
    assert verdict is None or len(tried) < 150


def test_a_rare_slice_fails_the_whole_and_one_that_is_too_small_holds_back_a_pass():
    def slices(size):
        rare = Slice(PassRateTest(0.6, 0.85), range(1000 - size, 1000))
        return [Slice(PassRateTest(0.6, 0.85), range(1000)), rare]

    verdict, tried = run(both := slices(20), [1.0] * 980 + [0.0] * 20)
    assert (verdict, len(tried), both[0].test.mean) == ("fail", 8, 1)
    assert run(slices(3), [1.0] * 1000)[0] is None


def test_every_tries_all_of_its_cases_and_needs_them_all():
    verdict, tried = run([Slice(every := EveryCaseTest(4), range(4))], [0.5, 1, 1, 1])
    assert (verdict, tried, every.cases) == ("fail", [0, 1, 2, 3], 4)
    assert run([Slice(EveryCaseTest(2), range(2))], [1, 1])[0] == "pass"
    assert run([Slice(EveryCaseTest(3), range(2))], [1, 1])[0] is None
    assert run([Slice(EveryCaseTest(0), [])], [])[0] is None


def test_with_every_case_tried_a_lucky_start_decides_nothing():
    scores = [1.0] * 40 + [0.0] * 20
    assert run([Slice(PassRateTest(0.9, 0.97), range(60))], scores)[0] == "pass"
    verdict, tried = run([Slice(PassRateTest(0.9, 0.97), range(60))], scores, exhaustive=True)
    assert (verdict, len(tried)) == ("fail", 60)


@pytest.mark.parametrize(
    "start", [lambda **k: PassRateTest(0.8, 0.9, **k), lambda **k: NonInferiorityTest(0.2, **k)]
)
def test_tests_among_several_share_the_chance_of_a_wrong_fail(start):
    assert start(among=5).chances(0.9, 300).fails <= 0.01 < start().chances(0.9, 300).fails


def test_sharing_delays_a_fail_and_not_a_pass():
    def cases_to_decide(score, among):
        return len(run([Slice(PassRateTest(0.8, 0.9, among=among), range(99))], [score] * 99)[1])

    assert [cases_to_decide(0.0, among) for among in (1, 5)] == [5, 7]
    assert cases_to_decide(1.0, 1) == cases_to_decide(1.0, 5)
