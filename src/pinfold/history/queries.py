"""Read-only questions about stored runs: which there are, what one used, and one item's steps."""

from functools import partial
from itertools import islice
from typing import Any

from pydantic import JsonValue, computed_field, model_serializer

from pinfold.errors import DamageError, UsageError
from pinfold.history.serialization import IsoTime, NotInJson
from pinfold.recording.reader import Recording
from pinfold.records.bundles import Kind, Manifest
from pinfold.records.encoding import Part
from pinfold.records.recording import Call, Outcome, Usage
from pinfold.records.runs import ActionCounts, Counts, Plan, StepSummary, action_counts
from pinfold.store import Store, runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run, RunStatus


class RunSummary(Plan):
    """A run's plan and how it ended, read from its start and end records alone."""

    status: RunStatus
    reason: str | None
    counts: Counts
    live_calls: int
    unrecorded_connections: int
    usage: Usage | None
    started_at: IsoTime
    ended_at: IsoTime | None
    has_results: NotInJson[bool]


class ArtifactVersion(Part):
    md5: str
    sha256: str
    kind: Kind
    name: str
    path: str


class EnvironmentVersions(Part):
    platform: str
    python: str
    distributions: dict[str, str]


class RunDetails(RunSummary):
    """A run with its steps, its settings and the exact versions that it used."""

    attempt: int
    started_by: str
    prefect_run_id: str | None
    params: dict[str, JsonValue]
    settings: dict[str, JsonValue]
    steps: list[StepSummary]
    artifacts: list[ArtifactVersion]
    environment: EnvironmentVersions
    undo_begun: NotInJson[bool]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def action_counts(self) -> dict[str, ActionCounts]:
        return action_counts(self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cached_share(self) -> float | None:
        """The share of the input tokens that were read from a cache. None with no counts."""
        return round(self.usage.cached_share, 4) if self.usage and self.usage.tokens else None


class ItemStep(Part):
    """What one step did with one item. A crash leaves calls with no outcome."""

    step: str
    outcome: Outcome | None
    calls: list[Call]

    @model_serializer
    def _flatten(self) -> dict[str, Any]:
        outcome = self.outcome.model_dump(exclude={"entry", "item"}) if self.outcome else {}
        public = {"kind", "name", "request", "response", "failure", "seconds"}
        private = {"model": {"response": {"native"}}}
        calls = [c.model_dump(include=public, exclude=private.get(c.kind)) for c in self.calls]
        return {"step": self.step, "status": None} | outcome | {"calls": calls}


class ItemHistory(Part):
    id: str
    steps: list[ItemStep]


def list_runs(store: Store, limit: int) -> list[RunSummary]:
    """List the newest runs. A damaged one is left out, with a warning."""
    newest = islice(runs.newest(store, page=limit), limit)
    loaded = in_parallel(partial(runs.load_unless_damaged, store), newest)
    return [run_summary(run) for run in loaded if run]


def run_summary(run: Run) -> RunSummary:
    end = run.end
    return RunSummary(
        **dict(run.plan),
        status=run.status,
        reason=end.reason if end else None,
        counts=end.counts if end else Counts(),
        live_calls=end.live_calls if end else 0,
        unrecorded_connections=end.unrecorded_connections if end else 0,
        usage=end.usage if end and end.results else None,
        started_at=run.start.started_at,
        ended_at=end.ended_at if end else None,
        has_results=bool(end and end.results),
    )


def run_details(run: Run, manifest: Manifest | None = None) -> RunDetails:
    """Describe a run in full. Its bundle's manifest is read from the store unless it is given."""
    manifest = manifest or run.folder.store.manifest(run.plan.bundle_id)
    summary, start, environment = run_summary(run), run.start, run.start.environment
    versions = {name: each.version for name, each in environment.distributions.items()}
    return RunDetails(
        **dict(summary, usage=summary.usage or _recorded_usage(run)),
        attempt=start.attempt,
        started_by=f"{start.started_by.user}@{start.started_by.host}",
        prefect_run_id=start.prefect_run_id,
        params=manifest.flow_params(run.plan.flow),
        settings=start.settings,
        steps=run.end.steps if run.end else [],
        artifacts=[ArtifactVersion(**dict(f, path=f.project_path)) for f in manifest.artifacts],
        environment=EnvironmentVersions(**dict(environment, distributions=versions)),
        undo_begun=run.folder.undo_begun(),
    )


def _recorded_usage(run: Run) -> Usage | None:
    """A run that stopped in mid-step has paid for calls that only its recording knows of."""
    try:
        return Recording.of(run).usage()
    except DamageError:
        return None


def item_history(run: Run, item: str) -> ItemHistory:
    """List the steps that touched an item. The empty id means the flow's own calls."""
    if not (found := Recording.of(run).item_history(item)):
        raise UsageError(f'run {run.id} recorded nothing about an item "{item}"; check its id')
    steps = [ItemStep(step=step, outcome=outcome, calls=calls) for step, outcome, calls in found]
    return ItemHistory(id=item, steps=steps)


def run_guarantees(run: Run) -> dict[str, list[str]]:
    """For each agent of the run, what its gate enforces, in sentences."""
    from pinfold import cache
    from pinfold.bundles import transfer
    from pinfold.gate import guarantees

    with cache.scratch() as scratch:
        bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch)
        agents = bundle.manifest.flows[run.plan.flow].agents or list(bundle.catalog.agents)
        return guarantees.describe(bundle.catalog, bundle.root, agents)
