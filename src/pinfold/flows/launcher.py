"""Executing a job as a Prefect flow run: started by a command, or already begun by a deployment."""

from collections.abc import Callable
from typing import Any

from prefect import runtime

from pinfold import log
from pinfold.engine import attempts, delivery
from pinfold.engine.job import AttemptResult, Job
from pinfold.environments import mismatches, overlays
from pinfold.errors import PinfoldError, ServiceError
from pinfold.flows import prefect_ui, waiting
from pinfold.log import logger
from pinfold.prefect_api import internals, outages
from pinfold.prefect_api import waiting as flow_runs
from pinfold.progress import counted
from pinfold.records.runs import End
from pinfold.store.fencing import Superseded
from pinfold.store.runs import Run
from pinfold.workers.executor import WorkerExecutor, check_installed

WaitForServer = Callable[[], None]


def run_live(job: Job, wait_for_server: WaitForServer, *, wait: bool = True) -> AttemptResult:
    """Without `wait`, a run that has sent batches is left waiting for them."""
    mismatches.warn(job.bundle.root)
    if job.on_workers:
        check_installed(job.settings)
    items = counted(job.plan.input.items, "item")
    title = f"Running {job.plan.flow} on {items}, as run {job.plan.run_id}"
    return launch(job, wait_for_server, title, wait=wait)


def launch(
    job: Job, wait_for_server: WaitForServer, title: str, *, wait: bool = True
) -> AttemptResult:
    """Start a flow run of the bundle's own flow, with its retries, time limit and hooks.

    A run that waits gets no flow run until there is something new.
    """
    with attempts.prepare(job, WorkerExecutor) as runner:
        earlier = None if job.replay else waiting.stored(job)
        if earlier and earlier.status == "waiting":
            with waiting.cancelling_if_interrupted(job, wait=wait):
                earlier, ready = waiting.poll(job, earlier, wait=wait)
            if not ready:
                return _result_of(runner, earlier)
        wait_for_server()
        logger.info(title)
        command = _CommandFlow(runner, wait=wait)
        with outages.flow_run(lambda: bool(command.result or runner.superseded)):
            state = command.flow(return_state=True)
    if runner.superseded:
        raise runner.superseded
    if earlier and command.run and command.run.status != "waiting":
        flow_runs.wake(command.run)
    if result := command.result:
        return result
    failure = state.result(raise_on_failure=False)
    raise failure if isinstance(failure, PinfoldError) else PinfoldError(state.message)


class _CommandFlow:
    """The flow that a command runs, and the run as its latest try left it."""

    def __init__(self, runner: attempts.AttemptRunner, *, wait: bool) -> None:
        self._runner, self._wait = runner, wait
        self.run: Run | None = None
        flow: Any = runner.flow
        if runner.job.replay:  # Its hooks may page someone, and a replay must do nothing.
            flow = internals.without_side_effects(flow, flow_run_name="replay")
            self.flow = internals.with_function(flow, lambda: _summary(runner.attempt().end))
            return
        self.flow, self._attempt = internals.with_function(flow, self._try), runner.attempt
        if runner.job.in_batches:  # The hours that a provider takes are not the flow's.
            self._attempt = internals.move_time_limit(self.flow, runner.attempt)

    @property
    def result(self) -> AttemptResult | None:
        """None where the last try broke off, as when its batches could not be sent."""
        if self.run:
            return _result_of(self._runner, self.run)
        last = self._runner.result
        return last if last and not last.end.waiting else None

    def _try(self) -> object:
        job, self.run = self._runner.job, None
        prefect_ui.show_versions(job)
        with waiting.cancelling_if_interrupted(job, wait=self._wait):
            self.run = run = waiting.drive(job, self._attempt, wait=self._wait)
        if run.status in ("waiting", "running"):
            return flow_runs.paused(
                run.id, f"{_news(run)}. To go on: pinfold run --resume {run.id}"
            )
        return _conclude(self._runner, run)


def _own_end(runner: attempts.AttemptRunner, run: Run) -> End | None:
    """The end of the run's last attempt, if this process made that."""
    own = runner.result and runner.result.end.attempt == run.start.attempt
    return run.end if own else None


def _result_of(runner: attempts.AttemptRunner, run: Run) -> AttemptResult:
    if run.end is None:
        raise Superseded(f"run {run.id} was resumed elsewhere; see: pinfold show {run.id}")
    if run.end.results and not _own_end(runner, run):
        run.download_results(runner.job.results)
    live_calls = runner.result.end.live_calls if runner.result else 0
    return AttemptResult(run.end.model_copy(update={"live_calls": live_calls}))


def _news(run: Run) -> str:
    return f"Run {run.id}: {run.end.reason if run.end else 'another process is running it'}"


def _conclude(runner: attempts.AttemptRunner, run: Run) -> object:
    end = _own_end(runner, run)
    return _summary(end) if end else flow_runs.ended_elsewhere(run)


def _summary(end: End) -> dict[str, Any]:
    """Raises unless the attempt has succeeded, so that Prefect retries and shows the failure."""
    if end.status != "succeeded":
        raise PinfoldError(end.reason)
    return {"run_id": end.run_id, "status": end.status, "counts": end.counts.model_dump()}


def run_deployed(job: Job) -> object:
    """One try of a deployment's flow run. A run that waits gives up the worker.

    The flow is imported again from the bundle: Prefect has loaded its file under a name of its
    own, which no later undo could import.
    """
    log.to_stderr()
    overlays.check_active(job.bundle.root)
    mismatches.warn(job.bundle.root)
    with attempts.prepare(job, WorkerExecutor) as runner:
        prefect_ui.show_versions(job)
        try:
            run, problem = _drive_and_deliver(runner), ""
        except attempts.INTERRUPTIONS:
            if job.in_batches and flow_runs.is_being_cancelled():
                waiting.cancel_batches(job)
            raise
        except ServiceError as error:
            # A flow run that failed for a passing outage would leave nobody to look again.
            found = waiting.stored(job)
            if not found or found.status != "waiting" or waiting.is_overdue(found):
                raise
            logger.warning(f"run {found.id} goes on waiting: {error}")
            run, problem = found, f". The last look failed: {error}"
        if run.status in ("waiting", "running"):
            message = f"{_news(run)}{problem}. To stop it: pinfold cancel {run.id}"
            flow_runs.reschedule(run.id, waiting.next_look(run), message)
        flow_runs.end_wait()
        return _conclude(runner, run)


def _drive_and_deliver(runner: attempts.AttemptRunner) -> Run:
    job, output = runner.job, runner.job.settings.output

    def attempt(after: int = 0) -> AttemptResult:
        if not runner.result:
            delivery.check(job, output)
        result = runner.attempt(after)
        delivery.deliver(job, result.end, output)
        return result

    earlier = waiting.stored(job) if flow_runs.is_woken() else None
    follow = bool(earlier and earlier.start.prefect_run_id != runtime.flow_run.id)
    run = waiting.drive(job, attempt, wait=False, follow=follow)
    partial_results = run.end and run.end.waiting and run.end.results
    if partial_results and not runner.result and not delivery.is_logged(job, run.start.attempt):
        delivery.deliver(job, _result_of(runner, run).end, output)  # It failed, or was killed.
    return run
