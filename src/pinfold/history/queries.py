"""Read-only questions about stored runs: how one ended, what it used, and one item's steps."""

from typing import Any

from pydantic import JsonValue, computed_field, model_serializer

from pinfold import cache
from pinfold.errors import DamageError, UsageError
from pinfold.history import cases
from pinfold.history.serialization import IsoTime, NotInJson
from pinfold.log import logger
from pinfold.recording.item_tree import ItemNode, ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.bundles import BundleFile, Kind, Manifest
from pinfold.records.encoding import Part
from pinfold.records.recording import Call, Outcome, Usage
from pinfold.records.runs import ActionCounts, Counts, Plan, StepSummary, action_counts
from pinfold.records.waiting import Waiting
from pinfold.store import batches, liveness
from pinfold.store.runs import Run, RunStatus

MOST_RELATIVES = 1000


class RunSummary(Plan):
    """A run's plan and how it ended, read without its recording or its results."""

    status: RunStatus
    reason: str | None
    counts: Counts
    live_calls: int
    unrecorded_connections: int
    usage: Usage | None
    started_at: IsoTime
    ended_at: IsoTime | None
    started_by: str
    attempt: int
    undone: bool
    """An undo has begun, so some or all of its actions are no longer in effect."""
    erased: int
    """How many of its items have been erased."""
    waiting: Waiting | None
    has_results: NotInJson[bool]


class ArtifactVersion(Part):
    md5: str
    sha256: str
    kind: Kind
    name: str
    path: str

    @classmethod
    def of(cls, file: BundleFile) -> "ArtifactVersion":
        return cls(**dict(file, path=file.project_path))


class EnvironmentVersions(Part):
    platform: str
    python: str
    distributions: dict[str, str]


class RunDetails(RunSummary):
    """A run with its steps, its settings and the exact versions that it used."""

    prefect_run_id: str | None
    params: dict[str, JsonValue]
    settings: dict[str, JsonValue]
    steps: list[StepSummary]
    artifacts: list[ArtifactVersion]
    environment: EnvironmentVersions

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
    usage: Usage
    """With that of all its parts and members, and of the rows left out."""
    parent: str | None
    groups: list[str]
    """Those that it is a member of."""
    parts: "list[ItemHistory]"
    members: "list[ItemHistory]"
    left_out: "list[ItemHistory]"
    """The other input items of a group's case, which were not accepted."""
    unlisted: int
    """How many of its parts and members are not here, beyond `MOST_RELATIVES` in all."""
    stopped: NotInJson[bool]


def run_summary(run: Run) -> RunSummary:
    end = run.end
    return RunSummary(
        **dict(run.plan),
        status=run.status,
        reason=end.reason if end else None,
        counts=end.counts if end else Counts(),
        live_calls=end.live_calls if end else 0,
        unrecorded_connections=end.unrecorded_connections if end else 0,
        usage=end.usage if end and end.results and not end.waiting else None,
        waiting=end.waiting if end else None,
        started_at=run.start.started_at,
        ended_at=end.ended_at if end else None,
        started_by=liveness.identity_of(run.start.started_by),
        attempt=run.start.attempt,
        undone=run.folder.undo_begun(),
        erased=run.erased,
        has_results=bool(end and end.results),
    )


def run_details(run: Run, manifest: Manifest | None = None) -> RunDetails:
    """Describe a run in full. Its bundle's manifest is read from the store unless it is given."""
    manifest = manifest or run.folder.store.manifest(run.plan.bundle_id)
    summary, start, environment = run_summary(run), run.start, run.start.environment
    versions = {name: each.version for name, each in environment.distributions.items()}
    # A batch may have answered a request that no step then took.
    of_steps = None if start.attempt > 1 and batches.load(run.folder) else summary.usage
    return RunDetails(
        **dict(summary, usage=of_steps or _recorded_usage(run)),
        prefect_run_id=start.prefect_run_id,
        params=manifest.flow_params(run.plan.flow),
        settings=start.settings,
        steps=run.end.steps if run.end else [],
        artifacts=list(map(ArtifactVersion.of, manifest.artifacts)),
        environment=EnvironmentVersions(**dict(environment, distributions=versions)),
    )


def _recorded_usage(run: Run) -> Usage | None:
    """A run that stopped in mid-step has paid for calls that only its recording knows of."""
    try:
        return Recording.of(run).usage()
    except DamageError:
        return None


def item_history(run: Run, item: str) -> ItemHistory:
    """An item's steps, with its parts and members. The empty id means the flow's own calls."""
    tree = ItemTree(Recording.of(run))
    root = tree.find(item)
    # No group is made where none of its rows was accepted, so then its name has no outcome.
    if run.end and run.end.grouped_by and (root.members or not tree.outcomes(root)):
        root.left_out = list(map(tree.input, _rows_left_out(run, root)))
    # Where there are too many to list, those that went wrong come first.
    relatives = sorted(root.with_descendants()[1:], key=lambda n: tree.status(n) == "accepted")
    listed = set(relatives[:MOST_RELATIVES])

    def history(node: ItemNode) -> ItemHistory:
        kinds = node.parts, node.members, node.left_out
        parts, members, left_out = ([history(n) for n in each if n in listed] for each in kinds)
        return ItemHistory(
            id=tree.name(node),
            steps=item_steps(tree, node),
            usage=tree.usage(node),
            parent=tree.name(node.parent) if node.parent else None,
            groups=list(map(tree.name, node.groups)),
            parts=parts,
            members=members,
            left_out=left_out,
            unlisted=sum(each not in listed for kind in kinds for each in kind),
            stopped=tree.status(node) != "accepted",
        )

    found = history(root)
    if not (found.steps or found.parent or found.groups or found.left_out):
        raise UsageError(f'run {run.id} recorded nothing about an item "{item}"; check its id')
    return found


def _rows_left_out(run: Run, node: ItemNode) -> list[str]:
    taken = set(node.input_ids())
    with cache.scratch() as scratch:
        named = (each.case for each in cases.of_run(run, scratch) if each.case.id == node.id)
        return [row.id for row in cases.rows_in(named) if row.id not in taken]


def item_steps(tree: ItemTree, node: ItemNode) -> list[ItemStep]:
    return [ItemStep(step=s, outcome=found, calls=calls) for s, found, calls in tree.history(node)]


def run_guarantees(run: Run) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """What the gate enforces, in sentences: by agent, and by policy of a computed output."""
    from pinfold.bundles import transfer
    from pinfold.gate import guarantees
    from pinfold.history.flow_shape import shape_of_flow

    with cache.scratch() as scratch:
        bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch)
        catalog, root, shape = bundle.catalog, bundle.root, shape_of_flow(bundle, run.plan.flow)
        agents = bundle.manifest.flows[run.plan.flow].agents or list(catalog.agents)
        if None in shape.policies:
            logger.warning("the flow computes the name of an output's policy, so that is not shown")
        return guarantees.describe(
            catalog, root, agents, splits=shape.splits, merges=shape.merges
        ), {
            name: guarantees.describe_computed(catalog.policies[name], root, merges=shape.merges)
            for name in filter(None, shape.policies)
        }
