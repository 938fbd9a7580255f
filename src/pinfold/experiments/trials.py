"""Where experiments run their trials: one Prefect flow, and a process for each version of the code.

The experiment's own process imports no bundle's code. So its judge stays fixed whatever varies,
and a bundle that dies as it is imported takes nothing with it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import prefect
from prefect.context import serialize_context

from pinfold import hashes, tables
from pinfold.bundles.builder import Inspection
from pinfold.bundles.bundle import Bundle, code_digest
from pinfold.bundles.workspace import Origin
from pinfold.engine import inputs, outputs
from pinfold.engine.job import BorrowedRecording, Job
from pinfold.errors import PinfoldError
from pinfold.prefect_api import server
from pinfold.processes.children import Child, ChildPool
from pinfold.recording.reader import Recording
from pinfold.records.recording import Failure, Usage
from pinfold.records.runs import Plan
from pinfold.specs import RunSettings
from pinfold.store import Store, runs

A = TypeVar("A")
T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    """A small run with actions off."""

    run_id: str
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Lines of its results file, by item."""
    failures: dict[str, Failure] = field(default_factory=dict)
    """Of the errored items."""
    breakdown: PinfoldError | None = None
    """Why there are no results at all."""
    usage: Usage = field(default_factory=Usage)
    steps: tuple[str, ...] = ()

    def accepted(self, item: str) -> bool:
        return item in self.results and self.results[item]["status"] == "accepted"

    def why_not(self, item: str) -> str:
        if self.breakdown:
            return str(self.breakdown)
        return outputs.failure_reason(self.results[item])


class TrialRunner:
    """Safe to use from several threads."""

    def __init__(self, store: Store, experiment: str, flow: str, scratch: Path) -> None:
        self.store, self.experiment, self.flow, self.scratch = store, experiment, flow, scratch
        self._context = cloudpickle.dumps(serialize_context())
        self._children = ChildPool()
        self._spent: dict[str, Usage] = {}

    @property
    def usage(self) -> Usage:
        """Of all the trials so far. One that was taken up again counts once."""
        return sum(self._spent.copy().values(), Usage())

    def inspect(self, bundle: Bundle) -> Inspection:
        """Check a varied bundle as the `bundle` stage would. Raises what that would."""
        findings: Inspection = self._ask(bundle, "inspect", bundle.root, bundle.manifest.params)
        return findings

    def prepare(self, bundle: Bundle, source: str, moment: datetime) -> None:
        """All that a scheduled run does before its first item. Raises what that would."""
        target = self.scratch / f"prepared-{runs.new_id()}" / "input.jsonl"
        arguments = (self.store.address, dataclasses.replace(bundle), self.flow, source, moment)
        self._ask(bundle, "prepare", *arguments, target)

    def trial(
        self,
        name: str,
        bundle: Bundle,
        origin: Origin,
        rows: Sequence[tables.Row],
        settings: RunSettings,
        *,
        borrows: BorrowedRecording | None = None,
        again: bool = False,
    ) -> Trial:
        """A trial of this name that has ended is not paid for twice. `again` retries its errors."""
        run_id = hashes.digest([self.experiment, name, bundle.id])[:16]
        folder, scratch = runs.RunFolder(self.store, run_id), self.scratch / "trials" / run_id
        described = inputs.snapshot("cases", rows, scratch / "input.jsonl")
        if again or not _has_results(folder):
            plan = Plan(
                run_id=run_id,
                flow=self.flow,
                bundle_id=bundle.id,
                commit=origin.commit,
                dirty=origin.dirty,
                input=described,
                actions=False,
                purpose="trial",
                parent=self.experiment,
            )
            portable = dataclasses.replace(bundle)
            job = Job(
                self.store,
                plan,
                portable,
                scratch / "input.jsonl",
                settings,
                scratch,
                borrows=borrows,
            )
            try:
                self._ask(bundle, "attempt", job)
            except PinfoldError as error:
                return Trial(run_id, breakdown=error)
        trial = _read(runs.load(self.store, run_id), scratch)
        self._spent[run_id] = trial.usage
        return trial

    def _ask(self, bundle: Bundle, *request: object) -> Any:
        start = partial(Child, bundle.root, self._context)
        return self._children.ask(code_digest(bundle.manifest), start, *request)

    def close(self) -> None:
        self._children.close()


def concurrently(function: Callable[[A], T], values: Iterable[A], width: int) -> list[T]:
    """For trials. An interruption does not wait for them, since closing the bench ends them."""
    pool = ThreadPoolExecutor(width)
    try:
        return list(pool.map(function, values))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _has_results(folder: runs.RunFolder) -> bool:
    """A trial that was cut short also ends as failed, which is no finding about its bundle."""
    end = folder.end(folder.attempts())
    return bool(end and end.results)


def _read(run: runs.Run, scratch: Path) -> Trial:
    end = run.end
    assert end
    if not end.results:
        breakdown = PinfoldError(end.reason)
        breakdown.exit_status = end.exit_status
        return Trial(run.id, breakdown=breakdown, usage=end.usage)
    run.download_results(scratch / "results.jsonl")
    outcomes = Recording.of(run).outcomes() if end.counts.errored else ()
    return Trial(
        run.id,
        results={line["id"]: line for line in outputs.read_results(scratch / "results.jsonl")},
        failures={each.item: each.failure for each in outcomes if each.failure},
        usage=end.usage,
        steps=tuple(step.name for step in end.steps),
    )


_work = ContextVar[Callable[[], None]]("work")


def _experiment() -> None:
    _work.get()()


def run_experiment(
    kind: str,
    experiment: str,
    flow: str,
    store: Store,
    scratch: Path,
    work: Callable[[TrialRunner], T],
) -> T:
    """Do `work` as one Prefect flow run, whose tasks are those of all its trials."""
    outcome: list[T] = []

    def carry_out() -> None:
        bench = TrialRunner(store, experiment, flow, scratch)
        try:
            outcome.append(work(bench))
        finally:
            bench.close()

    token = _work.set(carry_out)
    try:
        with server.connection() as ready:
            ready()
            declare = prefect.flow(name=f"pinfold-{kind}", flow_run_name=f"{flow}-{experiment}")
            declare(_experiment)()
    finally:
        _work.reset(token)
    return outcome[0]
