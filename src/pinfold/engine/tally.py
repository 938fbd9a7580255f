"""Counting a step's outcomes, and deciding from them whether the run failed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pinfold.errors import PinfoldError, ServiceError
from pinfold.records.recording import Failure, Outcome, Usage
from pinfold.records.runs import ActionCounts, Counts, StepSummary


class RunFailure(NamedTuple):
    reason: str
    exit_status: int
    cut_short: bool = False


class StepTally:
    """One step's outcomes. The run fails if more than the share `tolerance` are not accepted."""

    def __init__(
        self,
        name: str,
        kind: Literal["agent", "action", "field"],
        tolerance: float,
        asked: str | None = None,
        rules: Iterable[str] = (),
    ) -> None:
        self.name, self._kind, self._tolerance, self._asked = name, kind, tolerance, asked
        self.counts, self.usage = Counts(), Usage()
        self._answered_by, self._catches = Counter[str](), Counter(dict.fromkeys(rules, 0))
        self._fallbacks, self._outages = Counter[str](), 0
        self.actions = defaultdict[str, ActionCounts](ActionCounts)
        self._first_error: Failure | None = None
        self._first_stop: Failure | None = None

    def add(self, outcome: Outcome) -> None:
        self.counts = self.counts.plus(outcome.status)
        self.usage += outcome.usage
        self._answered_by.update(outcome.answered_by)
        self._fallbacks.update(outcome.fallbacks)
        self._catches.update(outcome.catches)
        for action, effect in outcome.effects:
            self.actions[action] += ActionCounts.of(effect)
        if failure := outcome.failure:
            self._outages += failure.kind in ("service", "timeout")
            if failure.stops_the_run:
                self._first_stop = self._first_stop or failure
            else:
                self._first_error = self._first_error or failure

    @property
    def summary(self) -> StepSummary:
        return StepSummary(
            name=self.name,
            kind=self._kind,
            counts=self.counts,
            usage=self.usage,
            asked=self._asked,
            answered_by=dict(self._answered_by),
            fallbacks=dict(self._fallbacks),
            catches=dict(sorted(self._catches.items())),
            actions=dict(self.actions),
        )

    @property
    def failure(self) -> RunFailure | None:
        if stop := self._first_stop:
            kind = ServiceError if stop.kind == "service" else PinfoldError
            return RunFailure(f"{self.name}: {stop.message}", kind.exit_status)
        counts = self.counts
        failed = counts.rejected + counts.errored
        if not failed or failed / counts.total <= self._tolerance:
            return None
        reason = f"{self.name}: {failed:,} of {counts.total:,} items were not accepted"
        if self._kind == "agent":
            reason += f", and its policy allows {self._tolerance * 100:g}%"
        if error := self._first_error:
            reason += f" (first error: {error.message})"
        outage_alone = (failed - self._outages) / counts.total <= self._tolerance
        return RunFailure(reason, (ServiceError if outage_alone else PinfoldError).exit_status)
