"""The quotas that providers report in their response headers, and how long each says to wait."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

_HEADERS = {
    "requests": ("x-ratelimit-{}-requests", "anthropic-ratelimit-requests-{}"),
    "reserved tokens": ("x-ratelimit-{}-tokens",),
    "tokens": ("anthropic-ratelimit-tokens-{}",),
    "input tokens": ("anthropic-ratelimit-input-tokens-{}",),
    "output tokens": ("anthropic-ratelimit-output-tokens-{}",),
}
"""By what they count. OpenAI reserves the greater of `max_tokens` and its estimate."""

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|h|m|s)")
_RESERVE = 0.01
"""The share of a refilling quota that is left unused, for errors in our estimates."""


class QuotaReport(NamedTuple):
    unit: str
    limit: float
    remaining: float
    reset: float
    """Seconds until all of the limit is available again."""


def parse(headers: Mapping[str, str]) -> Iterator[QuotaReport]:
    """Headers that are absent or make no sense, such as Azure's -1, are passed over."""
    for unit, patterns in _HEADERS.items():
        for name in patterns:
            if name.format("remaining") in headers:
                with suppress(KeyError, ValueError, TypeError):
                    limit, left = (float(headers[name.format(n)]) for n in ("limit", "remaining"))
                    reset = _seconds(headers.get(name.format("reset"), "60"))
                    if 0 < limit < math.inf and 0 <= left <= limit and 0 <= reset < math.inf:
                        yield QuotaReport(unit, limit, left, reset)


def _seconds(text: str) -> float:
    """From a number, a duration such as `6m0s`, or an RFC 3339 time."""
    if "T" in text:
        return max((datetime.fromisoformat(text) - datetime.now(UTC)).total_seconds(), 0)
    parts = _DURATION.findall(text)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else float(text)


@dataclass(frozen=True)
class Quota:
    """A report, with what we had sent up to the request that got it."""

    report: QuotaReport
    number: int
    spent: float
    sent_at: float
    reset_at: float
    refills: bool
    """Whether it comes back continuously, as a token bucket does, and not all at once."""

    @staticmethod
    def could_refill(report: QuotaReport) -> bool:
        """A bucket of one minute's limit is full again soon after little has been used."""
        to_refill = 60 * (report.limit - report.remaining + 1) / report.limit
        return report.reset <= 1.25 * to_refill + 1

    def has_room(self, cost: float, spent: float, workers: int) -> bool:
        """Whether a request fits, if the report and our estimates are taken at their word."""
        return (spent - self.spent) * workers + cost <= self.report.remaining

    def wait(self, cost: float, spent: float, now: float, workers: int) -> float:
        """Seconds until a request of this cost fits, if no newer report comes first."""
        since, rate = spent - self.spent, self.report.limit / 60 / workers
        # Costs are estimates and others may share the key, so a report is trusted only for half
        # of what it leaves. The replies to that half bring newer reports.
        usable = self.report.remaining / (2 * workers if since else 1)
        if self.refills:
            shortfall = since + cost + _RESERVE * self.report.limit - usable
            return self.sent_at + shortfall / rate - now if shortfall > 0 else 0
        if since + cost <= usable:
            return 0
        return self.reset_at + max(since - usable, 0) / rate - now
