import math

import pytest

from pinfold.stats.attribution import paired_effect
from pinfold.stats.attribution.effects import contrast


@pytest.mark.parametrize(
    ("counts", "state", "effect"),
    [
        ((50, 40, 0, 10), "matters", 0.4),
        ((50, 0, 40, 10), "harms", -0.4),
        ((180, 2, 2, 16), "idle", 0),
        ((9, 0, 0, 1), "unknown", 0),
        ((0, 0, 0, 0), "unknown", 0),
    ],
)
def test_pairs_say_what_a_factor_is_worth(counts, state, effect):
    found = paired_effect(*counts)
    assert (found.state, found.effect) == (state, effect)
    assert -found.bound <= found.interval[0] < effect < found.interval[1] <= found.bound


def test_a_factor_without_effect_is_seldom_named_however_often_one_looks():
    named, chances = 0.0, {0: 1.0}
    for pairs in range(1, 31):
        chances = {n: (chances.get(n, 0) + chances.get(n - 1, 0)) / 2 for n in range(pairs + 1)}
        for lost in list(chances):
            if paired_effect(0, lost, pairs - lost, 0).state in ("matters", "harms"):
                named += chances.pop(lost)
    assert 0 < named <= 0.05


@pytest.mark.parametrize(("before", "after"), [(0.9, 0.1), (0.9, 0.9), (0.5, 0.9)])
def test_the_interval_between_two_groups_covers(before, after):
    def chances(trials, rate):
        for n in range(trials + 1):
            yield (n, trials), math.comb(trials, n) * rate**n * (1 - rate) ** (trials - n)

    covered = 0.0
    for base, one in chances(5, before):
        for perturbed, other in chances(15, after):
            low, high = contrast(base, perturbed).interval
            covered += one * other * (low <= before - after <= high)
    assert covered >= 0.95
