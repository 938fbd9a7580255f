"""Planning a job from what the user asked for: a new run, a resume, a rerun or a replay."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pinfold.bundles import dvc_pipeline, transfer, workspace
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.project import Project
from pinfold.bundles.workspace import Origin
from pinfold.databases.address import check_place, fill_channel, is_table
from pinfold.engine import file_inputs, inputs
from pinfold.engine.job import INPUT, Job
from pinfold.errors import UsageError, suggest
from pinfold.log import logger
from pinfold.records.encoding import now
from pinfold.records.runs import Plan
from pinfold.specs import RunSettings
from pinfold.store import Store, audit, input_files, runs


@dataclass(frozen=True)
class PinnedBundle:
    """A private copy of a bundle, and where it came from."""

    bundle: Bundle
    origin: Origin
    project: Project | None
    """Where run settings, input paths and eval suites are looked up."""
    neighbour: str | None = None
    channel: str | None = None
    exported: bool = False
    """`project` is a copy of a past commit."""


def pin(
    project: Project, revision: str | None, scratch: Path, flow: str | None = None
) -> PinnedBundle:
    """The working tree's bundle, or a commit's. It may matter for which flow."""
    if revision is None:
        bundle, origin = workspace.pin(project, scratch / "bundle", flow=flow)
        pushed = project.remote if not dvc_pipeline.inside_stage() else None
        return PinnedBundle(bundle, origin, project, pushed.url if pushed else None)
    past, commit = workspace.export(project, revision, scratch / "tree", flow)
    bundle, _ = workspace.pin(past, scratch / "bundle", flow=flow, push=False)
    return PinnedBundle(bundle, Origin(commit, dirty=False), past, exported=True)


def choose_flow(name: str | None, flows: Mapping[str, object]) -> str:
    if name is None and len(flows) == 1:
        return next(iter(flows))
    if name is None:
        raise UsageError(f"say which flow: {', '.join(flows)}")
    if name not in flows:
        raise UsageError(f'there is no flow "{name}"; {suggest(name, flows)}')
    return name


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> RunSettings:
    """The settings with the overrides applied. Any that this version no longer has are dropped."""
    known = {name: value for name, value in settings.items() if name in RunSettings.model_fields}
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        return RunSettings.model_validate(known | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f'the run setting "{first["loc"][0]}": {first["msg"]}') from None


def settings_of(project: Project | None, flow: str, overrides: Mapping[str, Any]) -> RunSettings:
    return merge_settings(project.section(flow).run.model_dump() if project else {}, overrides)


def new_job(
    store: Store,
    pinned: PinnedBundle,
    flow: str | None,
    overrides: Mapping[str, Any],
    scratch: Path,
    *,
    actions: bool,
    at: datetime | None = None,
    only: inputs.Selection | None = None,
) -> Job:
    """An input given in `overrides` is a path from here; one in params.yaml, from the project."""
    manifest, project = pinned.bundle.manifest, pinned.project
    flow = choose_flow(flow, manifest.flows)
    settings = settings_of(project, flow, overrides)
    if not overrides.get("task_runner"):
        _warn_of_unused_workers(flow, settings)
    if (source := settings.input) is None:
        raise UsageError(f"the flow {flow} has no input; pass --input, or set {flow}.run.input")
    check_place(source)
    base = project.root if project and not overrides.get("input") else Path.cwd()
    place, _ = file_inputs.split_glob(str(base / source))
    if pinned.exported and not overrides.get("input") and not Path(place).exists():
        base = inputs.project_root()  # A past commit, whose input was never in git or DVC.
    in_stage = dvc_pipeline.inside_stage()
    if project and in_stage:
        dvc_pipeline.warn_of_untracked_input(project, [file_inputs.split_glob(source)[0] or "."])
    # To ask for certain items, or for a past run's, is to want them run.
    named = (only and only.ids) or source.startswith("run:")
    if named and not overrides.get("incremental"):
        settings = settings.model_copy(update={"incremental": False})
    inputs.check_output(settings.output, incremental=settings.incremental)
    spec = inputs.InputSpec.of(source, moment := at or now(), settings, flow, pinned.channel)
    spec = dataclasses.replace(spec, only=only or inputs.Selection())
    taken = inputs.read_input(spec, base, store, pinned.bundle, flow, scratch / INPUT)
    if project and in_stage and settings.files:
        with input_files.Origins(scratch / INPUT) as origins:
            dvc_pipeline.warn_of_untracked_input(project, origins)
    # The configured output is for the flow's real, whole and present work.
    explicit_only = not actions or only or taken.source.startswith("run:")
    output = overrides.get("output") if explicit_only else settings.output
    output = output and inputs.fill_time(fill_channel(output, pinned.channel), moment)
    configured = project.section(flow).run.output if project else None
    if is_table(output) and overrides.get("input") and not overrides.get("output"):
        _check_has_ids(scratch / INPUT, source, str(output))
    if is_table(output) and not actions:
        logger.warning(f"a dry run writes no table, so {output} is left as it is")
        output = None
    settings = settings.model_copy(update={"output": output})
    plan = Plan(
        run_id=runs.new_id(),
        flow=flow,
        bundle_id=manifest.id,
        commit=pinned.origin.commit,
        dirty=pinned.origin.dirty,
        input=taken,
        actions=actions and settings.actions,
        dry_run=not actions,
        skips_output=bool(explicit_only and configured),
        channel=pinned.channel,
        scheduled_for=at,
    )
    return Job(store, plan, pinned.bundle, settings, scratch, neighbour=pinned.neighbour)


def _check_has_ids(snapshot: Path, source: str, table: str) -> None:
    with snapshot.open("rb") as file:
        first = json.loads(file.readline() or "{}")
    if first.get("id") == "1" and "id" not in first["fields"]:
        raise UsageError(
            f"{source} has no column id, and its row numbers would replace the rows of {table} "
            "that have those ids; give its rows ids, or use --dry-run or --out"
        )


def _warn_of_unused_workers(flow: str, settings: RunSettings) -> None:
    if settings.scheduler and settings.task_runner != "dask":
        logger.warning(f"{flow}.run.scheduler does nothing without: task_runner: dask")
    elif settings.workers and settings.task_runner == "threads":
        logger.warning(f"{flow}.run.workers does nothing without: task_runner: processes, or dask")


def stored_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    """The job of a stored run, from the store alone. Unchanged, it resumes that run."""
    store = run.folder.store
    bundle = transfer.materialise(store, run.plan.bundle_id, scratch / "bundle")
    run.download_input(scratch / INPUT)
    return Job(store, run.plan, bundle, merge_settings(run.start.settings, overrides), scratch)


def child_job(job: Job, **changes: Any) -> Job:
    """A new run whose parent is the job's, with these parts of its plan changed."""
    fresh = {"run_id": runs.new_id(), "parent": job.plan.run_id, "channel": None, "restates": None}
    fresh["parent_channel"] = job.plan.channel or job.plan.parent_channel
    return dataclasses.replace(job, plan=job.plan.model_copy(update=fresh | changes))


def resume_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    run.check_stopped()
    return stored_job(run, overrides, scratch)


def rerun_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path, *, actions: bool) -> Job:
    return child_job(stored_job(run, overrides, scratch), purpose="rerun", actions=actions)


def replay_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    audit.check_replayable(run, actions=False)
    if run.end and (run.end.cut_short or run.end.waiting):
        state = "is waiting" if run.end.waiting else "was cut short"
        raise UsageError(
            f"run {run.id} {state}, so it has no ending to replay; finish it first: "
            f"pinfold run --resume {run.id}"
        )
    return dataclasses.replace(stored_job(run, overrides, scratch), replay=run.start.attempt)
