"""Executing a job as a Prefect flow run: started by a command, or already begun by a deployment."""

from collections.abc import Callable
from typing import Any

from pinfold import log
from pinfold.engine import attempts, delivery
from pinfold.engine.job import AttemptResult, Job
from pinfold.environments import mismatches, overlays
from pinfold.errors import PinfoldError
from pinfold.flows import prefect_ui, waiting
from pinfold.log import logger
from pinfold.prefect_api import internals, outages
from pinfold.progress import counted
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
    """Start a flow run of the bundle's own flow, with its retries, time limit and hooks."""
    with attempts.prepare(job, WorkerExecutor) as runner:
        wait_for_server()
        logger.info(title)
        flow: Any = runner.flow
        if job.replay:  # Its hooks may page someone, and a replay must do nothing.
            flow = internals.without_side_effects(flow, flow_run_name="replay")
        with outages.flow_run(lambda: bool(runner.result or runner.superseded)):
            state = internals.with_function(flow, lambda: _try_once(runner, wait=wait))(
                return_state=True
            )
    if runner.superseded:
        raise runner.superseded
    if runner.result:
        return runner.result
    failure = state.result(raise_on_failure=False)
    raise failure if isinstance(failure, PinfoldError) else PinfoldError(state.message)


def run_deployed(job: Job) -> dict[str, Any]:
    """One try of a deployment's flow run.

    The flow is imported again from the bundle: Prefect has loaded its file under a name of its
    own, which no later undo could import.
    """
    log.to_stderr()
    overlays.check_active(job.bundle.root)
    mismatches.warn(job.bundle.root)
    delivery.check(job, job.settings.output)
    with attempts.prepare(job, WorkerExecutor) as runner:
        try:
            return _try_once(runner, wait=False)
        finally:
            if runner.result:
                delivery.deliver(job, runner.result.end, job.settings.output)


def _try_once(runner: attempts.AttemptRunner, *, wait: bool) -> dict[str, Any]:
    """Raises unless the attempt succeeds, so that Prefect retries and shows the failure."""
    if not runner.job.replay:
        prefect_ui.show_versions(runner.job)
    runner.result = waiting.drive(runner.job, runner.attempt, wait=wait)
    if (end := runner.result.end).status not in ("succeeded", "waiting"):
        raise PinfoldError(end.reason)
    return {"run_id": end.run_id, "status": end.status, "counts": end.counts.model_dump()}
