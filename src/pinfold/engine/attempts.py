"""One attempt at a run, from its start record to its end record. A replay writes neither."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from prefect import runtime
from prefect.context import TaskRunContext
from prefect.exceptions import TerminationSignal
from pydantic import BaseModel

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.engine.course import Course
from pinfold.engine.items import Items, Results
from pinfold.engine.job import AttemptResult, Job
from pinfold.engine.session import Session
from pinfold.engine.tally import RunFailure
from pinfold.environments import snapshot, wheels
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.items import Item, ItemState
from pinfold.log import logger
from pinfold.recording import journal
from pinfold.recording import tape as tapes
from pinfold.recording.reader import segment_names
from pinfold.recording.tape import CallFailed, Diverged, Divergence
from pinfold.records.bundles import Blob
from pinfold.records.encoding import dumps, now
from pinfold.records.recording import FLOW, Outcome
from pinfold.records.runs import Counts, End, Ending, ResultsFile, Start
from pinfold.store import runs

FlowFunction = Callable[..., Results]

INTERRUPTED = 130
_INTERRUPTIONS = (KeyboardInterrupt, TerminationSignal)


def attempt(job: Job, function: FlowFunction, *, live_calls: int = 0) -> AttemptResult:
    """Every ending but a crash is recorded. An interruption is then raised again.

    `live_calls` are those of the tries that Prefect made before this one.
    """
    course = Course(Session(job, job.replay or begin(job)), live_calls)
    try:
        results = _follow(course, function)
    except Diverged as diverged:
        course.session.cancel()
        complaint = RunFailure(str(diverged), diverged.exit_status)
        shown = course.session.secrets.clean(diverged.divergence.model_dump())
        return AttemptResult(_end(course, "failed", complaint), Divergence(**shown))
    except BaseException as error:
        course.session.cancel()
        if isinstance(error, Exception) and not isinstance(error, _INTERRUPTIONS):
            return AttemptResult(_end(course, "failed", _complaint(course, error)))
        with suppress(ServiceError):
            if isinstance(error, _INTERRUPTIONS):
                _end(course, "interrupted", RunFailure("it was interrupted", INTERRUPTED))
                logger.info(f"To go on later: pinfold run --resume {job.plan.run_id}")
            else:
                _end(course, "failed", _complaint(course, error))
        raise
    complaints = filter(None, (tally.complaint for tally in course.tallies))
    first = next(complaints, None)
    return AttemptResult(_end(course, "failed" if first else "succeeded", first, results))


def begin(job: Job) -> int:
    """Store all that the run will need, and then the start record that refers to it."""
    store, folder = job.store, runs.RunFolder(job.store, job.plan.run_id)
    wheel_path = job.scratch / "pinfold.whl"
    wheel_path.write_bytes(wheels.own_wheel())
    wheel = Blob(**hashes.of_file(wheel_path)._asdict())
    # Resumed, a fork, rerun or trial must not write over the results of a real run.
    elsewhere = {} if job.plan.purpose == "run" else {"output": None}
    with transfer.publishing(job.bundle, store, job.neighbour, wheel.key, folder.input_key):
        if earlier := folder.attempts():
            _check_it_may_go_on(runs.load(store, folder.run_id))
            folder.delete_work()
            journal.rescue(folder)
        store.upload({wheel: wheel_path})
        if not earlier:
            store.backend.create(folder.input_key, job.input)
        folder.begin(
            Start(
                plan=job.plan,
                attempt=earlier + 1,
                started_at=now(),
                started_by=runs.this_process(),
                prefect_run_id=runtime.flow_run.id,
                settings=job.settings.model_dump() | elsewhere,
                environment=snapshot.current(wheel),
            )
        )
    return earlier + 1


def _check_it_may_go_on(run: runs.Run) -> None:
    by, me = run.start.started_by, runs.this_process()
    if (by.host, by.pid) != (me.host, me.pid):
        run.check_stopped()
    if run.undo_begun:
        channel = f" --channel {run.plan.channel}" if run.plan.channel else ""
        raise UsageError(
            f"run {run.id} has been undone, and its recording still has those actions as taken; "
            f"do its input afresh: pinfold run {run.plan.flow}{channel} --input run:{run.id}"
        )


def _follow(course: Course, function: FlowFunction) -> Results:
    session, job = course.session, course.session.job
    tape = session.tape(FLOW, "", caller=_calling_task(TaskRunContext.get()))
    params = job.bundle.manifest.flow_params(job.plan.flow)
    taken = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    arguments = {name: value for name, value in params.items() if takes_any or name in taken}
    failure: Exception | None = None
    with course.under_way(), tapes.expected(), session.recording(tape):
        try:
            results = function(Items(job.input, job.plan.input.items), **arguments)
        except Diverged:
            raise
        except Exception as error:
            # Held until the flow's own calls are on record, so that the failure replays too.
            failure = error
    course.note(session.done(tape, Outcome(step=FLOW, item="", status="accepted")))
    if failure:
        raise failure
    if job.replay and session.archive and (left := session.archive.first_left(session.attempt)):
        reason = "the run took this step with this item, and the replay did not"
        raise Diverged(Divergence(step=left.step, item=left.item, reason=reason))
    if not isinstance(results, Results):
        raise UsageError(f"the flow {job.plan.flow} must return the Results of an agent")
    return results


def _calling_task(outer: TaskRunContext | None) -> Callable[[], str | None]:
    """Tells apart the equal calls of plain tasks that run side by side, in whatever order."""

    def caller() -> str | None:
        if (context := TaskRunContext.get()) is None or context is outer:
            return None
        return hashes.digest([context.task.name, _outline(context.parameters)])

    return caller


def _outline(value: object) -> object:
    """As much of a value as is the same in every process. It uses up no iterator."""
    match value:
        case None | bool() | int() | float():
            return value
        case str() | Path() | date():
            return str(value).replace(str(code.active_root()), "")
        case Item():
            return value.id
        case dict():
            return {str(key): _outline(each) for key, each in value.items()}
        case list() | tuple():
            return [_outline(each) for each in value]
        case set() | frozenset():
            return sorted(map(_outline, value), key=repr)
        case BaseModel():
            return _outline(dict(value))
    return type(value).__name__


def _complaint(course: Course, error: BaseException) -> RunFailure:
    status = error.exit_status if isinstance(error, PinfoldError) else PinfoldError.exit_status
    if isinstance(error, CallFailed) and error.failure.kind == "service":
        status = ServiceError.exit_status
    timed_out = isinstance(error, asyncio.CancelledError)
    reason = "the flow timed out or was cancelled" if timed_out else code.describe_error(error)
    return RunFailure(course.session.secrets.clean(reason), status, cut_short=timed_out)


def _end(
    course: Course, status: Ending, complaint: RunFailure | None, results: Results | None = None
) -> End:
    session, job, folder = course.session, course.session.job, course.session.folder
    counts, written = (
        _write_results(job, results._rows()) if results is not None else (Counts(), None)
    )
    stored: dict[str, Any] = {"earlier": {}, "segments": []}
    if session.journal:
        session.journal.close()
        if written:
            job.store.backend.create(folder.results_key(session.attempt), job.results)
        stored["segments"] = segment_names(folder)
        stored["earlier"] = {
            name: hashes.sha256(job.store.get(folder.prefix + name)) for name in folder.records()
        }
    end = End(
        run_id=job.plan.run_id,
        attempt=session.attempt,
        ended_at=now(),
        status=status,
        reason=complaint.reason if complaint else None,
        exit_status=complaint.exit_status if complaint else 0,
        cut_short=bool(complaint and complaint.cut_short),
        counts=counts,
        steps=[tally.step for tally in course.tallies],
        live_calls=course.live_calls,
        results=written,
        **stored,
    )
    if session.journal:
        folder.finish(job.plan, end)
    return end


def _write_results(job: Job, rows: Iterator[ItemState]) -> tuple[Counts, ResultsFile]:
    counts = Counts()
    with job.results.open("wb") as file:
        for row in rows:
            counts = counts.plus(row.status)
            file.write(dumps(row.result()).encode() + b"\n")
    md5, sha256, _ = hashes.of_file(job.results)
    return counts, ResultsFile(md5=md5, sha256=sha256)
