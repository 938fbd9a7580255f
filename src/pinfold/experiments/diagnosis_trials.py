"""The trials of a diagnosis, and what it looks up. `diagnosing` says what they mean."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from pinfold import hashes, tables
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine import inputs, outputs, planner
from pinfold.errors import PinfoldError
from pinfold.experiments.trials import Trial, TrialRunner, concurrently
from pinfold.history import compare
from pinfold.records.encoding import now
from pinfold.records.experiments import Eval, Tried
from pinfold.stats.paired import Blame
from pinfold.store import evidence, runs

MOST_PAIRS = 48
ROUND = 8
_STARTS = 4
"""Of two equal bundles, one fails all of these as the other passes all in under 0.4% of tries."""
_RUNS_SEARCHED = 50


@dataclass(frozen=True)
class Miss:
    reason: str
    rules: frozenset[str] = frozenset()
    """Those that rejected the item, as `step.rule`. An errored item has none."""
    outage: bool = False


@dataclass
class Side:
    """The fresh trials of one bundle."""

    bundle: Bundle
    misses: list[Miss | None] = field(default_factory=list)
    """One for each trial: None where it passed."""

    def add(self, trial: Trial, item: str) -> None:
        violations = trial.results.get(item, {}).get("violations", ())
        rules = frozenset(f"{each['step']}.{each['rule']}" for each in violations)
        outage = item in trial.failures and trial.failures[item].kind == "service"
        self.misses.append(
            None if trial.accepted(item) else Miss(trial.why_not(item), rules, outage)
        )

    @property
    def passed(self) -> list[bool]:
        return [miss is None for miss in self.misses]

    @property
    def rate(self) -> float:
        return sum(self.passed) / max(len(self.misses), 1)

    @property
    def error_rate(self) -> float:
        return sum(not miss.rules for miss in self.misses if miss) / max(len(self.misses), 1)

    @property
    def outage_rate(self) -> float:
        return sum(miss.outage for miss in self.misses if miss) / max(len(self.misses), 1)

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(miss.reason for miss in self.misses if miss))

    @property
    def tried(self) -> Tried:
        return Tried(trials=len(self.misses), passed=sum(self.passed), reasons=self.reasons[:5])


class Inquiry:
    """Into one run. `same` is its own bundle, and `good` the last known-good one."""

    def __init__(
        self, bench: TrialRunner, run: runs.Run, same: Side, good: Side | None = None
    ) -> None:
        self.run, self.same, self.good = run, same, good
        self.control = Side(same.bundle)
        self._bench, self._names = bench, itertools.count()
        self._settings = planner.merge_settings(run.start.settings, {})

    @cached_property
    def failed(self) -> list[tables.Row]:
        """A sample of the items that the run did not accept."""
        if not self.run.plan.input.read:
            return []
        return self._sample(self._rows(self.run, accepted=False), MOST_PAIRS)

    def try_starting(self) -> None:
        """With no item to try, try what comes before the first."""
        for _ in range(_STARTS):
            self._on_both(self._start)

    def try_failed(self) -> Blame:
        """Fresh pairs only: the run's own failures chose these items, so they are no evidence."""
        blame, items = Blame(), itertools.cycle(self.failed)
        while not (blame.worse or blame.hopeless(MOST_PAIRS - blame.pairs)):
            self._on_both(partial(self._try, rows=list(itertools.islice(items, ROUND))))
            if self.good is None:
                break
            for pair in zip(self.same.passed[-ROUND:], self.good.passed[-ROUND:], strict=True):
                blame.add(*pair)
            if len({*self.same.passed, *self.good.passed}) == 1:
                break
        return blame

    def try_controls(self) -> None:
        """Items that passed before, where there are any, on the run's own bundle."""
        passed = self._rows(self.last_success or self.run, accepted=True)
        self._try(self.control, self._sample(passed, ROUND))

    @cached_property
    def last_success(self) -> runs.Run | None:
        """The latest earlier run with accepted items: on this bundle, or else on the good one."""
        store, flow = self._bench.store, self.run.plan.flow
        found = (
            runs.load_unless_damaged(store, run_id)
            for side in filter(None, (self.same, self.good))
            for listing in [runs.newest(store, f"bundles/{side.bundle.id}/{flow}")]
            for run_id in itertools.islice(listing, _RUNS_SEARCHED)
        )
        for run in filter(None, found):
            before = run.start.started_at < self.run.start.started_at
            if before and run.status == "succeeded" and run.end and run.end.counts.accepted:
                return run
        return None

    def has_passed_an_eval(self) -> bool:
        found = evidence.about(self._bench.store, Eval, self.run.plan.flow, self.same.bundle.id)
        return any(each.verdict == "pass" for each in found)

    def share_passed_before(self) -> float:
        """Of the failed items, how many the last success accepted, field for field."""
        if self.last_success is None:
            return 0
        failed = {hashes.digest(row.fields) for row in self.failed}
        passed = (hashes.digest(row.fields) for row in self._rows(self.last_success, accepted=True))
        return len(failed.intersection(passed)) / len(failed)

    def drift(self) -> list[str]:
        """What has changed since the last success, although nobody asked for it."""
        if (earlier := self.last_success) is None:
            return []
        bench = self._bench
        old = transfer.materialise(bench.store, earlier.plan.bundle_id, bench.scratch / "old")
        found = compare.drift(earlier, self.run, (old, self.same.bundle))
        return [f"{each.kind} {each.name}: {each.how}" for each in found if each.kind != "platform"]

    def _on_both(self, function: Callable[[Side], None]) -> None:
        """Side by side, so that a passing outage strikes both alike."""
        concurrently(function, filter(None, (self.same, self.good)), width=2)

    def _start(self, side: Side) -> None:
        plan = self.run.plan
        try:
            if not plan.input.read:
                moment, encoding = plan.scheduled_for or now(), self._settings.encoding
                self._bench.prepare(
                    side.bundle, inputs.InputSpec(plan.input.source, moment, encoding)
                )
            elif breakdown := self._trial(side, []).breakdown:
                raise breakdown
        except PinfoldError as error:
            side.misses.append(Miss(str(error)))
        else:
            side.misses.append(None)

    def _try(self, side: Side, rows: list[tables.Row]) -> None:
        """An item that comes up twice needs two runs, since a run holds each id once."""
        while rows:
            distinct = len({row.id for row in rows})
            trial = self._trial(side, rows[:distinct])
            for row in rows[:distinct]:
                side.add(trial, row.id)
            rows = rows[distinct:]

    def _trial(self, side: Side, rows: list[tables.Row]) -> Trial:
        origin = Origin(None, dirty=False)
        return self._bench.trial(str(next(self._names)), side.bundle, origin, rows, self._settings)

    def _rows(self, run: runs.Run, *, accepted: bool) -> Iterator[tables.Row]:
        """Of a run with no results, no item counts as accepted."""
        scratch = self._bench.scratch
        lines: Iterable[dict[str, Any]] = itertools.repeat({"status": None})
        if run.end and run.end.results:
            run.download_results(results := scratch / f"results-{run.id}.jsonl")
            lines = outputs.read_results(results)
        pairs = zip(inputs.stored_rows(run, scratch), lines, strict=False)
        return (row for row, line in pairs if (line["status"] == "accepted") == accepted)

    def _sample(self, rows: Iterable[tables.Row], size: int) -> list[tables.Row]:
        """Evenly from any number of rows, holding only `size` of them."""
        draw = random.Random(self.run.id).random
        return heapq.nsmallest(size, rows, key=lambda _: draw())
