"""The retry policy: what one model call does about throttling, errors, an outage and a fallback.

No SDK's own retries are used, since they would multiply with these.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Protocol

from pinfold.errors import ServiceError
from pinfold.log import logger
from pinfold.models import throttle
from pinfold.models.circuit_breaker import CircuitBreaker
from pinfold.models.errors import (
    ProviderError,
    ProviderUnavailable,
    QuotaSpent,
    Throttled,
    TransientError,
)
from pinfold.models.messages import Response
from pinfold.models.throttle import RequestSize, Throttle, Ticket, UserLimits
from pinfold.records.recording import Reply
from pinfold.specs import Pointer, RunSettings

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
_MAX_RETRY_AFTER = 120.0
"""With no patience, a provider that asks for a longer wait is taken to be down."""
_FAIL_FAST_AFTER = 20
"""After this many calls in a row have failed for good, each gets one try until one succeeds."""
_OVERTAKEN_TO_WAIT_ALONE = 2
_SECOND_OPINION_SECONDS = 60.0


class Clock(Protocol):
    """An item's time limit, which waiting for a provider does not count against."""

    seconds: float | None

    @property
    def expired(self) -> bool: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def refund(self, seconds: float) -> None: ...


@dataclass
class ModelState:
    """What this process has learnt of one model at one endpoint, over all its runs."""

    throttle: Throttle = field(default_factory=Throttle)
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    failed_calls: int = 0


@dataclass
class Route:
    """One run's way to a pointer's model."""

    pointer: Pointer
    state: ModelState
    limits: UserLimits
    given_up: str = ""
    """Why the run sends it nothing more."""
    doubted_at: float = -math.inf
    """When the calls that were waiting for it were failed, in case they were the cause."""
    warned: bool = False


class ModelCall:
    """One call, over all its tries. `routes` are by pointer name: its own, then its fallbacks."""

    def __init__(
        self,
        routes: Sequence[tuple[str | None, Route]],
        size: RequestSize,
        settings: RunSettings,
        clock: Clock,
    ) -> None:
        self._routes, self._size, self._settings, self._clock = list(routes), size, settings, clock
        self._began = throttle.now()
        self._first_ticket: dict[int, int] = {}
        self._tries, self._failed_seconds = 0, 0.0
        self._last_refused = self._overtaken = self._lone_waits = 0

    async def run(self, send: Callable[[Pointer, float], Awaitable[Response]]) -> Reply:
        """`send` makes one request to a pointer's model, within a timeout in seconds."""
        while True:
            with self._clock.paused():
                fallback, route, ticket = await self._next_turn()
            state = route.state
            try:
                with self._probe(route) if state.breaker.outage else self._try(route, ticket):
                    reply, headers = await send(route.pointer, self._settings.timeout)
            except ProviderError as error:
                state.throttle.read_headers(ticket, error.headers)
                backoff = self._failed(route, ticket, error)
                with self._clock.paused():
                    await throttle.sleep(backoff)
                continue
            state.throttle.succeeded(ticket, reply, headers)
            state.failed_calls = 0
            self._answered(route, ticket)
            return reply.model_copy(update={"fallback": fallback}) if fallback else reply

    @contextmanager
    def _try(self, route: Route, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            # Else a provider that hangs would go unnoticed under a limit shorter than `timeout`.
            waited = throttle.now() - ticket.sent_at
            if self._clock.expired and waited > (self._clock.seconds or 0) / 2:
                error = TransientError(f"{route.pointer.name} did not answer in time")
                self._tell_breaker(route, ticket, error, last_try=True)
            raise
        finally:
            self._failed_seconds += throttle.now() - ticket.sent_at

    @contextmanager
    def _probe(self, route: Route) -> Iterator[None]:
        """A probe is part of the wait. It takes a slot from a fallback, so there it goes alone."""
        began, rationed = throttle.now(), self._has_fallback(route)
        if rationed:
            route.state.breaker.postpone_probe(self._settings.timeout)
        try:
            with self._clock.paused():
                yield
        finally:
            if rationed:
                route.state.breaker.postpone_probe(throttle.now() - began)

    async def _next_turn(self) -> tuple[str | None, Route, Ticket]:
        while True:
            if all(route.given_up for _, route in self._routes):
                raise ProviderUnavailable("; ".join(route.given_up for _, route in self._routes))
            for fallback, route in self._routes:
                if ticket := await self._admit(route):
                    return fallback, route, ticket
            await throttle.sleep(throttle.jitter(0.1, 0.4))

    async def _admit(self, route: Route) -> Ticket | None:
        breaker, probing = route.state.breaker, False
        if breaker.outage and self._is_paused(route):
            self._refund()
            self._check_outage(route, breaker.outage)
            if not (probing := breaker.claim_probe(route.state.throttle.workers)):
                return None

        def go_on(wait: float) -> bool:
            if wait > 0 and probing and self._has_fallback(route):
                return False
            if wait > 0:
                self._check_patience(route, wait, f"asks for a wait of {wait:,.0f} s")
            return not route.given_up and (probing or not self._is_paused(route))

        return await route.state.throttle.admit(self._size, route.limits, go_on)

    def _has_fallback(self, route: Route) -> bool:
        later = dropwhile(lambda each: each is not route, (each for _, each in self._routes))
        return any(each is not route and not each.given_up for each in later)

    def _is_paused(self, route: Route) -> bool:
        """A provider that never answered is likely misconfigured, and a local one stays down."""
        breaker = route.state.breaker
        may_return = breaker.answered and route.pointer.provider != "local"
        patient = self._settings.patience and may_return
        return bool(breaker.outage and (patient or self._has_fallback(route)))

    def _waited(self) -> float:
        """While a fallback answers, the run is not waiting."""
        answers = (each.state.breaker.succeeded_at for _, each in self._routes)
        return throttle.now() - max(self._began, *answers)

    def _check_outage(self, route: Route, error: TransientError) -> None:
        """Where the waiting items may be the cause, they fail, and later ones get a short try."""
        patience, problem = self._settings.patience, f"has been down ({error})"
        if error.is_about_the_provider or not patience:
            return self._check_patience(route, 0, problem)
        doubted = route.doubted_at >= route.state.breaker.down_since
        if not doubted and self._waited() > patience:
            route.doubted_at, doubted = throttle.now(), True
        if doubted and self._began < route.doubted_at and not self._has_fallback(route):
            raise ServiceError(f"{error} (for more than the run's patience of {patience:g} s)")
        if doubted and self._waited() > min(patience, _SECOND_OPINION_SECONDS):
            hint = " (if the next items cause this, give --patience 0)"
            return self._check_patience(route, math.inf, problem, hint)
        return None

    def _check_patience(self, route: Route, wait: float, problem: str, hint: str = "") -> None:
        patience = self._settings.patience
        beyond = self._waited() + wait > patience if patience else wait > _MAX_RETRY_AFTER
        if beyond and not route.given_up:
            route.given_up = (
                f"{route.pointer.name} {problem}, which is beyond the run's patience of "
                f"{patience:g} s{hint}"
            )

    def _failed(self, route: Route, ticket: Ticket, error: ProviderError) -> float:
        """The backoff in seconds before the next try. Raises where there is to be none."""
        state, asked = route.state, error.retry_after
        if isinstance(error, QuotaSpent):
            route.given_up = f"the quota is spent: {error}"
            return 0
        if not isinstance(error, Throttled | TransientError):
            return self._refused_for_good(route, error)
        if asked and asked > _MAX_RETRY_AFTER and not self._can_wait(route, error):
            raise ServiceError(f"{error} (it asks for a wait of {asked:,.0f} s)")
        if isinstance(error, Throttled) and self._settings.patience:
            return self._throttled(route, ticket, error)
        if isinstance(error, Throttled) or asked:
            state.throttle.throttled(ticket, asked)
        retries = 0 if state.failed_calls >= _FAIL_FAST_AFTER else self._settings.retries
        self._tries += 1
        if isinstance(error, TransientError):
            self._tell_breaker(route, ticket, error, last_try=self._tries > retries)
            if self._is_paused(route):
                self._tries = 0
                return 0
        if self._tries <= retries:
            return 0 if asked is not None else _backoff(self._tries)
        state.failed_calls += 1
        self._routes = [each for each in self._routes if each[1] is not route]
        if not self._routes:
            raise ServiceError(f"{error} (tried {self._tries} times)" if retries else str(error))
        self._tries = 0
        return 0

    def _refused_for_good(self, route: Route, error: ProviderError) -> float:
        """A fallback that cannot serve the request leaves it to wait for the others."""
        others = [each for each in self._routes if each[1] is not route]
        if not others or any(each is route and name is None for name, each in self._routes):
            raise error
        if not route.warned:
            route.warned = True
            logger.warning(f"the fallback failed ({error}); such requests wait for the others")
        self._routes = others
        return 0

    def _throttled(self, route: Route, ticket: Ticket, error: Throttled) -> float:
        """A request that is refused while later ones succeed waits alone, and holds none back."""
        state, patience = route.state, self._settings.patience
        self._refund()
        if self._last_refused and state.throttle.exceeds_a_whole_quota(ticket):
            raise ServiceError(f"{error} (the request is larger than the whole quota)")
        self._overtaken += 0 < self._last_refused < state.breaker.last_success
        self._last_refused = ticket.number
        if self._overtaken < _OVERTAKEN_TO_WAIT_ALONE:
            state.throttle.throttled(ticket, error.retry_after)
            self._check_patience(route, 0, f"has been throttling ({error})")
            return 0
        if throttle.now() + (error.retry_after or 0) - self._began > patience:
            raise ServiceError(f"{error} (for more than the run's patience of {patience:g} s)")
        self._lone_waits += 1
        return error.retry_after or _backoff(self._lone_waits)

    def _can_wait(self, route: Route, error: ProviderError) -> bool:
        known = isinstance(error, Throttled) or route.state.breaker.answered
        return bool(self._settings.patience and known)

    def _tell_breaker(
        self, route: Route, ticket: Ticket, error: TransientError, *, last_try: bool
    ) -> None:
        first = self._first_ticket.setdefault(id(route), ticket.number)
        was_paused, concurrency = self._is_paused(route), self._settings.concurrency
        route.state.breaker.failed(
            error, ticket.number, first, last_try=last_try, concurrency=concurrency
        )
        if self._is_paused(route) and not was_paused:
            others = [name for name, each in self._routes if name and each is not route]
            plan = f"waiting up to {self._settings.patience:g} s for it"
            plan = f"using the fallback {others[0]} meanwhile" if others else plan
            logger.warning(f"{route.pointer.name} is down ({error}); {plan}")

    def _answered(self, route: Route, ticket: Ticket) -> None:
        breaker, was_paused = route.state.breaker, self._is_paused(route)
        breaker.succeeded(ticket.number)
        if was_paused and not breaker.outage:
            seconds = throttle.now() - breaker.down_since
            logger.warning(f"{route.pointer.name} answers again, after {seconds:,.0f} s")

    def _refund(self) -> None:
        """The tries that met an outage or throttling were part of the wait."""
        self._clock.refund(self._failed_seconds)
        self._failed_seconds = 0


def _backoff(tries: int) -> float:
    longest = min(_FIRST_BACKOFF * 2 ** min(tries - 1, 10), _MAX_BACKOFF)
    return throttle.jitter(longest / 2, longest)
