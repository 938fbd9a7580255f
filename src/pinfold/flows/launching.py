"""Executing a job in this process, as a Prefect flow run, from the bundle's own code."""

from typing import Any

from pinfold.artifacts import code
from pinfold.engine.job import AttemptResult, Job
from pinfold.engine.session import compile_agent
from pinfold.errors import PinfoldError, ServiceError
from pinfold.flows import decorator
from pinfold.workers import pools


def declared_flow(job: Job) -> Any:
    entrypoint = job.bundle.manifest.flows[job.plan.flow].entrypoint
    return code.resolve(entrypoint, f"the flow {job.plan.flow}")


def make_ready(job: Job) -> None:
    """Find a missing key or model now, while that is a message and not yet a failed run."""
    if job.on_workers:
        pools.check(job.settings)
    for name in job.bundle.manifest.flows[job.plan.flow].agents:
        compile_agent(job, name)


def launch(job: Job) -> AttemptResult:
    """Call it `inside` the job's bundle, with a connection to a Prefect server."""
    flow = declared_flow(job)
    if job.replay:
        # Its hooks may page someone, and a replay must do nothing.
        flow = decorator.muted(flow, flow_run_name="replay")
    with decorator.assigned(job) as assignment:
        try:
            state = flow(return_state=True)
        except Exception as error:
            if assignment.finish is None:
                raise ServiceError(
                    f"Prefect could not run the flow: {code.describe_error(error)}"
                ) from error
    if assignment.finish:
        return assignment.finish
    failure = state.result(raise_on_failure=False)
    raise failure if isinstance(failure, PinfoldError) else PinfoldError(state.message)
