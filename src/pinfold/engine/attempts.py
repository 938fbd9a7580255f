"""An attempt at a run, from its start record to its end record. A replay writes neither."""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from prefect import runtime
from prefect.exceptions import TerminationSignal

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.bundles.bundle import activated
from pinfold.engine import loader, outputs, waiting
from pinfold.engine.context import RunContext, WorkerFactory
from pinfold.engine.incremental import holds
from pinfold.engine.job import AttemptResult, Job
from pinfold.engine.lineage import Lineage
from pinfold.engine.steps.action import with_decisions
from pinfold.engine.steps.items import Items, Results
from pinfold.engine.tally import RunFailure
from pinfold.environments import snapshot, wheels
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.items import ItemFile
from pinfold.log import logger
from pinfold.prefect_api import task_identity
from pinfold.recording import journal, scope
from pinfold.recording.divergence import Diverged, Divergence
from pinfold.recording.reader import segment_names
from pinfold.recording.seal import Seal
from pinfold.recording.tape import CallFailed
from pinfold.records.bundles import Blob
from pinfold.records.encoding import now
from pinfold.records.recording import FLOW, Outcome
from pinfold.records.runs import Counts, End, Ending, Start
from pinfold.store import input_files, item_index, liveness, runs
from pinfold.store.fencing import Fenced, Superseded

C = TypeVar("C", bound=RunContext)

INTERRUPTED = 130
_FORMAT_1_STEPS = ("agent", "action", "field")
INTERRUPTIONS = (KeyboardInterrupt, TerminationSignal)


@contextmanager
def prepare(job: Job, workers: WorkerFactory | None = None) -> Iterator["AttemptRunner"]:
    """The one way into an attempt, for a command, a deployment, a trial and a replay alike."""
    with nullcontext() if job.startup_error else activated(job.bundle):
        yield AttemptRunner(job, workers)


class AttemptRunner:
    """Makes an attempt at a job each time that Prefect tries its flow."""

    def __init__(self, job: Job, workers: WorkerFactory | None) -> None:
        self.job, self._workers, self._agents = job, workers, loader.AgentLoader(job)
        self._seal = Seal(replay=bool(job.replay))
        with self._seal.applied():
            self.flow = None if job.startup_error else loader.load_flow(job.bundle, job.plan.flow)
        self.result: AttemptResult | None = None
        """Of the latest attempt."""
        self.superseded: Superseded | None = None
        # A missing key or model is found now, while that is a message and not yet a failed run.
        if job.preflight and not job.replay:
            with self._seal.applied():
                self._agents.preload()

    def replay_in(self, kind: type[C]) -> tuple[AttemptResult, C]:
        """Replay with a context that has its own answer to a call that the recording lacks."""
        assert self.job.replay
        run = kind(self.job, self.job.replay, self._agents, seal=self._seal)
        return self._run_to_end(run), run

    def attempt(self, after: int = 0) -> AttemptResult:
        """Every ending but a crash is recorded. An interruption is then raised again.

        With `after`, it is refused unless that attempt is still the run's last.
        """
        job = self.job
        if self.superseded:  # A retry would take the run back from whoever has it now.
            raise self.superseded
        run = RunContext(job, job.replay or begin(job, after), self._agents, seal=self._seal)
        run = run if job.replay else run.with_journal()
        run.live_calls = self.result.end.live_calls if self.result else 0
        try:
            self.result = self._run_to_end(run)
        except Superseded as error:
            self.result, self.superseded = None, error
            raise
        return self.result

    def _run_to_end(self, run: RunContext) -> AttemptResult:
        try:
            with run.seal.applied():
                results = self._call_flow(run)
        except Diverged as diverged:
            run.cancel()
            end = _end(run, "failed", RunFailure(str(diverged), diverged.exit_status))
            return AttemptResult(end, Divergence(**run.secrets.clean(dict(diverged.divergence))))
        except BaseException as error:
            run.cancel()
            if run.waits.halted and isinstance(error, Exception) and not isinstance(error, Fenced):
                return AttemptResult(_end(run, "waiting", None))
            if isinstance(error, Exception) and not isinstance(error, INTERRUPTIONS):
                return AttemptResult(_end(run, "failed", _failure(run, error)))
            with suppress(ServiceError, Superseded):
                if isinstance(error, INTERRUPTIONS):
                    _end(run, "interrupted", RunFailure("it was interrupted", INTERRUPTED))
                    logger.info(f"To go on later: pinfold run --resume {run.folder.run_id}")
                else:
                    _end(run, "failed", _failure(run, error))
            raise
        if run.waits:
            finished = results if run.waits.has_results else None
            return AttemptResult(_end(run, "waiting", None, finished))
        failure = next(filter(None, (tally.failure for tally in run.tallies)), None)
        if failure and run.stopped and self.job.plan.restates:
            # Its errors must not replace answers that were good enough until now.
            return AttemptResult(_end(run, "failed", failure))
        return AttemptResult(_end(run, "failed" if failure else "succeeded", failure, results))

    def _call_flow(self, run: RunContext) -> Results:
        job, error = self.job, None
        tape = run.tape(FLOW, "", caller=task_identity.of_caller(), before_call=run.waits.halt)
        with ExitStack() as stack, scope.enter(run=run, tape=tape):
            if self._workers and job.on_workers:
                run.workers = stack.enter_context(closing(self._workers(run)))
            try:
                results = self._call_function()
            except Diverged:
                raise
            except Exception as raised:
                # Held until the flow's own calls are on record, so that the failure replays too.
                error = raised
        outcome = tape.finish(Outcome(step=FLOW, item="", status="accepted"), run.secrets)
        run.record(outcome, tape.live_model_calls)
        if error:
            raise error
        run.check_replayed()
        if not isinstance(results, Results):
            raise UsageError(f"the flow {job.plan.flow} must return the Results of an agent")
        if job.plan.purpose != "trial" and not run.waits:
            _warn_of_what_is_dropped(run, results._lineage)
        return with_decisions(run, results)

    def _call_function(self) -> object:
        job, function = self.job, loader.function_of(self.flow)
        if job.startup_error:
            raise job.startup_error
        assert function
        params = job.bundle.manifest.flow_params(job.plan.flow)
        taken = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        arguments = {name: value for name, value in params.items() if takes_any or name in taken}
        return function(Items(ItemFile(job.input, job.plan.input.items)), **arguments)


def _warn_of_what_is_dropped(run: RunContext, returned: Lineage) -> None:
    flow = f"the flow {run.job.plan.flow}"
    returned.mark_outputs_read()
    for value in (each for each in run.computed if not each.read):
        advice = "return or merge it" if value.is_output else "use with_output to return a value"
        logger.warning(
            f"{flow} computes {value.title}, which no later step reads and which is not in its "
            f"results; {advice}"
        )
    if not returned.whole:
        logger.warning(
            f"{flow} returns only items that were tried again, so its results lack the others; "
            "return first.merge(second)"
        )


def begin(job: Job, after: int = 0) -> int:
    """Store all that the run will need, and then its start record. Returns the attempt's number."""
    store, folder = job.store, runs.RunFolder(job.store, job.plan.run_id)
    wheel_path = job.scratch / "pinfold.whl"
    wheel_path.write_bytes(wheels.own_wheel())
    wheel = Blob(**hashes.hash_file(wheel_path)._asdict())
    # Resumed, a fork, rerun or trial must not write over the results of a real run.
    no_output = {} if job.plan.purpose == "run" else {"output": None}
    with (
        transfer.publishing(job.bundle, store, job.neighbour, wheel.key, folder.input_key),
        input_files.publishing(store, job.input, job.plan.input),
    ):
        if earlier := folder.attempts():
            if after not in (0, earlier):
                raise UsageError(f"run {folder.run_id} was just resumed by another process")
            _check_resumable(runs.load(store, folder.run_id))
            folder.delete_work()
            journal.upload_leftovers(folder)
        store.upload({wheel: wheel_path})
        if not earlier:
            store.backend.create(folder.input_key, job.input)
        folder.begin(
            Start(
                # A `gc` that reads only format 1 would delete the run's files.
                format=2 if job.plan.input.files else 1,
                plan=job.plan,
                attempt=earlier + 1,
                started_at=now(),
                started_by=liveness.with_git_identity(),
                prefect_run_id=runtime.flow_run.id,
                settings=job.settings.model_dump(mode="json") | no_output,
                environment=snapshot.current(wheel, job.startup_packages),
            )
        )
    if not earlier:
        item_index.publish(folder, job.plan, job.input)
    return earlier + 1


def end_unstarted(job: Job, reason: str, *, after: int) -> None:
    """Add an attempt that is interrupted at once. It imports none of the bundle's code."""
    run = RunContext(job, begin(job, after), loader.AgentLoader(job)).with_journal()
    _end(run, "interrupted", RunFailure(reason, INTERRUPTED))


def _check_resumable(run: runs.Run) -> None:
    if not liveness.is_this_process(run.start.started_by):
        run.check_stopped()
    if run.folder.undo_begun():
        channel = f" --channel {run.plan.channel}" if run.plan.channel else ""
        raise UsageError(
            f"run {run.id} has been undone, and its recording still has those actions as taken; "
            f"run its input again: pinfold run {run.plan.flow}{channel} --input run:{run.id}"
        )


def _failure(run: RunContext, error: BaseException) -> RunFailure:
    status = error.exit_status if isinstance(error, PinfoldError) else PinfoldError.exit_status
    if isinstance(error, CallFailed) and error.failure.kind == "service":
        status = ServiceError.exit_status
    timed_out = isinstance(error, asyncio.CancelledError)
    reason = "the flow timed out or was cancelled" if timed_out else code.describe_error(error)
    return RunFailure(run.secrets.clean(reason), status, cut_short=timed_out)


def _end(
    run: RunContext, status: Ending, failure: RunFailure | None, results: Results | None = None
) -> End:
    job, folder = run.job, run.folder
    if fenced := _check_fence(run):
        status, results = "failed", None
        failure = RunFailure(str(fenced), fenced.exit_status, cut_short=True)
    waits = run.waits.record if status == "waiting" else None
    if waits:
        failure = RunFailure(waiting.describe(waits), waiting.WAITING)
    counts, file = (Counts(), None) if results is None else outputs.save(results._file, job.results)
    stored: dict[str, Any] = {"earlier": {}, "segments": []}
    if run.journal:
        run.journal.close()
        if waits:
            holds.add(job)
        if file:
            job.store.backend.create(folder.results_key(run.attempt), job.results)
        stored["segments"] = segment_names(folder)
        stored["earlier"] = {
            name: hashes.sha256(job.store.get(folder.prefix + name)) for name in folder.records()
        }
    has_new_steps = any(each.kind not in _FORMAT_1_STEPS for each in run.tallies)
    end = End(
        format=2 if waits or run.waits.earlier or has_new_steps else 1,
        waiting=waits,
        run_id=job.plan.run_id,
        attempt=run.attempt,
        ended_at=now(),
        status=status,
        counts=counts,
        steps=[tally.summary for tally in run.tallies],
        live_calls=run.live_calls,
        unrecorded_connections=run.seal.unrecorded_connections,
        results=file,
        grouped_by=list(results._lineage.grouped_by) if results is not None else [],
        **(failure._asdict() if failure else {"reason": None, "exit_status": 0}) | stored,
    )
    if run.journal:
        folder.finish(job.plan, end)
        _check_fence(run)  # It may have been paused since the check above.
    return end


def _check_fence(run: RunContext) -> Fenced | None:
    """Raises where the attempt is superseded. One that is being undone still records its end."""
    try:
        if run.fence:
            run.fence.check()
    except Superseded:
        if run.journal:
            run.journal.abandon()
        raise
    except Fenced as fenced:
        return fenced
    return None
