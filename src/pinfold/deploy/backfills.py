"""Queueing the runs that a deployment's schedule missed."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound

from pinfold.bundles.project import Project
from pinfold.deploy.deployments import FILE, in_zone, prefect_client, read_deployments
from pinfold.errors import UsageError, suggest
from pinfold.flows import pull_step
from pinfold.prefect_api import internals
from pinfold.store import Store

_MAX_RUNS = 1000


def backfill(
    project: Project, store: Store, name: str, start: datetime, end: datetime
) -> list[dict[str, str]]:
    """Queue a run for each time of the schedule from `start` up to `end` that has had none."""
    found = (each for each, *_ in read_deployments(project))
    known = {each.name: each for each in found if each.entrypoint != pull_step.WATCHER}
    if name not in known:
        raise UsageError(f'{FILE} has no deployment "{name}"; {suggest(name, known)}')
    flow = pull_step.flow_name(known[name].entrypoint).replace("_", "-")
    with prefect_client() as client:
        try:
            deployment = client.read_deployment_by_name(f"{flow}/{name}")
        except ObjectNotFound:
            raise UsageError(f"{flow}/{name} is not deployed yet; run: pinfold deploy") from None
        times = _scheduled_times(deployment, start, end)
        return [_queue_run(client, store, deployment, each) for each in times]


def _scheduled_times(
    deployment: DeploymentResponse, start: datetime, end: datetime
) -> list[datetime]:
    """The past times in the range. A bound with no offset is in the schedule's time zone."""
    found: set[datetime] = set()
    for each in deployment.schedules:
        zone = ZoneInfo(getattr(each.schedule, "timezone", None) or "UTC")
        first, last = in_zone(start, zone), in_zone(end, zone)
        if last <= first:
            raise UsageError("--until must be later than --from")
        before = min(last, datetime.now(UTC)) - timedelta(microseconds=1)
        dates = asyncio.run(internals.schedule_dates(each.schedule, first, before, _MAX_RUNS + 1))
        found |= {date.astimezone(UTC) for date in dates if first <= date <= before}
    if len(found) > _MAX_RUNS:
        raise UsageError(f"that is over {_MAX_RUNS:,} runs; take a shorter range")
    return sorted(found)


def _queue_run(
    client: SyncPrefectClient, store: Store, deployment: DeploymentResponse, instant: datetime
) -> dict[str, str]:
    run_id, earlier = pull_step.find_slot_run(store, pull_step.schedule_slot(deployment, instant))
    state = earlier.status if earlier and earlier.id == run_id else "queued"
    if state == "queued":
        queue = partial(
            client.create_flow_run_from_deployment,
            deployment.id,
            parameters={"scheduled_for": instant.isoformat()},
        )
        queued = queue(idempotency_key=f"backfill {run_id}")
        # One that died before it had a run would hold the key for good.
        while queued.state and queued.state.is_final() and not queued.state.is_completed():
            queued = queue(idempotency_key=f"backfill {run_id} after {queued.id}")
    return {"scheduled_for": instant.isoformat(), "run_id": run_id, "status": state}
