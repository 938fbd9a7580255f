"""Counting a step's outcomes, and deciding from them whether the run failed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import JsonValue

from pinfold.bundles.output_fields import EnumeratedFields, values_at
from pinfold.engine.id_set import IdSet
from pinfold.errors import PinfoldError, ServiceError
from pinfold.items import Stop
from pinfold.records.approvals import is_denial
from pinfold.records.recording import Failure, Outcome, Usage
from pinfold.records.runs import ActionCounts, Counts, Escalation, StepKind, StepSummary

MOST_VALUES = 500
"""A field with more, such as one whose choices are order numbers, is not counted."""


class RunFailure(NamedTuple):
    reason: str
    exit_status: int
    cut_short: bool = False


class ValueTally:
    """How many outputs had each value of each enumerated field."""

    def __init__(self, fields: EnumeratedFields) -> None:
        self._declared = fields
        self._seen = {field: Counter[str]() for field in fields}

    def add(self, output: JsonValue) -> None:
        for field, seen in self._seen.items():
            if len(seen) <= MOST_VALUES:
                seen.update(values_at(output, field))

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """Only the fields that some output had, each with its declared values first."""
        return {
            field: dict.fromkeys(self._declared[field], 0) | dict(sorted(seen.items()))
            if len({*self._declared[field], *seen}) <= MOST_VALUES
            else {}
            for field, seen in self._seen.items()
            if seen
        }


class StepTally:
    """One step's outcomes. The run fails if more than the share `tolerance` are not accepted."""

    def __init__(
        self,
        name: str,
        kind: StepKind,
        tolerance: float,
        asked: str | None = None,
        rules: Iterable[str] = (),
    ) -> None:
        self.name, self.kind, self._tolerance, self._asked = name, kind, tolerance, asked
        self.counts, self.usage = Counts(), Usage()
        self._answered_by, self._catches = Counter[str](), Counter(dict.fromkeys(rules, 0))
        self._fallbacks, self._outages = Counter[str](), 0
        self.actions = defaultdict[str, ActionCounts](ActionCounts)
        self.left_out = 0
        self.beside = 0
        """Items that an earlier run did beside these, and that a restatement has left alone."""
        self.values: ValueTally | None = None
        self._escalated, self._rescued, self._escalation_usage = IdSet(), IdSet(), Usage()
        self._stopping = self._denied = 0
        self._first_error: Failure | None = None
        self._first_stop: Failure | None = None

    def add(self, outcome: Outcome) -> None:
        self.counts = self.counts.plus(outcome.status)
        self.usage += outcome.usage
        self._answered_by.update(outcome.answered_by)
        self._fallbacks.update(outcome.fallbacks)
        self._catches.update(outcome.catches)
        self._denied += is_denial(outcome.violations)
        if self.values and outcome.status == "accepted":
            self.values.add(outcome.output)
        for action, effect in outcome.effects:
            self.actions[action] += ActionCounts.of(effect)
        if failure := outcome.failure:
            self._outages += failure.kind in ("service", "timeout")
            if failure.stops_the_run:
                self._first_stop, self._stopping = self._first_stop or failure, self._stopping + 1
            else:
                self._first_error = self._first_error or failure

    def escalate(self, item: str, usage: Usage) -> None:
        """A later step has spent this on an item that this one stopped."""
        self._escalated.add(item)
        self._escalation_usage += usage

    def rescue(self, stop: Stop) -> None:
        """A later step's answer has replaced this stop. None makes up for an action or a budget."""
        failure = stop.failure
        final = self.kind == "action" or (failure and failure.kind == "stopped")
        final = final or is_denial(stop.violations)
        if not final and self._rescued.add(stop.item):
            self._outages -= bool(failure and failure.kind in ("service", "timeout"))
            self._stopping -= bool(failure and failure.stops_the_run)

    @property
    def summary(self) -> StepSummary:
        return StepSummary(
            name=self.name,
            kind=self.kind,
            counts=self.counts,
            usage=self.usage,
            asked=self._asked,
            answered_by=dict(self._answered_by),
            fallbacks=dict(self._fallbacks),
            catches=dict(sorted(self._catches.items())),
            actions=dict(self.actions),
            left_out=self.left_out,
            values=self.values.counts if self.values else None,
            escalation=Escalation(
                items=len(self._escalated), rescued=len(self._rescued), usage=self._escalation_usage
            )
            if self._escalated or self._rescued
            else None,
        )

    @property
    def failure(self) -> RunFailure | None:
        if self._stopping and (stop := self._first_stop):
            kind = ServiceError if stop.kind == "service" else PinfoldError
            return RunFailure(f"{self.name}: {stop.message}", kind.exit_status)
        counts = self.counts
        failed = counts.rejected + counts.errored - len(self._rescued) - self._denied
        if not failed or failed / (counts.total + self.beside) <= self._tolerance:
            return None
        reason = f"{self.name}: {failed:,} of {counts.total:,} items were not accepted"
        if self.kind == "agent":
            reason += f", and its policy allows {self._tolerance * 100:g}%"
        if error := self._first_error:
            reason += f" (first error: {error.message})"
        outage_alone = (failed - self._outages) / counts.total <= self._tolerance
        return RunFailure(reason, (ServiceError if outage_alone else PinfoldError).exit_status)
