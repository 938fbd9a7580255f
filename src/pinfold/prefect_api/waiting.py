"""The flow run of a run that waits. It has no process, and its state is named `Waiting`.

A deployment's is Scheduled, so a worker takes it up again. A command's is Paused, since nothing
will, and is given the run's last state by whoever ends the run.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NoReturn

import httpx
from prefect import get_client, states
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, PrefectException

from pinfold.log import logger
from pinfold.prefect_api import internals, outages, server
from pinfold.records.encoding import now
from pinfold.store.runs import Run

NAME = "Waiting"
_TAG = "pinfold:waiting"
"""On a deployment's flow run from its first wait, until its run has been seen to end."""
_RUN_TAG = "run:"
_PREFETCH = timedelta(seconds=20)
"""A worker may be taking up a flow run that is due this soon, and must not be given it twice."""


def _current() -> FlowRun:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def _update(flow_run: FlowRun, *tags: str, **policy: object) -> None:
    """Add these tags, and change its policy. It keeps `_TAG` only if that is given again."""
    with get_client(sync_client=True) as client:
        latest = client.read_flow_run(flow_run.id)
        client.update_flow_run(
            latest.id,
            tags=sorted({*latest.tags} - {_TAG} | {*tags}),
            empirical_policy=latest.empirical_policy.model_copy(update=policy),
        )


def is_woken(flow_run: FlowRun | None = None) -> bool:
    """Whether it comes from `Waiting`. The retry of a run that has ended does not."""
    return _TAG in (flow_run or _current()).tags


def reschedule(run_id: str, at: datetime, message: str) -> NoReturn:
    """Leave a deployment's flow, for a worker to start it again at that time."""
    # Prefect counts no try for a flow run that is `resuming`. After a retry within this process,
    # it gives the flow run to no worker until `retry_type` changes.
    _update(_current(), _TAG, _RUN_TAG + run_id, resuming=True, retry_type="reschedule")
    state: State[Any] = states.Scheduled(name=NAME, scheduled_time=at, message=message)
    with get_client(sync_client=True) as client:
        _current().state = client.set_flow_run_state(_current().id, state).state
    # A flow that returned this state would exit with an error, which its worker calls a crash.
    raise Abort(message)


def paused(run_id: str, message: str, result: object = None) -> State[Any]:
    """The state for a command's flow to return."""
    _update(_current(), _RUN_TAG + run_id)
    return states.Paused(name=NAME, message=message, data=result)


def ended_elsewhere(run: Run) -> State[Any]:
    """The state for a flow to return whose run another process has ended, with its own hooks."""
    context = FlowRunContext.get()
    assert context
    assert context.flow
    internals.remove_hooks(context.flow)
    _update(_current(), retries=0)
    return _final_state(run)


def _final_state(run: Run) -> State[Any]:
    kinds = {"succeeded": states.Completed, "failed": states.Failed, "crashed": states.Crashed}
    reason = f": {run.end.reason}" if run.end and run.end.reason else ""
    message = f"Run {run.id} went on outside this flow run, and its status is {run.status}{reason}"
    state: State[Any] = kinds.get(run.status, states.Cancelled)(message=message, data=message)
    return state


def end_wait(flow_run: FlowRun | None = None) -> None:
    """Take it out of `cancelled`, and let a person's retry of it resume the run."""
    if is_woken(flow_run):
        _update(flow_run or _current())


def is_being_cancelled() -> bool:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(_current().id).state
    return bool(state and (state.is_cancelling() or state.is_cancelled()))


def _find(client: SyncPrefectClient, tag: str, **state: object) -> list[FlowRun]:
    wanted = FlowRunFilter.model_validate({"tags": {"all_": [tag]}, "state": state})
    return client.read_flow_runs(flow_run_filter=wanted)


def cancelled(client: SyncPrefectClient) -> Iterator[tuple[str, FlowRun]]:
    """The flow runs that were cancelled while they waited, each after its run's id."""
    for each in _find(client, _TAG, type={"any_": ["CANCELLING", "CANCELLED"]}):
        tags = (tag for tag in each.tags if tag.startswith(_RUN_TAG))
        yield from ((tag.removeprefix(_RUN_TAG), each) for tag in tags)


def wake(run: Run) -> bool:
    """Tell the run's waiting flow runs of news. Returns whether a worker will take one up.

    The store already has the news, so a server that is down costs only a warning.
    """
    if not server.configured_url():
        return False
    try:
        with outages.client_without_retries(seconds=10) as client:
            found = _find(client, _RUN_TAG + run.id, name={"any_": [NAME]})
            for each in found:
                if state := _state_after_news(each, run):
                    client.set_flow_run_state(each.id, state)
    except (httpx.HTTPError, PrefectException, RuntimeError) as error:
        logger.warning(f"Prefect may go on showing the run as waiting ({outages.describe(error)})")
        return False
    return any(each.deployment_id for each in found)


def _state_after_news(flow_run: FlowRun, run: Run) -> State[Any] | None:
    if not (due := flow_run.next_scheduled_start_time):
        return None if run.status in ("waiting", "running") else _final_state(run)
    message = flow_run.state and flow_run.state.message
    return states.Scheduled(name=NAME, message=message) if due > now() + _PREFETCH else None
