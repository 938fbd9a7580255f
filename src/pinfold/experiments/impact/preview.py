"""Replaying a run's items under another bundle, with no model call, to see which it affects.

An item goes on for as long as some recording answers it, and stops at the first request to a
model that none has. Searches run afresh where the index has changed, and tools where their code
has. Nothing is stored.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pinfold import cache, hashes
from pinfold.bundles.bundle import Bundle
from pinfold.engine import attempts, borrowing, inputs, outputs, planner
from pinfold.engine.context import RunContext
from pinfold.engine.job import INPUT, BorrowedRecording, Job
from pinfold.errors import PinfoldError
from pinfold.experiments.impact.estimates import CallEstimator
from pinfold.experiments.trials import TrialRunner
from pinfold.history import cases
from pinfold.history.cases import ResultLine
from pinfold.history.current_items import Source
from pinfold.history.flow_shape import shape_of_flow
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.recording.tape import CallFailed, LiveCall, Recorder, Tape
from pinfold.records.recording import FLOW, Call, Failure, Outcome, Usage
from pinfold.store import runs

_NOT_ASKED = Failure(kind="exception", message="it needs a new answer", code="not_asked")
_CONCURRENCY = 64

ActionRequests = dict[tuple[str, str], str]
"""By an action's name and key, a digest of its arguments."""


@dataclass
class AffectedItem:
    """An input item whose requests or results differ from the recorded ones."""

    stopped: bool = False
    """It needs a model call that no recording has. Otherwise its new result is known."""
    error: str | None = None
    """What failed as it was called again, such as a tool that cannot be reached from here."""
    documents: set[str] = field(default_factory=set)
    """As `INDEX#ID`, those that only one side retrieved, or with other contents."""
    actions: ActionRequests = field(default_factory=dict)
    """Those that it asked for, as far as it came."""


@dataclass
class Preview:
    affected: dict[str, AffectedItem] = field(default_factory=dict)
    needs: Usage = field(default_factory=Usage)
    """An estimate of the model calls that they need and no recording has."""
    error: str | None = None
    """Why the bundle cannot run on these items at all. All are affected then."""


def has_groups(source: Source, bundle: Bundle) -> bool:
    """Whether an item's result may depend on the run's other items."""
    steps = source.run.end.steps if source.run.end else ()
    did = any(step.kind == "group" for step in steps)
    return did or shape_of_flow(bundle, source.run.plan.flow).groups


def preview(
    runner: TrialRunner, bundle: Bundle, source: Source, only: Iterable[str] | None = None
) -> Preview:
    """Replay the source's items, or `only` some. A flow that groups is given its whole input."""
    run = source.run
    if run.plan.bundle_id == bundle.id and run.end and run.end.results:
        unfinished = run.plan.restates and any(step.counts.errored for step in run.end.steps)
        if not unfinished:
            return Preview()
    wanted = source.items if only is None else set(only)
    with cache.scratch() as scratch:
        rows = (
            inputs.stored_rows(run, scratch) if has_groups(source, bundle) else source.rows(wanted)
        )
        changes = {"bundle_id": bundle.id, "actions": False, "purpose": "trial", "restates": None}
        plan = run.plan.model_copy(
            update=changes | {"input": inputs.snapshot("plan", rows, scratch / INPUT)}
        )
        overrides = {"concurrency": _CONCURRENCY, "incremental": False}
        settings = planner.merge_settings(run.start.settings, overrides)
        borrows = BorrowedRecording(run.id, others=source.lenders)
        job = Job(runner.store, plan, bundle, settings, scratch, run.start.attempt, borrows)
        found = runner.call(bundle, _preview_in_child, job)
    if found.error:
        return replace(found, affected={item: AffectedItem() for item in wanted})
    return replace(found, affected={k: each for k, each in found.affected.items() if k in wanted})


def _preview_in_child(job: Job) -> Preview:
    with attempts.prepare(job) as runner:
        result, context = runner.replay_in(_PreviewContext)
    if result.divergence:
        raise PinfoldError(f"run {job.plan.run_id} cannot be replayed: {result.divergence.reason}")
    if not result.end.results:
        return Preview(error=result.end.reason)
    return Preview(context.affected(), context.needs)


@contextmanager
def _without_models(call: LiveCall) -> Iterator[None]:
    if call.kind == "model":
        raise CallFailed(_NOT_ASKED)
    yield


class _PreviewContext(RunContext):
    """Compares each item with its record, step by step."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert self.borrower
        self._past, self._changes = self.recordings[0], self.borrower.lenders[0][1]
        self._tree, self._estimator = (
            ItemTree(self._past),
            CallEstimator(self.job.bundle, self._run),
        )
        with self.job.input.open("rb") as file:
            self._items = {json.loads(line)["id"]: AffectedItem() for line in file}
        self._tapes: dict[tuple[str, str], Tape] = {}
        self._reached: set[tuple[str, str]] = set()
        self._differing: list[list[str]] = []
        """For each difference, the input items that it belongs to: a group has several."""
        self.needs = Usage()
        for name in self.job.bundle.manifest.flows[self.job.plan.flow].agents:
            self._start_servers(name)

    def _read(self, replayed: runs.Run) -> Recording:
        self._run = replayed
        return borrowing.recording_of(replayed)

    def _start_servers(self, name: str) -> None:
        agent = self.agents.load(name)
        for tool in agent.mcp_tools:
            if self._changes.reach_tool(tool.name):
                tool.server.start(agent.mcp_schemas[tool.server.name])

    def tape(self, step: str, item: str, **options: Any) -> Tape:
        assert self.borrower
        calls, outcome = self.borrower.reusable(step, item)
        if outcome and outcome.failure:
            if self._fails_again(outcome.failure):
                calls += (each for each in self._past.calls_of(outcome) if self._stands(each))
            else:
                outcome = None
        recorder = Recorder(lambda _: None, self.secrets, [_without_models], borrowed=True)
        tape = self._tapes[step, item] = Tape(step, item, calls, recorder, outcome, **options)
        return tape

    def _fails_again(self, failure: Failure) -> bool:
        """An error stands, unless the change may be its cure. Its call is then made again."""
        cures = {"model", "policy", "code", "lock"} if failure.kind == "timeout" else {"model"}
        return not (failure.stops_the_run or self._changes.kinds & cures)

    def _stands(self, call: Call) -> bool:
        stale = call.kind == "tool" and self._changes.reach_tool(call.name)
        return bool(call.failure) and not stale and call.kind != "action"

    def record(self, outcome: Outcome, live_calls: int) -> None:
        step, item = place = outcome.step, outcome.item
        self._reached.add(place)
        if (tape := self._tapes.pop(place, None)) is None or step == FLOW:
            return
        before = self._past.outcome(step, item)
        old = self._past.calls_of(before) if before else []
        owners = self._owners(step, item)
        unasked = [each for each in tape.calls if each.failure == _NOT_ASKED]
        if unasked or _requests(tape.calls) != _requests(old):
            self._differing.append(owners)
        # A stopped item looks errored, so the flow may hand it to a step that it would not need.
        if unasked and (before or not self._any_stopped(owners)):
            used = {each.id for each in tape.calls}
            self.needs += self._estimator.usage(step, [x for x in old if x.id not in used], unasked)
        known = {each.id for each in old} | {each.id for each in unasked}
        failures = (each.failure for each in tape.calls if each.id not in known)
        error = next((each.message for each in failures if each), None)
        documents = {name for name, _ in _documents(tape.calls) ^ _documents(old)}
        for each in map(self._items.__getitem__, owners):
            each.stopped |= bool(unasked)
            each.error = each.error or error
            each.documents |= documents
        if owners:
            self._items[owners[0]].actions |= action_requests(tape.calls)

    def _any_stopped(self, items: Iterable[str]) -> bool:
        return any(self._items[each].stopped for each in items)

    def check_replayed(self) -> None:
        """Take in the steps that the run took with an item, and this replay did not."""
        steps = {tally.name for tally in self.tallies}
        for outcome in self._past.outcomes():
            step, item = outcome.step, outcome.item
            if step == FLOW or not outcome.calls or (step, item) in self._reached:
                continue
            owners = [x for x in self._tree.at(step, item).input_ids() if x in self._items]
            if owners and _requests(old := self._past.calls_of(outcome)):
                self._differing.append(owners)
                if step in steps and self._any_stopped(owners):
                    self.needs += self._estimator.usage(step, old)

    def _owners(self, step: str, item: str) -> list[str]:
        """The input items that something was made from, which may be a part that is new."""
        found = []
        for each in self._tree.at(step, item).input_ids():
            while each and each not in self._items:
                each = each.rpartition("/")[0]
            found += [each] if each else []
        return found

    def affected(self) -> dict[str, AffectedItem]:
        """A group that differs affects all its members, unless one of them is the reason."""
        old = self._digests(cases.stored_lines(self._run, self.job.scratch))
        new = self._digests(outputs.read_results(self.job.results))
        differing = self._differing + [list(owners) for owners, _ in old ^ new]
        found = {owners[0] for owners in differing if len(owners) == 1}
        found |= {each for owners in differing if found.isdisjoint(owners) for each in owners}
        return {item: each for item, each in self._items.items() if item in found}

    def _digests(self, lines: Iterable[ResultLine]) -> set[tuple[tuple[str, ...], str]]:
        found = set()
        for line in lines:
            if owners := tuple(each for each in cases.rows_of(line) if each in self._items):
                own = {"id": cases.comparable_id(line), "inputs": owners}
                found.add((owners, hashes.digest(line | own)))
        return found


def _requests(calls: Iterable[Call]) -> set[tuple[str, int, str | None]]:
    """A search is left out: it matters only for what its hits do to a request or a result."""
    return {
        (call.key, call.occurrence, _business_key(call))
        for call in calls
        if call.kind in ("model", "tool", "action")
    }


def _business_key(call: Call) -> str | None:
    result: Any = call.response
    return str(result["key"]) if call.kind == "action" and not call.failure else None


def action_requests(calls: Iterable[Call]) -> ActionRequests:
    keyed = ((call, _business_key(call)) for call in calls)
    return {(call.name, key): hashes.digest(call.request) for call, key in keyed if key}


def _documents(calls: Iterable[Call]) -> set[tuple[str, str]]:
    searches: Any = (call for call in calls if call.kind == "retrieval" and not call.failure)
    return {
        (f"{call.name}#{hit['id']}", hashes.digest(hit | {"score": None}))
        for call in searches
        for hit in call.response
    }
