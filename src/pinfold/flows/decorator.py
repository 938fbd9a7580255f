"""`@pinfold.flow`: a Prefect flow whose every try is one attempt at a recorded run."""

import inspect
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, overload

import prefect
from prefect.client.schemas import FlowRun
from prefect.exceptions import PausedRun
from prefect.task_runners import ThreadPoolTaskRunner

from pinfold.bundles.project import Project
from pinfold.engine import inputs, loader
from pinfold.engine.steps.items import Results
from pinfold.engine.waiting import WAITING
from pinfold.errors import PinfoldError, UsageError
from pinfold.flows import launcher, pull_step
from pinfold.log import logger
from pinfold.prefect_api import internals, waiting
from pinfold.processes import commands

FlowFunction = Callable[..., Results]
PrefectFlow = prefect.Flow[..., dict[str, Any]]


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


class _PinfoldFlow(PrefectFlow):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if pull_step.pulled_job():
            return super().__call__(*args, **kwargs)
        # Another process will do the run, and with it the retries and the hooks.
        try:
            return internals.without_side_effects(self)(*args, **kwargs)
        except PausedRun as waits:
            return internals.result_of(waits.state)


def _declare(function: FlowFunction, options: dict[str, Any]) -> PrefectFlow:
    name = function.__name__
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"the flow {name} must not be async: `map` is already concurrent")
    if not isinstance(options.get("task_runner"), ThreadPoolTaskRunner | None):
        raise UsageError(
            f"the flow {name} must not be given that task_runner, whose workers would not have "
            f"its bundle; set {name}.run.task_runner in params.yaml"
        )

    # A deployment and a call from Python come here. `launcher` replaces it with a job's attempt.
    def run(
        input: str | Path | None = None,
        output: str | Path | None = None,
        channel: str | None = None,
        scheduled_for: datetime | None = None,
        settings: dict[str, Any] | None = None,
        shadow: dict[str, Any] | None = None,
    ) -> Any:
        if job := pull_step.pulled_job():  # The pull step has read the parameters already.
            return launcher.run_deployed(job)
        if settings or shadow:
            raise UsageError("settings and shadow are for a deployment with Pinfold's pull step")
        options = {"input": input, "out": output, "channel": channel, "at": scheduled_for}
        return _run_from_working_tree(function, options)

    # Not `functools.wraps`: Prefect would take the function's parameters for the flow's.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(run, attribute, getattr(function, attribute))
    options = options | {"on_completion": [*(options.get("on_completion") or ()), _run_shadow]}
    declared = _PinfoldFlow(run, **options)
    vars(declared)[loader.FLOW_FUNCTION] = function
    return declared


def _run_shadow(flow: object, flow_run: FlowRun, state: object) -> None:
    """A hook, so that it begins once the run's state is final, and outside its time limit."""
    if (options := flow_run.parameters.get("shadow")) and (job := pull_step.pulled_job()):
        try:
            commands.run("shadow", job.plan.run_id, options=options, store=job.store.address)
        except PinfoldError as error:
            logger.warning(f"the shadow experiment stopped, and the run is unaffected: {error}")


def _run_from_working_tree(function: FlowFunction, options: dict[str, Any]) -> object:
    """This process has the working tree's code, which is not pinned, so another does the run."""
    project = Project.find(Path(inspect.getfile(function)).parent)
    for name in ("input", "out"):
        if options[name]:
            options[name] = inputs.absolute(str(options[name]), Path.cwd())
    try:
        return commands.run("run", function.__name__, options=options, cwd=project.root)
    except commands.CommandFailed as stopped:
        if stopped.exit_status != WAITING:
            raise
        run_id = stopped.answer["run_id"]
        logger.warning(message := f"run {run_id} has not ended: {stopped}")
        return waiting.paused(run_id, message, stopped.answer)


FLOW_SIGNATURE = _declare(lambda items: items, {}).fn
"""A function with the parameters that every Pinfold flow has in Prefect."""
