"""How fully and politely a quota is spent, in simulated time."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from harness.simulation import POINTER, Provider, Quota, lost, now, run, simulate
from pinfold.models import quotas
from pinfold.models.client import Connections
from pinfold.models.errors import ProviderUnavailable, Throttled


@pytest.mark.parametrize("headers", [True, False], ids=["headers", "silent"])
@pytest.mark.parametrize("kind", ["bucket", "window"])
@pytest.mark.parametrize(("unit", "limit"), [("requests", 200), ("tokens", 100_000)])
def test_a_quota_is_spent_in_full_and_costs_no_item(unit, limit, kind, headers):
    provider = Provider(Quota(unit, limit, kind, headers))

    results = simulate(run(provider, 750, retries=0))

    assert not lost(results)
    served = [tokens for _, status, tokens in provider.requests if status == 200]
    earliest = provider.quota.least_seconds(sum(served) if unit == "tokens" else len(served))
    assert earliest / provider.times(200)[-1] >= 0.9
    assert len(provider.times(429)) / len(provider.requests) < (0.02 if headers else 0.2)


@pytest.mark.parametrize(("headers", "retry_after"), [(True, None), (False, 1), (False, None)])
def test_two_runs_that_share_a_quota_lose_nothing(headers, retry_after):
    provider = Provider(Quota("requests", 300, "bucket", headers, retry_after))

    async def both():
        return await asyncio.gather(run(provider, 500), run(provider, 500))

    assert [lost(results) for results in simulate(both())] == [[], []]
    assert provider.quota.least_seconds(1000) / provider.times(200)[-1] >= 0.9


def test_one_stray_refusal_slows_a_run_only_for_a_moment():
    once = {300: Throttled("429", 429)}
    calm, startled = Provider(), Provider(fails=lambda item: once.pop(item, None))
    simulate(run(calm, 2000))
    simulate(run(startled, 2000))
    assert startled.times()[-1] - calm.times()[-1] < 2


def test_rate_limit_and_token_limit_set_the_pace_where_no_header_does():
    by_requests, by_tokens = Provider(), Provider()
    simulate(run(by_requests, 241, rate_limit=120))
    simulate(run(by_tokens, 400, token_limit=60_000))
    assert by_requests.times()[-1] == pytest.approx(120, abs=0.5)
    tokens = sum(tokens for *_, tokens in by_tokens.requests)
    assert by_tokens.times()[-1] == pytest.approx(tokens / 1000, rel=0.02)


def test_a_throttled_endpoint_holds_back_no_other():
    slow, quick, shared = (
        Provider(Quota("requests", 10, "window", False, 50)),
        Provider(),
        Connections(),
    )
    other = POINTER.model_copy(update={"base_url": "http://127.0.0.1:2/v1"})

    async def both():
        first = asyncio.ensure_future(run(slow, 30, connections=shared))
        await asyncio.sleep(5)
        await run(quick, 30, pointer=other, connections=shared)
        await first

    simulate(both())
    assert quick.times()[-1] < 7
    assert slow.times()[-1] > 120


def test_throttling_that_never_ends_uses_up_the_patience():
    provider = Provider(fails=lambda item: Throttled("429: slow down", 429))

    async def timed():
        return await run(provider, 500, patience=120), now()

    results, seconds = simulate(timed())
    assert {type(each) for each in results} == {ProviderUnavailable}
    assert "patience of 120 s" in str(results[0])
    assert 110 < seconds < 130
    assert len(provider.requests) < 120


def test_the_headers_of_openai_and_anthropic_are_read_and_nonsense_is_not():
    soon = (datetime.now(UTC) + timedelta(seconds=30)).isoformat().replace("+00:00", "Z")
    told = {
        "x-ratelimit-{}-requests": ("500", "499", "120ms"),
        "x-ratelimit-{}-tokens": ("30000", "100", "6m0.5s"),
        "anthropic-ratelimit-input-tokens-{}": ("8000", "2000", soon),
        "anthropic-ratelimit-output-tokens-{}": ("-1", "-1", "0"),
        "anthropic-ratelimit-tokens-{}": ("10", "5", "tomorrow"),
    }
    headers = {
        name.format(part): value
        for name, values in told.items()
        for part, value in zip(("limit", "remaining", "reset"), values, strict=True)
    }
    assert list(quotas.parse(headers)) == [
        ("requests", 500, 499, 0.12),
        ("reserved tokens", 30000, 100, 360.5),
        ("input tokens", 8000, 2000, pytest.approx(30, abs=5)),
    ]


@pytest.mark.parametrize("headers", [{}, {"x-ratelimit-{}-tokens": (50, 50)}])
def test_a_request_that_is_always_refused_costs_that_item_alone(headers):
    told = {
        name.format(part): str(value)
        for name, values in headers.items()
        for part, value in zip(("limit", "remaining"), values, strict=True)
    }
    refusal = Throttled("429", 429, told, retry_after=60)
    provider = Provider(fails=lambda item: refusal if item == 10 else None)

    results = simulate(run(provider, 11 if headers else 300, concurrency=8))

    assert lost(results) == [results[10]]
    assert not isinstance(results[10], ProviderUnavailable)
    assert provider.times(200)[-1] < 200
    assert ("larger than the whole quota" in str(results[10])) == bool(headers)


class _DailyQuota:
    def __init__(self, used):
        self.used = used

    def take(self, tokens):
        self.used += 1
        told = {"limit": 1000, "remaining": max(1000 - self.used, 0), "reset": self.used * 86.4}
        return self.used <= 1000, {f"x-ratelimit-{k}-requests": str(v) for k, v in told.items()}


@pytest.mark.parametrize("patience", [0, 900])
@pytest.mark.parametrize("concurrency", [8, 100])
def test_a_daily_quota_is_spent_to_its_end_and_then_stops_the_run(concurrency, patience):
    provider = Provider(_DailyQuota(used=850))
    results = simulate(run(provider, 200, concurrency=concurrency, patience=patience))
    assert [type(each) for each in lost(results)] == [ProviderUnavailable] * 50
    assert not provider.times(429)


def test_one_small_request_that_fits_in_a_spent_window_does_not_slow_the_next():
    class WithALeftover(Quota):
        leftover = True

        def take(self, tokens):
            if self.leftover and now() > 85:
                self.leftover = False
                return True, {}
            return super().take(tokens)

    provider = Provider(WithALeftover("requests", 200, "window", headers=False))
    simulate(run(provider, 560))
    assert 120 / provider.times(200)[-1] >= 0.92
