import random

import pytest
from scipy.stats import chi2_contingency

from pinfold.stats import shifts
from pinfold.stats.shifts import PairedShift, Share


def test_the_count_statistics_agree_with_scipys():
    table = [[2, 198], [90, 310]]
    g = chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
    assert shifts.g_statistic(Share(2, 200), Share(90, 400)) == pytest.approx(g)
    before, now = {"a": 50, "b": 30, "c": 20}, {"a": 60, "b": 80, "c": 60}
    p = chi2_contingency([list(before.values()), list(now.values())]).pvalue
    assert [shifts.mix_differs(before, now, p * each) for each in (0.99, 1.01)] == [False, True]


def test_values_that_never_repeat_are_no_change_of_mix():
    before, now = ({f"order {n}": 1 for n in each} for each in (range(400), range(400, 440)))
    assert not shifts.mix_differs(before, now, 0.01)


@pytest.mark.parametrize("lean", [-0.5, -0.1, 0, 0.3])
def test_the_quick_questions_get_the_answers_that_the_interval_gives(lean):
    shift, chance = PairedShift(), random.Random(1)
    for _ in range(150):
        shift.add((chance.random() < 0.5 + lean / 2) - (chance.random() < 0.5 - lean / 2))
    low, high = shift.interval(0.05)
    assert low < lean < high
    for limit in (n / 20 for n in range(20)):
        assert shift.exceeds(limit, 0.05) == (low > limit or high < -limit)
        assert shift.is_within(limit, 0.05) == (-limit < low and high < limit)
