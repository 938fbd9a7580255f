"""`@pinfold.flow`: a Prefect flow whose every try is one attempt at a recorded run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, overload

import prefect
from prefect.client.schemas import FlowRun
from prefect.task_runners import ThreadPoolTaskRunner

from pinfold.artifacts import code
from pinfold.bundles.project import Project
from pinfold.engine import attempts, inputs, outputs
from pinfold.engine.attempts import FlowFunction
from pinfold.engine.job import AttemptResult, Job
from pinfold.errors import PinfoldError, UsageError
from pinfold.flows import prefect_ui, pull_step
from pinfold.log import logger
from pinfold.processes import commands

PrefectFlow = prefect.Flow[..., dict[str, Any]]


@dataclass
class Assignment:
    job: Job
    finish: AttemptResult | None = None


_assignment = ContextVar[Assignment | None]("assignment", default=None)


@contextmanager
def assigned(job: Job) -> Iterator[Assignment]:
    """The job that a Pinfold flow called within the block will do."""
    token = _assignment.set(assignment := Assignment(job))
    try:
        yield assignment
    finally:
        _assignment.reset(token)


@overload
def flow(function: FlowFunction, /) -> PrefectFlow: ...
@overload
def flow(**options: Any) -> Callable[[FlowFunction], PrefectFlow]: ...
def flow(function: FlowFunction | None = None, /, **options: Any) -> Any:
    """Make a Prefect flow of a function from `Items` to `Results`. Takes Prefect's options.

    Its further parameters are filled from the flow's `params` in params.yaml. A retry goes on
    from the recording, and pays for no call twice.
    """
    if function is None:
        return lambda function: _declare(function, options)
    return _declare(function, options)


class _Declared(PrefectFlow):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _assignment.get() or pull_step.job_here():
            return super().__call__(*args, **kwargs)
        # Another process will do the run, and with it the retries and the hooks.
        return muted(self)(*args, **kwargs)


def muted(flow: PrefectFlow, **options: Any) -> PrefectFlow:
    """The flow with no retry, time limit or hook."""
    quiet = flow.with_options(retries=0, **options)
    quiet.timeout_seconds = None
    for event in ("completion", "failure", "cancellation", "crashed", "running"):
        setattr(quiet, f"on_{event}_hooks", [])
    return quiet


def _declare(function: FlowFunction, options: dict[str, Any]) -> PrefectFlow:
    if inspect.iscoroutinefunction(function):
        raise UsageError(
            f"the flow {function.__name__} must not be async: `map` already runs items side by side"
        )

    if not isinstance(options.get("task_runner"), ThreadPoolTaskRunner | None):
        raise UsageError(
            f"the flow {function.__name__} must not be given that task_runner, whose workers would "
            f"not have its bundle; set {function.__name__}.run.task_runner in params.yaml"
        )

    def run(
        input: str | Path | None = None,
        output: str | Path | None = None,
        channel: str | None = None,
        scheduled_for: datetime | None = None,
        settings: dict[str, Any] | None = None,
        shadow: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        # A deployment's parameters have already been read, by its pull step.
        if assignment := _assignment.get():
            return _attempt(assignment, function)
        if job := pull_step.job_here():
            return _run_pulled(job)
        if settings or shadow:
            raise UsageError("settings and shadow are for a deployment with Pinfold's pull step")
        options = {"input": input, "out": output, "channel": channel, "at": scheduled_for}
        return _run_from_working_tree(function, options)

    # Not `functools.wraps`: Prefect would take the function's parameters for the flow's.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(run, attribute, getattr(function, attribute))
    declared = _Declared(run, **options)
    declared.on_completion_hooks = [*declared.on_completion_hooks, _shadow]
    vars(declared)["pinfold_function"] = function
    return declared


def function_of(value: object) -> FlowFunction | None:
    """What the user wrote, where `value` is a Pinfold flow."""
    return vars(value).get("pinfold_function") if isinstance(value, prefect.Flow) else None


def _attempt(assignment: Assignment, function: FlowFunction) -> dict[str, Any]:
    job = assignment.job
    if not job.replay:
        prefect_ui.announce(job)
    earlier = assignment.finish.end.live_calls if assignment.finish else 0
    assignment.finish = attempts.attempt(job, function, live_calls=earlier)
    end = assignment.finish.end
    if end.status != "succeeded":
        raise PinfoldError(end.reason)
    return {"run_id": end.run_id, "status": end.status, "counts": end.counts.model_dump()}


def _run_pulled(job: Job) -> dict[str, Any]:
    code.activate(job.bundle.root)
    # Prefect has loaded the flow's file under a name of its own, which no later undo could import.
    entrypoint = job.bundle.manifest.flows[job.plan.flow].entrypoint
    function = function_of(code.resolve(entrypoint, f"the flow {job.plan.flow}"))
    assert function
    assignment = Assignment(job)
    try:
        return _attempt(assignment, function)
    finally:
        if job.settings.output and assignment.finish and assignment.finish.end.results:
            outputs.write_results(job.results, job.settings.output, job.store)


def _shadow(flow: object, flow_run: FlowRun, state: object) -> None:
    """A hook, so that it begins once the run's state is final, and outside its time limit."""
    if (options := flow_run.parameters.get("shadow")) and (job := pull_step.job_here()):
        try:
            commands.run("shadow", job.plan.run_id, options=options, store=job.store.address)
        except PinfoldError as error:
            logger.warning(f"the shadow experiment stopped, which leaves the run as it is: {error}")


def _run_from_working_tree(function: FlowFunction, options: dict[str, Any]) -> dict[str, Any]:
    """This process has the working tree's code, which is not pinned, so another does the run."""
    project = Project.find(Path(inspect.getfile(function)).parent)
    for name in ("input", "out"):
        if options[name]:
            options[name] = inputs.absolute(str(options[name]), Path.cwd())
    return commands.run("run", function.__name__, options=options, cwd=project.root)


PARAMETERS = _declare(lambda items: items, {}).fn
"""What every Pinfold flow takes, as Prefect sees it."""
