"""Running an experiment's trials: one Prefect flow, and a process for each code and lock.

The experiment's own process imports no bundle's code. So its judge stays fixed whatever varies,
and a bundle that dies as it is imported takes nothing with it.
"""

import heapq
import random
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import prefect

from pinfold import cache, hashes, tables
from pinfold.bundles.builder import Inspection
from pinfold.bundles.bundle import Bundle, code_digest
from pinfold.bundles.workspace import Origin
from pinfold.engine import attempts, inputs, loader, outputs
from pinfold.engine.job import INPUT, BorrowedRecording, Job
from pinfold.environments import lockfile, mismatches, overlays
from pinfold.errors import PinfoldError, ServiceError
from pinfold.flows.pull_step import start_up
from pinfold.history import cases
from pinfold.history.cases import CaseResult, CaseRows, ResultIndex
from pinfold.history.flow_shape import shape_of_flow
from pinfold.prefect_api import internals, outages, server
from pinfold.processes.children import Child, ChildPool
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.recording import UNAVAILABLE, Failure, Unknown, Usage
from pinfold.records.runs import Plan
from pinfold.specs import RunSettings
from pinfold.stages import builds
from pinfold.store import Store, runs

A = TypeVar("A")
T = TypeVar("T")
_NO_ORIGIN = Origin(None, dirty=True)


@dataclass(frozen=True)
class Trial:
    """A small run with actions off."""

    run_id: str
    results: ResultIndex = field(default_factory=ResultIndex)
    failures: dict[str, Failure] = field(default_factory=dict)
    """By input row, the error of it or of a part or group of it, unless a merge made up for it.

    Bad input, such as an unreadable file, is not here: it is a result like any other.
    """
    fatal: PinfoldError | None = None
    """The error that left the run with no results."""
    usage: Usage = field(default_factory=Usage)
    steps: tuple[str, ...] = ()

    def failure(self, case: CaseRows) -> Failure | None:
        return next((self.failures[row.id] for row in case.rows if row.id in self.failures), None)


class TrialResults(ResultIndex):
    """A trial's results, with what their scoring may need: its recording, and its runner."""

    def __init__(
        self, runner: "TrialRunner", run: runs.Run, settings: RunSettings, path: Path
    ) -> None:
        super().__init__(outputs.read_results(path), run.end.grouped_by if run.end else ())
        self.runner, self.run, self.settings = runner, run, settings

    def of(self, case: CaseRows) -> "TrialCaseResult":
        return TrialCaseResult(case, super().of(case).lines, self)

    @cached_property
    def tree(self) -> ItemTree:
        return ItemTree(Recording.of(self.run))


@dataclass(frozen=True)
class TrialCaseResult(CaseResult):
    trial: TrialResults


class TrialRunner:
    """Runs the trials of one experiment, in child processes. It is thread-safe."""

    def __init__(self, store: Store, experiment: str, flow: str, scratch: Path) -> None:
        self.store, self.experiment, self.flow, self.scratch = store, experiment, flow, scratch
        with internals.portable_context():
            self._context = internals.dump_context()
        self._children = ChildPool()
        self._overlays: dict[str, Path | None] = {}
        self._building = threading.Lock()
        self._usage: dict[str, Usage] = {}
        self._bounds: dict[tuple[str, int], tuple[float, Unknown | None]] = {}
        self._out_of_patience = False

    @property
    def usage(self) -> Usage:
        """The usage of all the trials so far. One that was resumed counts once."""
        return sum(self._usage.copy().values(), Usage())

    def budgeted_cost(self) -> tuple[float, Unknown | None]:
        """What a budget counts for the trials so far, and why that is not all, if it is not."""
        total, uncounted = 0.0, None
        for run_id, usage in self._usage.copy().items():
            cost, unknown = usage.least_cost, None
            if usage.cost is None:
                cost, unknown = self._bounded_cost(run_id, usage.model_calls)
            total, uncounted = total + cost, uncounted or unknown
        return total, uncounted

    def _bounded_cost(self, run_id: str, calls: int) -> tuple[float, Unknown | None]:
        if (run_id, calls) not in self._bounds:
            recording = Recording.so_far(runs.RunFolder(self.store, run_id))
            replies = [reply for _, reply in recording.replies()]
            unbounded = (each.unknown_or_unpriced for each in replies if each.budgeted_cost is None)
            cost = sum(each.budgeted_cost or 0.0 for each in replies)
            self._bounds[run_id, calls] = cost, next(filter(None, unbounded), None)
        return self._bounds[run_id, calls]

    def inspect(self, bundle: Bundle) -> Inspection:
        """Check a varied bundle as the `bundle` stage would. Raises what that would."""
        return self.call(bundle, _inspect_in_child, bundle)

    def prepare(self, bundle: Bundle, spec: inputs.InputSpec) -> None:
        """Do all that a scheduled run does before its first item. Raises what that would."""
        target = self.scratch / f"prepared-{runs.new_id()}" / INPUT
        self.call(bundle, start_up, self.store.address, bundle, self.flow, spec, target)

    def trial(
        self,
        name: str,
        bundle: Bundle,
        origin: Origin,
        rows: Sequence[tables.Row],
        settings: RunSettings,
        *,
        borrows: BorrowedRecording | None = None,
        retry: bool = False,
        from_run: str | None = None,
    ) -> Trial:
        """Run a trial, or reuse the finished one of this name. `retry` reruns its errors.

        `from_run` is a run whose results the rows are, so that an erasure follows them here.
        """
        run_id = self.trial_id(name, bundle)
        folder, scratch = runs.RunFolder(self.store, run_id), self.scratch / "trials" / run_id
        snapshot = inputs.snapshot("cases", rows, scratch / INPUT)
        # A trial that was cut short has no results, and is run again.
        if retry or not ((end := folder.end(folder.attempts())) and end.results):
            plan = Plan(
                run_id=run_id,
                flow=self.flow,
                bundle_id=bundle.id,
                commit=origin.commit,
                dirty=origin.dirty,
                input=snapshot.model_copy(update={"from_run": from_run}),
                actions=False,
                purpose="trial",
                parent=self.experiment,
            )
            if self._out_of_patience:  # An experiment waits for a provider once, not once a trial.
                settings = settings.model_copy(update={"patience": 0})
            job = Job(self.store, plan, bundle, settings, scratch, borrows=borrows)
            try:
                self.call(bundle, _attempt_in_child, job)
            except PinfoldError as error:
                # What it paid for before it died counts against the budget too.
                self._usage[run_id] = Recording.so_far(folder).usage()
                return Trial(run_id, fatal=error)
        trial = _read_trial(self, runs.load(self.store, run_id), scratch, settings)
        self._usage[run_id] = trial.usage
        self._out_of_patience |= any(each.code == UNAVAILABLE for each in trial.failures.values())
        return trial

    def trial_id(self, name: str, bundle: Bundle) -> str:
        """A trial's id follows from its name, unless that trial was made on other packages.

        Nor does one count that has been erased from, since it lacks results.
        """
        overlay, identity = self._overlay(bundle), [self.experiment, name, bundle.id]
        folder = runs.RunFolder(self.store, hashes.digest(identity)[:16])
        if attempt := folder.attempts():
            if (start := folder.start(attempt)).erasures:
                return self.trial_id(f"{name} again", bundle)
            lock = lockfile.read(bundle.root)
            versions = lock.versions(overlays.packages(overlay))
            if versions != lock.versions(start.environment.distributions):
                return hashes.digest([identity, versions])[:16]
        return folder.run_id

    def _overlay(self, bundle: Bundle) -> Path | None:
        """The bundle's packages. A failure to build them is raised: it is no trial's result."""
        locks = [file.sha256 for file in bundle.manifest.files if file.path in lockfile.NAMES]
        key = hashes.digest([locks, code_digest(bundle.manifest)])
        with self._building:
            if key not in self._overlays:
                overlay = self._overlays[key] = overlays.for_bundle(bundle.root)
                mismatches.warn(bundle.root, overlays.packages(overlay))
            return self._overlays[key]

    def probe_grouping(
        self, bundles: Iterable[Bundle], rows: Sequence[tables.Row], settings: RunSettings
    ) -> frozenset[str | None]:
        """What the flow groups by. Where its code may group at all, a trial of one row tells."""
        grouping = [each for each in bundles if shape_of_flow(each, self.flow).groups]
        tried = (self.trial("grouping", b, _NO_ORIGIN, rows[:1], settings) for b in grouping)
        return frozenset(column for trial in tried for column in trial.results.grouped_by)

    def find_cases(
        self, bundles: Sequence[Bundle], rows: Sequence[tables.Row], settings: RunSettings
    ) -> list[CaseRows]:
        """The cases among `rows`. Where no column tells the groups, a trial of all rows does."""
        grouped_by, lines = self.probe_grouping(bundles, rows, settings), []
        for bundle in bundles if None in grouped_by else ():
            trial = self.trial("groups", bundle, _NO_ORIGIN, rows, settings)
            outages = (each.message for each in trial.failures.values() if each.kind == "service")
            if trial.fatal:
                raise trial.fatal
            if error := next(outages, None):
                raise ServiceError(f"the trial that was to find the groups failed: {error}")
            lines += trial.results.lines
        return cases.connect(rows, grouped_by, lines)

    def call(self, bundle: Bundle, function: Callable[..., T], *arguments: object) -> T:
        """Call an importable function in the process that has this bundle's code."""
        overlay = self._overlay(bundle)
        start = partial(Child, bundle.root, self._context, overlays.variables(overlay))
        name = f"{code_digest(bundle.manifest)} {overlay}"
        return self._children.call(name, start, function, *arguments)

    def close(self) -> None:
        self._children.close()


def concurrently(function: Callable[[A], T], values: Iterable[A], width: int) -> list[T]:
    """Map on `width` threads. An interruption does not wait: closing the runner ends trials."""
    pool = ThreadPoolExecutor(width)
    try:
        return list(pool.map(function, values))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def sample(values: Iterable[T], size: int, seed: str) -> list[T]:
    """Draw a uniform sample, holding only `size` values in memory."""
    draw = random.Random(seed).random
    return heapq.nsmallest(size, values, key=lambda _: draw())


def _read_trial(runner: TrialRunner, run: runs.Run, scratch: Path, settings: RunSettings) -> Trial:
    end = run.end
    assert end
    if not end.results:
        fatal = PinfoldError(end.reason)
        fatal.exit_status = end.exit_status
        return Trial(run.id, fatal=fatal, usage=Recording.of(run).usage())
    run.download_results(scratch / "results.jsonl")
    results = TrialResults(runner, run, settings, scratch / "results.jsonl")
    errored = any(step.counts.errored for step in end.steps)
    return Trial(
        run.id,
        results=results,
        failures=_failures(Recording.of(run), results) if errored else {},
        usage=end.usage,
        steps=tuple(step.name for step in end.steps),
    )


def _failures(recording: Recording, results: ResultIndex) -> dict[str, Failure]:
    found: list[tuple[list[str], Failure]] = []
    tree = ItemTree(recording)
    # A join that allows failed parts hides an outage from the results, and not from the verdict.
    for part in tree.left_out:
        if failures := [each.failure for each in tree.outcomes(part) if each.failure]:
            found.append((part.input_ids(), failures[-1]))
    by_message = {
        each.failure.message: each.failure for each in recording.outcomes() if each.failure
    }
    for line in results.lines:
        if line["status"] == "errored":
            found.append((cases.rows_of(line), by_message[line["error"]]))
    return {row: failure for rows, failure in found if not failure.is_bad_input for row in rows}


def _attempt_in_child(job: Job) -> None:
    with attempts.prepare(job) as runner:
        runner.attempt()


def _inspect_in_child(bundle: Bundle) -> Inspection:
    with loader.importing:
        return builds.inspect_code(bundle.root, bundle.manifest.params)


def run_experiment(
    kind: str, experiment: str, flow: str, store: Store, work: Callable[[TrialRunner], T]
) -> T:
    """Do `work` as one Prefect flow run, whose tasks are those of all its trials."""
    # Not the flow's result, which Prefect would search through and might persist.
    outcome = Future[T]()

    @prefect.flow(name=f"pinfold-{kind}", flow_run_name=f"{flow}-{experiment}")
    def run() -> None:
        try:
            with closing(TrialRunner(store, experiment, flow, scratch)) as runner:
                result = work(runner)
        except Exception as error:
            outcome.set_exception(error)
            raise
        outcome.set_result(result)

    with cache.scratch() as scratch, server.connection() as wait_for_server:
        wait_for_server()
        with outages.flow_run(outcome.done):
            run()
    return outcome.result(timeout=0)
