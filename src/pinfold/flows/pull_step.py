"""The pull step: how a deployment follows a channel, code included, with no redeploy."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect import get_client, runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.responses import DeploymentResponse

from pinfold import hashes, log
from pinfold.artifacts.import_guard import ImportGuard
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import store_address
from pinfold.databases.address import check_place, fill_channel
from pinfold.engine import attempts, inputs, loader, outputs, planner
from pinfold.engine.job import INPUT, Job
from pinfold.environments import overlays
from pinfold.errors import PinfoldError, UsageError
from pinfold.log import logger
from pinfold.prefect_api import internals, waiting
from pinfold.processes import commands
from pinfold.processes.children import Child
from pinfold.records.encoding import Part
from pinfold.records.runs import Input, Plan
from pinfold.specs import RunSettings
from pinfold.store import Address, Store, channels, runs
from pinfold.store.address import adopt_store

WATCHER = "pinfold.watch"
JOB_VARIABLE = "PINFOLD_PULLED_JOB"
"""The path of the job, for the flow: Prefect starts that as another program, with our variables."""

_pulled: Job | None = None


class _JobFile(Part):
    plan: Plan
    settings: RunSettings


def pull(store: str | None = None) -> dict[str, str]:
    """A Prefect pull step that resolves the run's channel once, and materialises that bundle.

    `store` is used where the worker has no `PINFOLD_STORE`. `pinfold deploy` fills it in.
    """
    if not (store := store or os.environ.get("PINFOLD_STORE")):
        raise UsageError("this worker has no store; set PINFOLD_STORE, or use: pinfold deploy")
    adopt_store(store)
    log.to_stderr()
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(runtime.flow_run.id))
        assert flow_run.deployment_id
        deployment = client.read_deployment(flow_run.deployment_id)
        _cancel_runs_of_cancelled_flow_runs(client)
    if deployment.entrypoint == WATCHER:
        return {"directory": str(Path.cwd())}
    scratch = Path(tempfile.mkdtemp(prefix="pinfold-", dir=Path.cwd()))
    try:
        job = _plan_job(Store(store_address(None)), flow_run, deployment, scratch)
        switch = overlays.variables(overlays.for_bundle(job.bundle.root))
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    os.environ.update(switch)  # Prefect starts the flow's process with our variables.
    if switch and internals.pulls_in_engine():
        # No new process follows, and this one has imported other versions. It starts again.
        shutil.rmtree(scratch, ignore_errors=True)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    _write_entrypoint_shim(job, deployment.entrypoint or "")
    file = scratch / "job.json"
    file.write_text(_JobFile(plan=job.plan, settings=job.settings).model_dump_json())
    os.environ[JOB_VARIABLE] = str(file)
    # Prefect hands this on to that program, which imports the flow before Pinfold has a say.
    sys.path[:] = ImportGuard(job.bundle.root).search_path()
    return {"directory": str(job.bundle.root)}


def _cancel_runs_of_cancelled_flow_runs(client: SyncPrefectClient) -> None:
    """Prefect starts no process for one that is cancelled while it waits, so the next does this."""
    for run_id, flow_run in waiting.cancelled(client):
        try:
            store = Store(store_address(None))
            if not runs.RunFolder(store, run_id).attempts():
                continue  # It is another store's.
            assert flow_run.state
            # Whoever has resumed it since wants it to go on.
            if runs.load(store, run_id).start.started_at < flow_run.state.timestamp:
                commands.run("cancel", run_id, options={}, store=store.address)
                logger.info(f"Cancelled run {run_id}, since its flow run was cancelled")
            waiting.end_wait(flow_run)
        except PinfoldError as error:
            logger.warning(f"run {run_id} could not be cancelled, as its flow run was: {error}")


def pulled_job() -> Job | None:
    """The job that the pull step prepared, if this process is a deployment's flow run."""
    global _pulled
    if path := os.environ.pop(JOB_VARIABLE, None):  # Removed, so that no subprocess inherits it.
        _pulled = read_job(Path(path))
        atexit.register(shutil.rmtree, _pulled.scratch, ignore_errors=True)
    return _pulled


def read_job(path: Path) -> Job:
    file, scratch = _JobFile.model_validate_json(path.read_bytes()), path.parent
    store, bundle = Store(store_address(None)), Bundle.open(scratch / "bundle")
    return Job(store, file.plan, bundle, file.settings, scratch, preflight=False)


def flow_name(entrypoint: str) -> str:
    return entrypoint.replace(":", ".").rpartition(".")[2]


def find_slot_run(store: Store, slot: list[str]) -> tuple[str, runs.Run | None]:
    """The run id for a schedule's slot or a flow run, and the earlier run for it, if any.

    The id follows from the slot, so a retry, or an hour that the clocks repeat, is the same
    run. One that failed before it had an input cannot be resumed, so a new id follows it.
    """
    run_id, earlier = hashes.digest(slot)[:16], None
    while runs.RunFolder(store, run_id).attempts():
        earlier = runs.load(store, run_id)
        if earlier.plan.input.read:
            break
        run_id = hashes.digest(run_id)[:16]
    return run_id, earlier


def schedule_slot(deployment: DeploymentResponse, instant: datetime) -> list[str]:
    flow = flow_name(deployment.entrypoint or "")
    return [flow, deployment.name, instant.astimezone(UTC).isoformat()]


def _plan_job(
    store: Store, flow_run: FlowRun, deployment: DeploymentResponse, scratch: Path
) -> Job:
    given: dict[str, Any] = (deployment.parameters or {}) | flow_run.parameters
    flow, channel = flow_name(deployment.entrypoint or ""), given.get("channel") or channels.DEFAULT
    moment = _scheduled_time(given.get("scheduled_for"), flow_run, deployment)
    creator = flow_run.created_by.type if flow_run.created_by else None
    on_schedule = flow_run.auto_scheduled or creator == "SCHEDULE" or given.get("scheduled_for")
    slot = schedule_slot(deployment, moment) if on_schedule else [str(flow_run.id)]
    run_id, earlier = find_slot_run(store, slot)
    if waiting.is_woken(flow_run):
        if not earlier or earlier.id != run_id:
            raise UsageError(f"run {run_id}, for which this flow run waited, is not in the store")
        return planner.stored_job(earlier, {}, scratch)
    incremental = (given.get("settings") or {}).get("incremental")
    inputs.check_output(given.get("output"), incremental=bool(incremental))
    if output := given.get("output"):
        output = inputs.from_project_root(inputs.fill_time(fill_channel(output, channel), moment))
        outputs.check_destination(output, scratch)
    settings = planner.merge_settings(
        {}, (given.get("settings") or {}) | {"input": given.get("input"), "output": output}
    )
    if settings.input is None:
        raise UsageError(f"the deployment {deployment.name} has no parameter `input`; give it one")
    check_place(settings.input)
    if earlier and earlier.id == run_id:
        if earlier.status == "running":
            raise UsageError(f"run {run_id} is already running on this input")
        return planner.stored_job(earlier, settings.model_dump(), scratch)

    retried = earlier and earlier.start.prefect_run_id == str(flow_run.id)
    pin = earlier.plan if earlier and retried else channels.current(store, flow, channel)
    bundle = transfer.materialise(store, pin.bundle_id, scratch / "bundle")
    source = inputs.from_project_root(settings.input)
    spec = inputs.InputSpec.of(source, moment, settings, flow, channel)
    snapshot, overlay, error = scratch / INPUT, None, None
    try:
        overlay = overlays.for_bundle(bundle.root)
        # In a child, so that even a release that kills its process leaves a failed run behind.
        with closing(Child(bundle.root, variables=overlays.variables(overlay))) as child:
            taken = child.submit(start_up, store.address, bundle, flow, spec, snapshot).result()
    except PinfoldError as raised:
        empty = inputs.snapshot(spec.source, [], snapshot)
        taken, error = empty.model_copy(update={"read": False}), raised
    plan = Plan(
        run_id=run_id,
        flow=flow,
        bundle_id=bundle.id,
        commit=pin.commit,
        dirty=pin.dirty,
        input=taken,
        actions=settings.actions,
        channel=channel,
        scheduled_for=moment,
    )
    job = Job(store, plan, bundle, settings, scratch, preflight=False)
    if error:
        failed = replace(job, startup_error=error, startup_packages=overlays.packages(overlay))
        with attempts.prepare(failed) as runner:
            runner.attempt()
        raise error
    return job


def _scheduled_time(
    asked: str | None, flow_run: FlowRun, deployment: DeploymentResponse
) -> datetime:
    """The run's time in the schedule's time zone, so that a date in a path is the team's own."""
    zones = (getattr(each.schedule, "timezone", None) for each in deployment.schedules)
    zone = ZoneInfo(next(filter(None, zones), "UTC"))
    moment = datetime.fromisoformat(asked) if asked else flow_run.expected_start_time
    assert moment
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)


def _write_entrypoint_shim(job: Job, entrypoint: str) -> None:
    """A bundle may keep its flow in another file than the one that was deployed."""
    path, _, name = entrypoint.rpartition(":")
    module, _, attribute = job.bundle.manifest.flows[job.plan.flow].entrypoint.partition(":")
    file = job.bundle.root / path
    if path and file.resolve().is_relative_to(job.bundle.root.resolve()) and not file.exists():
        hashes.save([f"from {module} import {attribute} as {name}\n".encode()], file)


def start_up(
    address: Address, bundle: Bundle, flow: str, spec: inputs.InputSpec, target: Path
) -> Input:
    """In a child process: import the flow, and snapshot the input."""
    root = inputs.project_root()
    with loader.importing:
        loader.load_flow(bundle, flow)
        try:
            return inputs.read_input(spec, root, Store(address), bundle, flow, target)
        except UsageError as error:
            raise UsageError(f"{inputs.UNREADABLE}{error}") from None
