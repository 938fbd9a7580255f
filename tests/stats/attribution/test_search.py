import math
import random
from collections import Counter

import pytest

from pinfold.stats.attribution import BayesianSearch, TrialSpec
from pinfold.stats.attribution.conclusion import FactorGroup


def pipeline(*terms, works=0.95, broken=0.05, seed=0):
    """Passes at the rate `broken` once all the factors of any one term are perturbed."""
    chance = random.Random(seed)
    return lambda mask: chance.random() < (broken if any(t <= mask for t in terms) else works)


def drive(search, run, wave=1, waves=1_000):
    told = []
    for _ in range(waves):
        for probe in search.ask(wave):
            told.append((probe, run(probe.mask)))
            search.tell(*told[-1])
    return told


def conclude(run, factors=12, *, wave=1, budget=200, **options):
    search = BayesianSearch(factors, 20, seed=0, budget=budget, **options)
    drive(search, run, wave, waves=budget)
    return search.conclusion()


@pytest.mark.parametrize(
    ("terms", "causes"),
    [
        ([{3}], [FactorGroup((3,), "any")]),
        ([{3}, {7}], [FactorGroup((3, 7), "any")]),
        ([{3, 7}], [FactorGroup((3, 7), "all")]),
        ([{1, 3, 7}], [FactorGroup((1, 3, 7), "all")]),
        ([{0}, {2}, {4}, {9}, {11}], [FactorGroup((0, 2, 4, 9, 11), "any")]),
        ([{5}, {3, 7}], [FactorGroup((5,), "any"), FactorGroup((3, 7), "all")]),
        ([{3, 5}, {3, 7}], [FactorGroup((3, 5), "all"), FactorGroup((3, 7), "all")]),
    ],
    ids=str,
)
def test_planted_causes_are_named_and_other_factors_are_idle_only_within_a_narrow_bound(
    terms, causes
):
    found = conclude(pipeline(*terms), wave=4)
    assert (found.verdict, found.causes, found.complete) == ("found", causes, True)
    for factor, effect in enumerate(found.effects):
        other = "idle" if effect.bound <= 0.3 else "unknown"
        state, loss = ("matters", 0.9) if factor in set().union(*terms) else (other, 0)
        assert effect.state == state
        assert effect.interval[0] <= loss <= effect.interval[1]


@pytest.mark.parametrize("smallest", [0.3, 0.5])
def test_a_thorough_search_goes_on_from_the_same_trials_until_the_rest_are_idle(smallest):
    quick, thorough = (
        BayesianSearch(6, 20, seed=0, budget=200, smallest=smallest, thorough=each)
        for each in (False, True)
    )
    first, longer = (drive(each, pipeline({3}), wave=4) for each in (quick, thorough))
    assert longer[: len(first)] == first
    assert len(first) < len(longer) < 200
    assert "unknown" in {effect.state for effect in quick.conclusion().effects}
    effects = thorough.conclusion().effects
    assert effects.pop(3).state == "matters"
    assert all(effect.state == "idle" and effect.bound <= smallest for effect in effects)


def test_a_thorough_search_obeys_the_budget_and_does_not_wait_for_an_excluded_factor():
    found = conclude(pipeline({3}), 6, wave=4, budget=26, thorough=True)
    assert (found.verdict, found.trials, found.effects[0].state) == ("found", 26, "unknown")
    search = BayesianSearch(3, 20, seed=0, budget=200, thorough=True)
    search.exclude(0)
    assert len(drive(search, pipeline({1}), wave=4)) < 200


def test_causes_of_differing_strength_are_told_apart_by_trying_each_alone():
    chance, rates = random.Random(0), {0: 0.1, 2: 0.2, 4: 0.3, 5: 0.4, 7: 0.5}

    def compounding(mask):
        return chance.random() < 0.9 * math.prod(rates.get(each, 0.9) / 0.9 for each in mask)

    search = BayesianSearch(8, 20, seed=0, budget=500)
    tried = Counter(probe.mask for probe, _ in drive(search, compounding, wave=8)[80:])
    found = search.conclusion()
    assert (found.causes, found.complete) == ([FactorGroup(tuple(rates), "any")], True)
    assert all(tried[frozenset(mask)] for mask in [(), *zip(rates)])


def test_a_pair_is_found_among_a_hundred_factors():
    assert conclude(pipeline({17, 80}), 100).causes == [FactorGroup((17, 80), "all")]


@pytest.mark.parametrize("works", [0, 0.9, 1])
def test_nothing_is_named_where_nothing_matters(works):
    found = conclude(pipeline(works=works), helpful=False, wave=4)
    assert (found.verdict, found.causes, found.complete) == ("none", [], True)


def test_a_factor_whose_removal_helps_harms_and_is_no_cause():
    found = conclude(pipeline({2}, works=0.3, broken=0.95), 6)
    assert (found.verdict, found.causes, found.effects[2].state) == ("found", [], "harms")
    assert found.effects[2].interval[1] < 0


def test_a_bisection_does_not_look_for_changes_that_help():
    found = conclude(pipeline({2}, works=0.05, broken=0.95), 6, helpful=False, budget=60)
    assert "harms" not in {effect.state for effect in found.effects}


def test_the_budget_is_obeyed_and_leaves_it_undecided():
    found = conclude(pipeline({3, 7}), wave=4, budget=7)
    assert (found.verdict, found.trials, found.complete) == ("undecided", 7, False)
    assert {effect.state for effect in found.effects} == {"unknown"}


def test_it_begins_with_the_baseline_and_measures_a_shaky_one_for_longer():
    steady, shaky = (BayesianSearch(12, 20, seed=0, budget=100) for _ in range(2))
    drive(steady, lambda mask: True, waves=3)
    drive(shaky, lambda mask: False, waves=16)
    assert (steady.conclusion().baseline, shaky.conclusion().baseline) == ((3, 3), (0, 16))
    assert steady.ask(1)[0].mask


def test_every_case_has_its_turn_and_awaited_probes_count_against_the_budget():
    search = BayesianSearch(12, 10, seed=0, budget=10)
    assert sorted(probe.case for probe in search.ask(4) + search.ask(40)) == list(range(10))
    assert search.ask(1) == []


def test_telling_stored_results_resumes_the_same_search():
    first, resumed = (BayesianSearch(12, 20, seed=5, budget=100) for _ in range(2))
    told = drive(first, pipeline({3, 7}), wave=4, waves=3)
    first.exclude(0)
    resumed.exclude(0)
    for probe, passed in told:
        resumed.tell(probe, passed)
    assert resumed.conclusion() == first.conclusion()
    assert resumed.ask(4) == first.ask(4)


def test_an_excluded_factor_is_not_probed_again_and_stays_unknown():
    search = BayesianSearch(12, 20, seed=0, budget=200)
    run, wave = pipeline({7}), search.ask(8)
    assert any(4 in probe.mask for probe in wave)
    search.exclude(4)
    for probe in wave:
        if 4 not in probe.mask:
            search.tell(probe, run(probe.mask))
    assert not any(4 in probe.mask for probe, _ in drive(search, run))
    found = search.conclusion()
    assert (found.causes, found.effects[4].state) == ([FactorGroup((7,), "any")], "unknown")


def test_a_single_factor_can_be_the_cause():
    assert conclude(pipeline({0}), 1).causes == [FactorGroup((0,), "any")]


def test_with_no_factor_to_try_there_is_nothing_to_ask():
    empty, emptied = (
        BayesianSearch(0, 1, seed=0, budget=10),
        BayesianSearch(1, 1, seed=0, budget=10),
    )
    emptied.exclude(0)
    assert empty.ask(1) == emptied.ask(1) == []
    assert (empty.conclusion().verdict, emptied.conclusion().verdict) == ("none", "undecided")


def test_an_unknown_factor_is_refused():
    with pytest.raises(ValueError, match="3 is not one"):
        BayesianSearch(3, 1, seed=0, budget=10).tell(TrialSpec(frozenset({3}), 0), True)
