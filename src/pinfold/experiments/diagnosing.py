"""`pinfold diagnose`: trying a run's failed items again, to learn what is to blame."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pinfold import hashes, progress, tables
from pinfold.bundles import copies
from pinfold.bundles.copies import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.errors import PinfoldError, UsageError
from pinfold.orchestration import bench as benches
from pinfold.orchestration import comparing, inputs, outputs, planning
from pinfold.orchestration.bench import Bench, Trial
from pinfold.recording.archive import Archive
from pinfold.records.encoding import now
from pinfold.records.experiments import Blamed, Diagnosis, Tried
from pinfold.stats.paired import Blame
from pinfold.store import evidence, runs

MOST_PAIRS = 48
_ROUND = 8
_MOSTLY = 0.5
_RUNS_SEARCHED = 50


@dataclass
class _Side:
    """The fresh trials of one bundle."""

    bundle: Bundle
    passed: list[bool] = field(default_factory=list)
    reasons: dict[str, None] = field(default_factory=dict)
    outages: int = 0
    broken_rules: list[set[str]] = field(default_factory=list)

    def add(self, trial: Trial, item: str) -> None:
        self.passed.append(trial.accepted(item))
        violations = trial.results.get(item, {}).get("violations", ())
        self.broken_rules.append({f"{each['step']}.{each['rule']}" for each in violations})
        if not trial.accepted(item):
            self.reasons[trial.why_not(item)] = None
            self.outages += item in trial.failures or trial.breakdown is not None

    @property
    def rate(self) -> float:
        return sum(self.passed) / max(len(self.passed), 1)

    @property
    def tried(self) -> Tried:
        return Tried(trials=len(self.passed), passed=sum(self.passed), reasons=[*self.reasons][:5])


def diagnose(run: runs.Run, known_good: str | None, scratch: Path) -> Diagnosis:
    if run.status == "running":
        raise UsageError(f"run {run.id} is still running; wait for it to end")
    if run.status == "succeeded" and run.end and run.end.counts.accepted == run.end.counts.total:
        raise UsageError(
            f"every item of run {run.id} was accepted, so there is nothing to diagnose"
        )
    store, plan, identity = run.folder.store, run.plan, runs.new_id()
    sides = [
        _Side(copies.materialise(store, bundle_id, scratch / bundle_id))
        for bundle_id in filter(None, (plan.bundle_id, known_good))
    ]
    progress.note(f"Diagnosing run {run.id}, in at most {MOST_PAIRS * len(sides) + _ROUND} trials")

    def work(bench: Bench) -> Diagnosis:
        inquiry = _Inquiry(bench, run, *sides)
        verdict, finding = inquiry.verdict()
        return Diagnosis(
            id=identity,
            flow=plan.flow,
            bundle_id=plan.bundle_id,
            at=now(),
            by=runs.someone(),
            usage=bench.usage,
            run_id=run.id,
            attempt=run.start.attempt,
            known_good=known_good,
            verdict=verdict,
            finding=finding,
            same=inquiry.same.tried,
            good=inquiry.good.tried if inquiry.good else Tried(),
            control=inquiry.control.tried,
            drift=inquiry.drift,
            new_rules=inquiry.new_rules() if verdict == "release" else [],
        )

    record = benches.conduct("diagnose", identity, plan.flow, store, scratch, work)
    evidence.add(store, record)
    return record


class _Inquiry:
    def __init__(self, bench: Bench, run: runs.Run, same: _Side, good: _Side | None = None) -> None:
        self.bench, self.run, self.same, self.good = bench, run, same, good
        self.control = _Side(same.bundle)
        self.settings = planning.overridden(run.start.settings, {})
        self.drift: list[str] = []
        self._names = itertools.count()

    def verdict(self) -> tuple[Blamed, str]:
        if not self.run.plan.input.read:
            return self._before_the_input()
        if beyond := self._beyond_trials():
            return "undecided", beyond
        failed = _sample(self._rows(self.run, accepted=False), MOST_PAIRS, self.run.id)
        if not failed:
            return self._before_the_input()
        if self._worse_than_known_good(failed):
            return "release", "only this bundle fails on these items"
        if self.same.rate > _MOSTLY and not (self.good and self.good.rate - self.same.rate > 0.25):
            return "transient", "the items that failed pass now"
        if self.good and self.good.rate > _MOSTLY:
            return "undecided", "this bundle did worse than the known-good one, but not surely so"
        return self._input_or_environment(failed)

    def _beyond_trials(self) -> str | None:
        """Trials are small and take no action, so some failures cannot show in them."""
        for outcome in Archive.of(self.run).outcomes() if self.run.status == "failed" else ():
            if outcome.failure and outcome.failure.kind == "stopped":
                return f"no trial can show this: {outcome.failure.message}"
        steps = self.run.end.steps if self.run.end else []
        failing = {step.kind for step in steps if step.counts.accepted < step.counts.total}
        return "only its actions failed, and trials take none" if failing == {"action"} else None

    def _before_the_input(self) -> tuple[Blamed, str]:
        """With no item to try, try what comes before the first."""
        plan = self.run.plan

        def attempt(side: _Side) -> None:
            try:
                if plan.input.read:
                    if error := self._trial(side, []).breakdown:
                        raise error
                else:
                    self.bench.prepare(side.bundle, plan.input.source, plan.scheduled_for or now())
                side.passed.append(True)
            except PinfoldError as error:
                side.passed.append(False)
                side.reasons[str(error)] = None

        for _ in range(2):
            self._on_both(attempt)
        if any(self.same.passed):
            return "transient", "the flow starts now"
        if self.good and all(self.good.passed):
            return "release", "only this bundle fails to start"
        if all(reason.startswith(inputs.UNREADABLE) for reason in self.same.reasons):
            return "input", "the input cannot be read"
        if self.good is None:
            return "undecided", "it fails to start, and there is no known-good bundle to compare"
        return "environment", "the known-good bundle fails to start too"

    def _worse_than_known_good(self, failed: list[tables.Row]) -> bool:
        """Fresh pairs only: the run's own failures chose these items, so they are no evidence."""
        blame, items = Blame(), itertools.cycle(failed)
        while len(self.same.passed) < MOST_PAIRS and not blame.worse:
            rows = list(itertools.islice(items, _ROUND))
            self._on_both(partial(self._try, rows=rows))
            if self.good is None:
                return False
            for pair in zip(self.same.passed[-_ROUND:], self.good.passed[-_ROUND:], strict=True):
                blame.add(*pair)
            alike = self.same.passed == self.good.passed and len(set(self.same.passed)) == 1
            if alike or blame.hopeless(MOST_PAIRS - blame.pairs):
                break
        return blame.worse

    def _input_or_environment(self, failed: list[tables.Row]) -> tuple[Blamed, str]:
        earlier = self._last_success()
        passed_before = self._rows(earlier or self.run, accepted=True)
        same_fields = {hashes.digest(row.fields) for row in failed}
        controls = _sample(passed_before, _ROUND, self.run.id)
        if earlier:
            old = copies.materialise(
                self.bench.store, earlier.plan.bundle_id, self.bench.scratch / "old"
            )
            found = comparing.drift(earlier, self.run, (old, self.same.bundle))
            self.drift = [
                f"{each.kind} {each.name}: {each.how}" for each in found if each.kind != "platform"
            ]
            if any(
                hashes.digest(row.fields) in same_fields
                for row in self._rows(earlier, accepted=True)
            ):
                return "environment", f"the very items that fail now passed in run {earlier.id}"
        if controls:
            self._try(self.control, controls)
            if self.control.rate > _MOSTLY:
                return "input", "these items fail again, while items that passed before still do"
            return "environment", "items that passed before fail too"
        if self.same.outages > len(self.same.passed) * _MOSTLY:
            return "environment", "the items are errored, not rejected: a service is down"
        return "undecided", "the items fail again, and none has ever passed to compare them with"

    def new_rules(self) -> list[str]:
        """The rules that the known-good bundle lacks, where they alone caused the new failures."""
        assert self.good
        added = _rules(self.same.bundle) - _rules(self.good.bundle)
        pairs = zip(self.same.broken_rules, self.same.passed, self.good.passed, strict=False)
        new_failures = [broken for broken, passed, before in pairs if before and not passed]
        if new_failures and all(broken and broken <= added for broken in new_failures):
            return sorted(set().union(*new_failures))
        return []

    def _on_both(self, function: Callable[[_Side], None]) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(function, filter(None, (self.same, self.good))))

    def _try(self, side: _Side, rows: list[tables.Row]) -> None:
        """An item that comes up twice needs two runs, since a run holds each id once."""
        while rows:
            distinct = len({row.id for row in rows})
            trial = self._trial(side, rows[:distinct])
            for row in rows[:distinct]:
                side.add(trial, row.id)
            rows = rows[distinct:]

    def _trial(self, side: _Side, rows: list[tables.Row]) -> Trial:
        origin = Origin(None, dirty=False)
        return self.bench.trial(str(next(self._names)), side.bundle, origin, rows, self.settings)

    def _rows(self, run: runs.Run, *, accepted: bool) -> Iterator[tables.Row]:
        """Of a run with no results, no item counts as accepted."""
        rows, scratch = inputs.stored_rows(run, self.bench.scratch), self.bench.scratch
        lines: Iterable[dict[str, Any]] = itertools.repeat({"status": None})
        if run.end and run.end.results:
            run.download_results(scratch / f"results-{run.id}.jsonl")
            lines = outputs.lines(scratch / f"results-{run.id}.jsonl")
        pairs = zip(rows, lines, strict=False)
        return (row for row, line in pairs if (line["status"] == "accepted") == accepted)

    def _last_success(self) -> runs.Run | None:
        """The latest run before this one that succeeded with some items, on either bundle."""
        store, flow = self.bench.store, self.run.plan.flow
        found = (
            runs.load_if_whole(store, run_id)
            for side in filter(None, (self.same, self.good))
            for listing in [runs.newest(store, f"bundles/{side.bundle.id}/{flow}")]
            for run_id in itertools.islice(listing, _RUNS_SEARCHED)
        )
        for run in filter(None, found):
            before = run.start.started_at < self.run.start.started_at
            if before and run.status == "succeeded" and run.end and run.end.counts.accepted:
                return run
        return None


def _sample(rows: Iterable[tables.Row], size: int, seed: str) -> list[tables.Row]:
    """Evenly from any number of rows, holding only `size` of them."""
    draw = random.Random(seed).random
    return heapq.nsmallest(size, rows, key=lambda _: draw())


def _rules(bundle: Bundle) -> set[str]:
    found = set()
    for agent in bundle.catalog.agents:
        policy = bundle.catalog.policy_of(agent)
        on_tools = (name for rules in policy.tool_rules.values() for name in rules)
        found |= {f"{agent}.{name}" for name in (*policy.rules, *policy.checks, *on_tools)}
    return found
