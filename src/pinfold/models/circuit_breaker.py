"""Telling an outage from requests that fail on their own, and probing until it is over."""

from itertools import count, takewhile

from pinfold.models import throttle
from pinfold.models.errors import TransientError, Unreachable

_FAILURES_IN_A_ROW = 8
_DISTINCT_REQUESTS = 3
_FIRST_PROBE, _SLOWEST_PROBE = 1.0, 8.0


class CircuitBreaker:
    """Requests are known by the numbers of their tickets, which are in the order of sending."""

    def __init__(self) -> None:
        self.answered = False
        self.outage: TransientError | None = None
        """The latest failure, while the provider is down."""
        self.down_since = self.succeeded_at = 0.0
        self.last_success = self._opened_after = 0
        self._failures: dict[int, int] = {}
        """Of each failed ticket since the last success, the first ticket of the same request."""
        self._next_probe, self._probe_interval = 0.0, _FIRST_PROBE

    def succeeded(self, number: int) -> None:
        self.answered, self.succeeded_at = True, throttle.now()
        self.last_success = max(self.last_success, number)
        self._failures = {n: first for n, first in self._failures.items() if n > number}
        if number > self._opened_after:  # A reply from before the outage does not end it.
            self.outage = None

    def failed(
        self, error: TransientError, number: int, first: int, *, last_try: bool, concurrency: int
    ) -> None:
        """`first` is the number of this request's first try."""
        if number < self.last_success:
            return
        self._failures[number] = first
        if self.outage:
            self.outage = error
        elif self._is_outage(error, number, last_try, concurrency):
            self.outage, self.down_since, self._opened_after = error, throttle.now(), number
            self._next_probe, self._probe_interval = self.down_since + _FIRST_PROBE, _FIRST_PROBE

    def _is_outage(
        self, error: TransientError, number: int, last_try: bool, concurrency: int
    ) -> bool:
        in_a_row = list(takewhile(self._failures.__contains__, count(number, -1)))
        if len(in_a_row) < _FAILURES_IN_A_ROW and not last_try:
            return False
        if isinstance(error, Unreachable):
            return True
        # A request that was failing while a later one succeeded is at fault itself.
        blameless = {self._failures[n] for n in in_a_row if self._failures[n] > self.last_success}
        alone_will_do = error.is_about_the_provider and concurrency < _DISTINCT_REQUESTS
        return len(blameless) >= (1 if alone_will_do else _DISTINCT_REQUESTS)

    def claim_probe(self, workers: int) -> bool:
        """Whether the caller's request is the one to send now, to see if the outage is over."""
        if throttle.now() < self._next_probe:
            return False
        self._next_probe = throttle.now() + self._probe_interval * workers * throttle.jitter(1, 1.2)
        self._probe_interval = min(self._probe_interval * 1.5, max(_SLOWEST_PROBE / workers, 1))
        return True

    def postpone_probe(self, seconds: float) -> None:
        self._next_probe = throttle.now() + max(seconds, self._probe_interval)
