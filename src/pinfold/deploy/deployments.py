"""Reading the deployments in prefect.yaml, and registering them with the Prefect server."""

import inspect
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import construct_schedule
from prefect.exceptions import ObjectNotFound, PrefectException
from pydantic import BaseModel, JsonValue, PositiveFloat, ValidationError

from pinfold import tables, yaml_reader
from pinfold.bundles.project import Project
from pinfold.databases.address import TableAddress, check_place, is_table
from pinfold.deploy import watch_flow
from pinfold.engine import inputs, outputs, planner
from pinfold.errors import ServiceError, UsageError, suggest
from pinfold.flows import decorator, pull_step
from pinfold.log import logger
from pinfold.prefect_api import internals, outages, server
from pinfold.specs import Spec
from pinfold.store import Store

FILE = "prefect.yaml"
_STEP = "pinfold.pull"
_ANCHOR = "2024-01-01"
"""The default anchor of an interval. Prefect's is the time of the deploy, which moves the runs."""


class _Schedule(Spec):
    cron: str | None = None
    interval: PositiveFloat | None = None
    anchor_date: str | None = None
    rrule: str | None = None
    timezone: str | None = None
    active: bool = True


class _Pool(Spec):
    name: str
    work_queue_name: str | None = None
    job_variables: dict[str, JsonValue] = {}


class Deployment(Spec):
    """The part of Prefect's format that Pinfold registers. `prefect deploy` reads the whole."""

    name: str
    entrypoint: str
    description: str | None = None
    tags: list[str] = []
    parameters: dict[str, JsonValue] = {}
    schedules: list[_Schedule] = []
    work_pool: _Pool
    concurrency_limit: int | None = None
    paused: bool = False
    pull: list[JsonValue] | None = None


class _File(BaseModel):
    pull: list[dict[str, JsonValue]] | None = None
    deployments: list[dict[str, JsonValue]] = []


@dataclass(frozen=True)
class RegisteredDeployment:
    name: str
    id: str
    pool: str
    schedules: list[str]
    paused: bool


def read_deployments(project: Project) -> Iterator[tuple[Deployment, yaml_reader.Document, int]]:
    """The deployments that use Pinfold's pull step. Any others are Prefect's to deploy."""
    document = yaml_reader.load(project.root / FILE, FILE)
    file = document.validate(_File)
    for number, each in enumerate(file.deployments):
        steps: Any = each.get("pull") or file.pull or []
        if any(_STEP in step for step in steps):
            if len(steps) > 1:
                where = document.where("deployments", number)
                raise UsageError(f"{where}: it has other pull steps too; use `prefect deploy`")
            yield document.validate(Deployment, "deployments", number), document, number


@contextmanager
def prefect_client() -> Iterator[SyncPrefectClient]:
    if not server.configured_url():
        raise UsageError("set PREFECT_API_URL to a Prefect server, or use: pinfold serve")
    if problem := server.connection_problem():
        raise ServiceError(problem)
    try:
        with outages.bounded(), get_client(sync_client=True) as client:
            yield client
    except (httpx.HTTPError, PrefectException) as error:
        raise ServiceError(f"the Prefect server failed: {outages.describe(error)}") from None


def deploy(project: Project, store: Store, pool: str | None = None) -> list[RegisteredDeployment]:
    """Register the deployments, once all are valid. No code is imported or uploaded."""
    planned = [(found[0], _validate(project, *found)) for found in read_deployments(project)]
    if not planned:
        raise UsageError(f"{FILE} has no deployment whose pull step is {_STEP}; add one")
    deployed = []
    with prefect_client() as client:
        for each, (flow, fields) in planned:
            name = _ensure_pool(client, pool or each.work_pool.name)
            title = f"{flow}/{each.name}"
            paused, schedules = _keep_pauses(client, title, each.paused, fields.pop("schedules"))
            identity = client.create_deployment(
                flow_id=client.create_flow_from_name(flow),
                work_pool_name=name,
                work_queue_name=each.work_pool.work_queue_name,
                job_variables=each.work_pool.job_variables,
                pull_steps=[{_STEP: {"store": store.address.public_url}}],
                **each.model_dump(include={"name", "entrypoint", "description", "tags"}),
                concurrency_limit=each.concurrency_limit,
                paused=paused,
                schedules=schedules,
                **fields,
            )
            described = [
                _describe_schedule(written) + ("" if sent.active else ", off")
                for written, sent in zip(each.schedules, schedules, strict=True)
            ]
            deployed.append(RegisteredDeployment(title, str(identity), name, described, paused))
    return deployed


def _keep_pauses(
    client: SyncPrefectClient, title: str, paused: bool, schedules: list[DeploymentScheduleCreate]
) -> tuple[bool, list[DeploymentScheduleCreate]]:
    """The file can pause a deployment or a schedule. Only an operator resumes one."""
    try:
        before = client.read_deployment_by_name(title)
    except ObjectNotFound:
        return paused, schedules
    if before.paused and not paused:
        logger.warning(f"{title} is paused in Prefect, and stays so; resume it in Prefect's UI")
    written = [each.schedule for each in schedules]
    # A schedule has no name, so a new one may be an edit of any that is gone.
    gone = [each for each in before.schedules if each.schedule not in written]
    kept = []
    for each in schedules:
        earlier = [old for old in before.schedules if old.schedule == each.schedule] or gone
        active = each.active and all(old.active for old in earlier)
        kept.append(each if active == each.active else each.model_copy(update={"active": active}))
    if kept != schedules:
        logger.warning(
            f"a schedule of {title} is paused in Prefect, and stays so; to resume it: "
            f"prefect deployment schedule resume {shlex.quote(title)} SCHEDULE_ID"
        )
    return paused or before.paused, kept


def _validate(
    project: Project, each: Deployment, document: yaml_reader.Document, number: int
) -> tuple[str, dict[str, Any]]:
    """The Prefect flow's name, and the deployment's parameters and schedules."""

    def where(*keys: str | int) -> str:
        return str(document.where("deployments", number, *keys))

    parameters: dict[str, Any] = dict(each.parameters)
    if each.entrypoint == pull_step.WATCHER:
        name, function, needed = watch_flow.watch.name, watch_flow.watch.fn, "flow"
    else:
        name, function, needed = (
            pull_step.flow_name(each.entrypoint),
            decorator.FLOW_SIGNATURE,
            "input",
        )
        file = project.root / each.entrypoint.rpartition(":")[0]
        if not (file.is_file() and name in re.findall(r"\w+", file.read_text(errors="replace"))):
            raise UsageError(f"{where('entrypoint')}: it must be a flow's FILE:FUNCTION")
        # A worker has no params.yaml, so the run settings travel with the deployment.
        settings = project.section(name).run.model_dump(mode="json", exclude_defaults=True)
        parameters = {key: settings.pop(key, None) for key in ("input", "output")} | parameters
        parameters["settings"] = settings | (parameters.get("settings") or {})
        incremental = planner.merge_settings({}, parameters["settings"]).incremental
        try:
            _check_places(str(parameters["input"]), parameters["output"], incremental=incremental)
        except UsageError as error:
            raise UsageError(f"{where('parameters')}: {error}") from None
    known = inspect.signature(function).parameters
    if unknown := parameters.keys() - known.keys():
        key = min(unknown)
        raise UsageError(f'{where("parameters", key)}: unknown key "{key}"; {suggest(key, known)}')
    if not parameters.get(needed):
        raise UsageError(f'{where("parameters")}: "{needed}" is missing; add it')
    return name.replace("_", "-"), {
        "parameters": parameters,
        "parameter_openapi_schema": internals.openapi_schema(function),
        "schedules": [_schedule(s, where("schedules", n)) for n, s in enumerate(each.schedules)],
    }


def _check_places(source: str, output: object, *, incremental: bool) -> None:
    check_place(source)
    if output:
        inputs.check_output(place := str(output), incremental=incremental)
        if is_table(place):
            TableAddress.parse(place).check_output()
        else:
            tables.check_format(PurePath(place))
        outputs.check_not_input(source, place)


def _schedule(schedule: _Schedule, where: str) -> DeploymentScheduleCreate:
    given = schedule.model_dump(exclude={"active"})
    try:
        zone = ZoneInfo(schedule.timezone or "UTC")
        if schedule.interval:
            anchor = datetime.fromisoformat(schedule.anchor_date or _ANCHOR)
            given["anchor_date"] = in_zone(anchor, zone)
        built = construct_schedule(**given)
    except ZoneInfoNotFoundError:
        advice = suggest(schedule.timezone or "", available_timezones())
        raise UsageError(f'{where}: unknown time zone "{schedule.timezone}"; {advice}') from None
    except ValueError as error:
        said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise UsageError(f"{where}: {said.removeprefix('Value error, ')}") from None
    return DeploymentScheduleCreate(schedule=built, active=schedule.active)


def in_zone(moment: datetime, zone: ZoneInfo) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _describe_schedule(schedule: _Schedule) -> str:
    timing = schedule.cron or schedule.rrule or f"every {schedule.interval:g} s"
    return f"{timing} ({schedule.timezone or 'UTC'})"


def _ensure_pool(client: SyncPrefectClient, name: str) -> str:
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        from prefect.workers.process import ProcessWorker

        template = ProcessWorker.get_default_base_job_template()
        pool = WorkPoolCreate(name=name, type="process", base_job_template=template)
        client.create_work_pool(pool)
    return name
