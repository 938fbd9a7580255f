import copy
import itertools
import math
from collections import Counter

import pytest

from pinfold.stats.sequential import (
    NonInferiorityTest,
    PassRateTest,
    pass_hat_k,
)


def fed(test, scores):
    test = copy.deepcopy(test)
    for score in scores:
        test.add(score)
    return test


def endings(test, chances, cases):
    """Every state in which the test can end, with its chance, by feeding it every score."""
    ended, running = [], {(): (test, 1.0)}
    for _ in range(cases):
        before, running = running, {}
        for seen, (state, chance) in before.items():
            for score, likelihood in chances.items():
                key = tuple(sorted((*seen, score)))
                after, so_far = running.get(key) or (fed(state, [score]), 0.0)
                running[key] = (after, so_far + chance * likelihood)
        ended += [running.pop(key) for key in list(running) if running[key][0].verdict]
    return ended + list(running.values())


def verdicts(test, chances, cases):
    total = Counter()
    for state, chance in endings(test, chances, cases):
        total[state.verdict] += chance
    return total["pass"], total["fail"], total[None]


def test_a_bundle_at_the_threshold_passes_at_most_alpha_of_the_time():
    assert verdicts(PassRateTest(0.9, 0.97), {1: 0.9, 0: 0.1}, 300)[0] <= 0.05


def test_fractional_scores_keep_the_error_bound():
    assert verdicts(PassRateTest(0.6, 0.9), {1: 0.5, 0.4: 0.25, 0: 0.25}, 30)[0] <= 0.05


def test_the_outlook_is_what_the_test_does():
    exact = verdicts(PassRateTest(0.9, 0.97), {1: 0.97, 0: 0.03}, 60)
    assert PassRateTest(0.9, 0.97).chances(0.97, 60) == pytest.approx(exact)
    assert round(exact[2], 2) == 0.47


def test_the_comparison_outlook_is_what_the_comparison_does():
    exact = verdicts(NonInferiorityTest(0.3), {1: 0.21, 0: 0.58, -1: 0.21}, 25)
    assert NonInferiorityTest(0.3).chances(0.7, 25) == pytest.approx(exact)
    assert min(exact) > 0.001


def test_the_cases_needed_are_the_fewest_that_reach_the_chance():
    for test, rate in (PassRateTest(0.9, 0.97), 0.97), (NonInferiorityTest(0.1), 0.95):
        cases = test.cases_needed(rate)
        assert test.chances(rate, cases - 1).passes < 0.95 <= test.chances(rate, cases).passes


def test_a_chance_that_no_suite_reaches_needs_none():
    assert PassRateTest(0.9, 0.97).cases_needed(0.97, chance=0.99) is None
    assert NonInferiorityTest(0.2).cases_needed(0.8, chance=0.999) is None


def test_an_empty_suite_decides_nothing():
    assert (
        PassRateTest(0.9, 0.97).chances(0.97, 0)
        == NonInferiorityTest(0.05).chances(0.9, 0)
        == (0, 0, 1)
    )
    assert PassRateTest(0.9, 0.97).interval() == (0, 1)
    assert NonInferiorityTest(0.05).interval() == (-1, 1)


def test_a_candidate_that_loses_the_whole_margin_seldom_passes():
    assert verdicts(NonInferiorityTest(0.2), {1: 0.1, 0: 0.6, -1: 0.3}, 30)[0] <= 0.05


def test_a_worse_candidate_fails_and_an_identical_one_passes():
    assert fed(NonInferiorityTest(0.05), [-1] * 10).verdict == "fail"
    assert fed(NonInferiorityTest(0.05), [0] * 120).verdict == "pass"


@pytest.mark.parametrize("rate", [0.3, 0.8, 0.9, 0.97])
@pytest.mark.parametrize("cases", [20, 90])
def test_the_interval_covers_however_the_test_ends(rate, cases):
    covered = 0.0
    for state, chance in endings(PassRateTest(0.9, 0.97), {1: rate, 0: 1 - rate}, cases):
        low, high = state.interval()
        assert low <= state.mean <= high
        covered += chance * (low <= rate <= high)
    assert covered >= 0.95


def test_the_interval_of_a_comparison_closes_in_on_the_difference():
    low, high = fed(NonInferiorityTest(0.05), [-1, 0, 0, 0] * 200).interval()
    assert -0.32 < low < -0.25 < high < -0.18


def test_a_verdict_stays_while_later_cases_are_counted():
    test = fed(PassRateTest(0.9, 0.97), [0] * 3 + [1] * 197)
    assert (test.verdict, test.cases, test.mean, test.evidence) == ("fail", 200, 0.985, (0, 1))
    assert test.fewest_more() == 0


@pytest.mark.parametrize(
    ("test", "worst"),
    [(PassRateTest(0.9, 0.97), 0), (NonInferiorityTest(0.2), -1)],
    ids=["rate", "pair"],
)
@pytest.mark.parametrize("scores", [[], [0], [1, 1, 0.5], [1] * 5])
def test_no_fewer_cases_could_decide_than_fewest_more(test, worst, scores):
    test = fed(test, scores)
    more = test.fewest_more()
    assert not any(fed(test, [score] * (more - 1)).verdict for score in (worst, 1))
    assert any(fed(test, [score] * more).verdict for score in (worst, 1))


def test_pass_hat_k_is_unbiased():
    rate, trials = 0.7, 5
    for k in range(1, trials + 1):
        expected = sum(
            math.prod(rate if passed else 1 - rate for passed in outcome)
            * pass_hat_k([sum(outcome)], trials, k)
            for outcome in itertools.product([0, 1], repeat=trials)
        )
        assert expected == pytest.approx(rate**k)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: PassRateTest(0.97, 0.9),
        lambda: PassRateTest(0.9, 1),
        lambda: PassRateTest(0.9, 0.97, alpha=0),
        lambda: PassRateTest(0.9, 0.97).add(math.nan),
        lambda: PassRateTest(0.9, 0.97).add(-1),
        lambda: NonInferiorityTest(0),
        lambda: PassRateTest(0.9, 0.97).chances(0.97, -1),
        lambda: NonInferiorityTest(0.05).chances(1.5, 10),
        lambda: pass_hat_k([3], 3, 4),
        lambda: pass_hat_k([], 3, 2),
    ],
)
def test_senseless_arguments_are_refused(misuse):
    with pytest.raises(ValueError, match=r"must|need|cannot"):
        misuse()
