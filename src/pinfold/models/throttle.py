"""The throttle: when the next request to one model at one endpoint may be sent."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pinfold.models import quotas
from pinfold.models.quotas import Quota
from pinfold.records.recording import Reply

now, sleep = time.monotonic, asyncio.sleep
jitter = random.Random().uniform

_POLL_SECONDS = 0.1
_FIRST_BURST, _DOUBLING_SECONDS = 8, 0.5
"""Until the first reply brings its headers, requests start in a burst that doubles."""
_CAUTIOUS_INTERVAL = 1.0
"""Between requests for the last of a quota, so that each has a recent report to go by."""
_MIN_INTERVAL, _MAX_INTERVAL = 0.005, 3.0
_SLOWER, _FASTER, _FASTEST = 1.5, 0.01, 0.3


class Pace:
    """Even spacing at a rate that the user has set, in units a minute."""

    def __init__(self, per_minute: float | None, workers: int = 1) -> None:
        self._seconds_each = 60 * workers / per_minute if per_minute else 0
        self.next_at = 0.0

    def spend(self, units: float) -> None:
        # Counting from when it was due keeps the sleeps' small delays from adding up.
        start = self.next_at if now() - self.next_at < 0.02 else now()
        self.next_at = start + units * self._seconds_each

    def correct(self, units: float) -> None:
        self.next_at += units * self._seconds_each


@dataclass(frozen=True)
class UserLimits:
    """`rate_limit` and `token_limit`, which all the models at an endpoint share."""

    requests: Pace
    tokens: Pace


@dataclass(frozen=True)
class RequestSize:
    characters: int
    max_tokens: int = 0


@dataclass(frozen=True)
class Ticket:
    """One request that the throttle has let through."""

    number: int
    sent_at: float
    size: RequestSize
    cost: Mapping[str, float]
    spent: Mapping[str, float]
    """The costs of all requests up to this one."""
    limits: UserLimits


class Throttle:
    """Obeys the user's limits, the quotas in headers and `Retry-After`, and adapts to refusals.

    With no headers it finds the limit: each refusal widens the interval between requests, and
    each success narrows it, slowly at first and then ever faster.
    """

    def __init__(self) -> None:
        self.workers = 1
        self.waiting_for = ""
        self._queue = asyncio.Lock()
        self._sent, self._spent = 0, Counter[str]()
        self._quotas: dict[str, Quota] = {}
        self._first_sent_at: float | None = None
        self._replied = self._held_up = False
        self._interval = self._last_sent_at = self._not_before = self._slowed_at = 0.0
        self._spacing, self._interval_at_first_refusal = 1.0, 0.0
        self._slowed_after = self._refusals = self._successes = 0
        self._tokens_per_character, self._output_tokens = 0.25, 100.0
        self._measured = 0

    async def admit(
        self, size: RequestSize, limits: UserLimits, go_on: Callable[[float], bool]
    ) -> Ticket | None:
        """Wait for a turn. `go_on` is told the provider's own wait, and may cancel the request."""
        # A lock passes on once in each turn of the event loop, so a queue for it, once formed,
        # would last. While nobody is held up, a request that may go does not join it.
        if not self._held_up:
            cost = self._estimate(size)
            if max(self._providers_wait(cost), self._own_wait(limits))[0] <= 0:
                return self._issue(size, cost, limits) if go_on(0) else None
        # First come, first served: else one item could lose every race.
        async with self._queue:
            try:
                while True:
                    cost = self._estimate(size)
                    imposed, reason = self._providers_wait(cost)
                    if not go_on(imposed):
                        return None
                    wait, self.waiting_for = max((imposed, reason), self._own_wait(limits))
                    if wait <= 0:
                        return self._issue(size, cost, limits)
                    self._held_up = True
                    await sleep(min(wait, _POLL_SECONDS))
            finally:
                self.waiting_for, self._held_up = "", False

    def succeeded(self, ticket: Ticket, reply: Reply, headers: Mapping[str, str]) -> None:
        self.read_headers(ticket, headers)
        if reply.input_tokens:
            self._measured += 1
            weight = max(1 / self._measured, 0.05)
            ratio = reply.input_tokens / max(ticket.size.characters, 1)
            self._tokens_per_character += weight * (ratio - self._tokens_per_character)
            self._output_tokens += weight * (reply.output_tokens - self._output_tokens)
            used = reply.input_tokens + reply.output_tokens
            ticket.limits.tokens.correct(used - ticket.cost["tokens"])
        if self._interval and ticket.number > self._slowed_after:
            if self._refusals:
                # A long run of refusals may have been the rest of a window, and not our pace.
                self._interval = math.sqrt(self._interval * self._interval_at_first_refusal)
            self._successes, self._refusals = self._successes + max(self._refusals, 1), 0
            # At a slow pace successes are rare, so seconds with no refusal count too.
            calm = max(self._successes, now() - self._slowed_at)
            self._interval *= 1 - min(_FASTER * calm, _FASTEST)
            if self._interval < _MIN_INTERVAL / 2:
                self._interval = 0

    def throttled(self, ticket: Ticket, retry_after: float | None) -> None:
        ticket.limits.tokens.correct(-ticket.cost["tokens"])
        if retry_after:
            self._not_before = max(self._not_before, now() + retry_after + jitter(0, 0.1))
        if ticket.number > self._slowed_after:  # Those sent together count as one refusal.
            self._interval = min(max(self._interval * _SLOWER, _MIN_INTERVAL), _MAX_INTERVAL)
            if not self._refusals:
                # One small request may fit in what is left of a window, which says little.
                lone = self._sent - self._slowed_after < 5
                earlier = (lone and self._interval_at_first_refusal) or self._interval
                self._interval_at_first_refusal = math.sqrt(earlier * self._interval)
            self._slowed_after, self._slowed_at, self._successes = self._sent, now(), 0
            self._refusals += 1

    def exceeds_a_whole_quota(self, ticket: Ticket) -> bool:
        return any(ticket.cost[unit] > each.report.limit for unit, each in self._quotas.items())

    def read_headers(self, ticket: Ticket, headers: Mapping[str, str]) -> None:
        self._replied = True
        for report in quotas.parse(headers):
            old = self._quotas.get(report.unit)
            refills = Quota.could_refill(report) and (old is None or old.refills)
            if old and old.number > ticket.number:
                self._quotas[report.unit] = replace(old, refills=refills)
            else:
                # The provider may count `reset` from the request's arrival, or from its reply.
                reset_at = min(now(), ticket.sent_at + 2) + report.reset
                self._quotas[report.unit] = Quota(
                    report,
                    ticket.number,
                    ticket.spent[report.unit],
                    ticket.sent_at,
                    reset_at,
                    refills,
                )

    def _estimate(self, size: RequestSize) -> dict[str, float]:
        sent, returned = size.characters * self._tokens_per_character, self._output_tokens
        return {
            "requests": 1,
            "input tokens": sent,
            "output tokens": returned,
            "tokens": sent + returned,
            "reserved tokens": max(sent + returned, size.max_tokens),
        }

    def _providers_wait(self, cost: Mapping[str, float]) -> tuple[float, str]:
        moment = now()
        waits = [(self._not_before - moment, "its Retry-After")]
        for unit, quota in self._quotas.items():
            wait = quota.wait(cost[unit], self._spent[unit], moment, self.workers)
            if quota.has_room(cost[unit], self._spent[unit], self.workers):
                wait = min(wait, self._last_sent_at + _CAUTIOUS_INTERVAL - moment)
            waits.append((wait, f"its quota of {unit.removeprefix('reserved ')}"))
        return max(waits)

    def _own_wait(self, limits: UserLimits) -> tuple[float, str]:
        times = [
            (self._last_sent_at + self._interval * self._spacing, "its rate limit"),
            (limits.requests.next_at, "rate_limit"),
            (limits.tokens.next_at, "token_limit"),
        ]
        if not self._replied and self._first_sent_at is not None and self._sent >= _FIRST_BURST:
            doublings = math.log2((self._sent + 1) / _FIRST_BURST)
            times.append((self._first_sent_at + doublings * _DOUBLING_SECONDS, ""))
        moment, reason = max(times)
        return moment - now(), reason

    def _issue(self, size: RequestSize, cost: Mapping[str, float], limits: UserLimits) -> Ticket:
        self._sent += 1
        self._spent.update(cost)
        self._last_sent_at, self._spacing = now(), jitter(0.8, 1.2)
        if self._first_sent_at is None:
            self._first_sent_at = self._last_sent_at
        limits.requests.spend(1)
        limits.tokens.spend(cost["tokens"])
        return Ticket(self._sent, self._last_sent_at, size, cost, dict(self._spent), limits)
