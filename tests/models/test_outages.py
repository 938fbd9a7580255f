"""Pausing for a provider that is down, and telling that from bad items, in simulated time."""

import itertools
import random

import pytest

from harness.simulation import POINTER, Provider, client_for, lost, now, run, simulate
from pinfold.models.errors import ProviderError, ProviderUnavailable, QuotaSpent, TransientError

WITH_FALLBACK = {
    "pointer": POINTER.model_copy(update={"fallback": ["spare"]}),
    "fallbacks": {"spare": POINTER.model_copy(update={"name": "spare"})},
}


async def _timed(work):
    return await work, now()


def _between(times, start, end):
    return [at for at in times if start <= at < end]


@pytest.mark.parametrize("concurrency", [1, 2, 8, 100])
def test_an_outage_of_three_minutes_costs_no_item_and_is_probed_lightly(concurrency):
    provider = Provider(down=(30, 210))

    results = simulate(run(provider, 60 * concurrency, concurrency=concurrency))

    assert not lost(results)
    probes = _between(provider.times(), 55, 210)
    assert min(later - earlier for earlier, later in itertools.pairwise(probes)) >= 1
    assert len(_between(provider.times(200), 210, 240)) >= min(12 * concurrency, 1200) / 2


def test_past_its_patience_a_run_sends_nothing_more():
    provider = Provider(down=(10, 9999))

    results, seconds = simulate(_timed(run(provider, 6000, patience=120)))

    assert {type(each) for each in lost(results)} == {ProviderUnavailable}
    assert len(lost(results)) == 6000 - len(provider.times(200))
    assert len(provider.times(503)) < 60
    assert 125 < seconds < 155


def test_a_provider_that_never_answered_fails_within_seconds():
    results, seconds = simulate(_timed(run(Provider(down=(0, 9999)), 1000)))
    assert len(lost(results)) == 1000
    assert seconds < 15


@pytest.mark.parametrize("concurrency", [1, 8, 100])
@pytest.mark.parametrize("poisoned", [{40}, {40, 41}, {5, 150, 199}], ids=str)
def test_an_item_that_always_fails_is_no_outage(concurrency, poisoned):
    provider = Provider(fails=lambda item: TransientError("500", 500) if item in poisoned else None)

    results = simulate(run(provider, 200, concurrency=concurrency))

    assert {n for n, each in enumerate(results) if isinstance(each, Exception)} == poisoned
    assert not any(isinstance(each, ProviderUnavailable) for each in results)
    assert len(provider.times(500)) == 4 * len(poisoned)


def test_a_row_of_items_that_always_fail_passes_for_an_outage_only_if_it_fills_every_slot():
    def errors(**settings):
        provider = Provider(fails=lambda n: TransientError("500", 500) if 50 <= n < 80 else None)
        return lost(simulate(run(provider, 300, **settings)))

    assert len(errors(concurrency=50)) == 30
    assert "--patience 0" in str(errors(concurrency=8)[-1])
    assert len(errors(concurrency=8, patience=0)) == 30


def test_a_provider_that_fails_now_and_then_is_retried_and_never_paused(caplog):
    chance = random.Random(3)
    provider = Provider(
        fails=lambda _: TransientError("503", 503) if chance.random() < 0.1 else None
    )
    assert len(lost(simulate(run(provider, 2000)))) <= 1
    assert "is down" not in caplog.text


@pytest.mark.parametrize("start", [0, 10], ids=["from the start", "in mid-run"])
def test_a_fallback_answers_only_while_the_model_is_down(start):
    providers = {"main": Provider(down=(start, 40)), "spare": Provider()}

    results = simulate(run(providers, 6000, **WITH_FALLBACK))

    assert not lost(results)
    served = providers["spare"].times()
    assert sum(each.fallback == "spare" for each in results) == len(served) > 1500
    assert start <= served[0] < start + 2
    assert served[-1] < 55


def test_a_fallback_outlasts_the_patience_and_a_spent_quota():
    spent = Provider(fails=lambda item: QuotaSpent("no credit") if item > 50 else None)
    for main in (Provider(down=(5, 9999)), spent):
        providers = {"main": main, "spare": Provider()}
        assert not lost(simulate(run(providers, 3000, patience=10, **WITH_FALLBACK)))
        assert len(main.requests) - len(main.times(200)) < 100


def test_with_its_fallback_down_too_a_run_waits_for_either():
    providers = {"main": Provider(down=(5, 100)), "spare": Provider(down=(0, 9999))}
    assert not lost(simulate(run(providers, 2000, **WITH_FALLBACK)))


def test_items_that_always_fail_at_the_end_of_a_step_cost_the_next_step_nothing():
    async def steps():
        client = client_for()
        provider = Provider(fails=lambda item: TransientError("500", 500) if item >= 97 else None)
        return [
            await run(each, 100, client=client, concurrency=8) for each in (provider, Provider())
        ]

    assert [len(lost(results)) for results in simulate(steps())] == [3, 0]


def test_an_outage_of_500s_also_ends_with_the_rest_unsent():
    provider = Provider(fails=lambda item: TransientError("500", 500) if item > 50 else None)
    results, seconds = simulate(_timed(run(provider, 2000, concurrency=8)))
    assert isinstance(results[-1], ProviderUnavailable)
    assert seconds < 1000
    assert len(provider.requests) < 200


def test_a_worker_that_starts_during_an_outage_waits_like_the_others():
    (client := client_for()).assume_answered()
    assert not lost(simulate(run(Provider(down=(0, 100)), 200, client=client)))


@pytest.mark.parametrize(
    ("error", "seconds_to_fail"),
    [(TransientError("503", 503, retry_after=60), 0.03), (TransientError("timed out"), 120)],
)
def test_probes_of_a_model_that_hangs_or_asks_for_a_wait_leave_the_slots_to_its_fallback(
    error, seconds_to_fail
):
    main = Provider(
        fails=lambda item: error if item > 50 else None, seconds_to_fail=seconds_to_fail
    )
    work = run({"main": main, "spare": Provider()}, 4000, concurrency=8, **WITH_FALLBACK)
    results, seconds = simulate(_timed(work))
    assert not lost(results)
    assert seconds < 1.5 * 4000 * 1.43 / 8


def test_a_fallback_that_refuses_its_key_is_no_worse_than_none():
    spare = Provider(fails=lambda item: ProviderError("401", 401))
    providers = {"main": Provider(down=(10, 70)), "spare": spare}
    assert not lost(simulate(run(providers, 500, concurrency=8, **WITH_FALLBACK)))


def test_with_no_patience_a_spent_fallback_is_no_reason_to_wait():
    spare = Provider(fails=lambda item: QuotaSpent("402", 402))
    work = run({"main": Provider(down=(0, 9999)), "spare": spare}, 20, patience=0, **WITH_FALLBACK)
    results, seconds = simulate(_timed(work))
    assert (len(lost(results)), seconds < 30) == (20, True)
