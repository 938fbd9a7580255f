"""`@pinfold.flow`: a Prefect flow whose every try is one attempt at a recorded run."""

import inspect
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import prefect

from pinfold.errors import PinfoldError, UsageError
from pinfold.orchestration import attempts, display
from pinfold.orchestration.attempts import FlowFunction
from pinfold.orchestration.job import Finish, Job

PrefectFlow = prefect.Flow[..., dict[str, Any]]


@dataclass
class Assignment:
    job: Job
    finish: Finish | None = None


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


def _declare(function: FlowFunction, options: dict[str, Any]) -> PrefectFlow:
    if inspect.iscoroutinefunction(function):
        raise UsageError(
            f"the flow {function.__name__} must not be async: `map` already runs items side by side"
        )

    def run(input: str | None = None) -> dict[str, Any]:
        if (assignment := _assignment.get()) is None:
            return _run_from_working_tree(function, input)
        job = assignment.job
        if not job.replay:
            display.announce(job)
        assignment.finish = attempts.attempt(job, function)
        end = assignment.finish.end
        if end.status != "succeeded":
            raise PinfoldError(end.reason)
        return {"run_id": end.run_id, "status": end.status, "counts": end.counts.model_dump()}

    # Not `functools.wraps`: Prefect would take the function's parameters for the flow's.
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(run, attribute, getattr(function, attribute))
    declared = prefect.flow(**options)(run)
    vars(declared)["pinfold_function"] = function
    return declared


def function_of(value: object) -> FlowFunction | None:
    """What the user wrote, where `value` is a Pinfold flow."""
    return vars(value).get("pinfold_function") if isinstance(value, prefect.Flow) else None


def _run_from_working_tree(function: FlowFunction, source: str | None) -> dict[str, Any]:
    """This process has the working tree's code, which is not pinned, so another does the run."""
    if source and "://" not in source:
        source = str(Path(source).absolute())
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pinfold", "run", function.__name__, "--json"]
        + ([f"--input={source}"] if source else []),
        cwd=Path(inspect.getfile(function)).parent,
        stdout=subprocess.PIPE,
    )
    summary: dict[str, Any] = json.loads(done.stdout or "{}")
    if done.returncode:
        raise PinfoldError(summary.get("reason") or summary.get("error"))
    return summary
