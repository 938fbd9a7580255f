"""The pull step: how a deployment follows a channel, code included, with no redeploy."""

import atexit
import os
import shutil
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect import get_client, runtime
from prefect.client.schemas import FlowRun
from prefect.client.schemas.responses import DeploymentResponse

from pinfold import hashes
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import store_address
from pinfold.engine import attempts, inputs, outputs, planner
from pinfold.engine.job import Job
from pinfold.errors import PinfoldError, UsageError
from pinfold.processes.children import Child
from pinfold.records.bundles import FROZEN
from pinfold.records.encoding import Part
from pinfold.records.runs import Input, Plan
from pinfold.specs import RunSettings
from pinfold.store import Store, channels, runs

WATCHER = "pinfold.watch"
_NOTE = f"{FROZEN}/pulled.json"


class _Pulled(Part):
    """For the flow, which Prefect starts as another program."""

    plan: Plan
    settings: RunSettings


def pull(store: str | None = None) -> dict[str, str]:
    """A Prefect pull step that resolves the run's channel once, and materialises that bundle.

    `store` is used where the worker has no `PINFOLD_STORE`. `pinfold deploy` fills it in.
    """
    if not (store := os.environ.get("PINFOLD_STORE") or store):
        raise UsageError("this worker has no store; set PINFOLD_STORE, or use: pinfold deploy")
    os.environ["PINFOLD_STORE"] = store
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(runtime.flow_run.id))
        assert flow_run.deployment_id
        deployment = client.read_deployment(flow_run.deployment_id)
    if deployment.entrypoint == WATCHER:
        return {"directory": str(Path.cwd())}
    scratch = Path(tempfile.mkdtemp(prefix="pinfold-", dir=Path.cwd()))
    try:
        job = _job(Store(store_address(None)), flow_run, deployment, scratch)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    _stand_in_for_entrypoint(job, deployment.entrypoint or "")
    (job.bundle.root / _NOTE).write_text(
        _Pulled(plan=job.plan, settings=job.settings).model_dump_json()
    )
    return {"directory": str(job.bundle.root)}


def job_here() -> Job | None:
    """The job that the pull step left in the working directory."""
    return _job_in(Path.cwd()) if Path(_NOTE).exists() else None


@cache
def _job_in(root: Path) -> Job:
    pulled, scratch = _Pulled.model_validate_json((root / _NOTE).read_bytes()), root.parent
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    store = Store(store_address(None))
    return Job(
        store, pulled.plan, Bundle.open(root), scratch / "input.jsonl", pulled.settings, scratch
    )


def flow_of(entrypoint: str) -> str:
    return entrypoint.replace(":", ".").rpartition(".")[2]


def run_for(store: Store, occasion: list[str]) -> tuple[str, runs.Run | None]:
    """The run id of an occasion, and the run that has pinned its bundle, if one has.

    The id follows from the occasion, so a retry, or an hour that the clocks repeat, is the same
    run. One that failed before it had an input cannot be resumed, so a new id follows it.
    """
    run_id, earlier = hashes.digest(occasion)[:16], None
    while runs.RunFolder(store, run_id).attempts():
        earlier = runs.load(store, run_id)
        if earlier.plan.input.read:
            break
        run_id = hashes.digest(run_id)[:16]
    return run_id, earlier


def occasion(deployment: DeploymentResponse, instant: datetime) -> list[str]:
    flow = flow_of(deployment.entrypoint or "")
    return [flow, deployment.name, instant.astimezone(UTC).isoformat()]


def _job(store: Store, flow_run: FlowRun, deployment: DeploymentResponse, scratch: Path) -> Job:
    given: dict[str, Any] = (deployment.parameters or {}) | flow_run.parameters
    flow, channel = flow_of(deployment.entrypoint or ""), given.get("channel") or channels.DEFAULT
    moment = _moment(given.get("scheduled_for"), flow_run, deployment)
    creator = flow_run.created_by.type if flow_run.created_by else None
    on_schedule = flow_run.auto_scheduled or creator == "SCHEDULE" or given.get("scheduled_for")
    run_id, earlier = run_for(
        store, occasion(deployment, moment) if on_schedule else [str(flow_run.id)]
    )
    output = given.get("output") and inputs.from_project_root(
        inputs.fill_time(given["output"], moment)
    )
    if output:
        outputs.check_writable(output, scratch)
    settings = planner.merge_settings(
        {}, (given.get("settings") or {}) | {"input": given.get("input"), "output": output}
    )
    if settings.input is None:
        raise UsageError(f"the deployment {deployment.name} has no parameter `input`; give it one")
    if earlier and earlier.id == run_id:
        if earlier.status == "running":
            raise UsageError(f"run {run_id} is already at work on this input")
        return planner.stored_job(earlier, settings.model_dump(), scratch)

    retried = earlier and earlier.start.prefect_run_id == str(flow_run.id)
    pin = earlier.plan if earlier and retried else channels.current(store, flow, channel)
    bundle = transfer.materialise(store, pin.bundle_id, scratch / "bundle")
    source, snapshot = inputs.from_project_root(settings.input), scratch / "input.jsonl"
    taken, failure = _prepared(store, bundle, flow, source, moment, snapshot)
    plan = Plan(
        run_id=run_id,
        flow=flow,
        bundle_id=bundle.id,
        commit=pin.commit,
        dirty=pin.dirty,
        input=taken,
        actions=True,
        channel=channel,
        scheduled_for=moment,
    )
    job = Job(store, plan, bundle, snapshot, settings, scratch)
    if failure:
        _record(job, failure)
        raise failure
    return job


def _moment(asked: str | None, flow_run: FlowRun, deployment: DeploymentResponse) -> datetime:
    """In the time zone of the deployment's schedule, so that a date in a path is the team's own."""
    zones = (getattr(each.schedule, "timezone", None) for each in deployment.schedules)
    zone = ZoneInfo(next(filter(None, zones), "UTC"))
    moment = datetime.fromisoformat(asked) if asked else flow_run.expected_start_time
    assert moment
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)


def _prepared(
    store: Store, bundle: Bundle, flow: str, source: str, moment: datetime, snapshot: Path
) -> tuple[Input, PinfoldError | None]:
    """In a child, so that even a release that kills its process leaves a failed run behind."""
    with closing(Child(bundle.root)) as child:
        answer = child.ask("prepare", store.address, bundle, flow, source, moment, snapshot)
        try:
            return answer.result(), None
        except PinfoldError as error:
            nothing = inputs.snapshot(source, [], snapshot)
            return nothing.model_copy(update={"read": False}), error


def _record(job: Job, failure: PinfoldError) -> None:
    def fail(items: object) -> Any:
        raise failure

    attempts.attempt(job, fail)


def _stand_in_for_entrypoint(job: Job, entrypoint: str) -> None:
    """A bundle may keep its flow in another file than the one that was deployed."""
    path, _, name = entrypoint.rpartition(":")
    module, _, attribute = job.bundle.manifest.flows[job.plan.flow].entrypoint.partition(":")
    file = job.bundle.root / path
    if path and file.resolve().is_relative_to(job.bundle.root.resolve()) and not file.exists():
        hashes.save([f"from {module} import {attribute} as {name}\n".encode()], file)
