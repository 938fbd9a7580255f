"""The records that open and close each attempt at a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from pinfold.records.bundles import Blob
from pinfold.records.encoding import Md5, Part, Record, Sha256
from pinfold.records.recording import ActionResult, OmittedIfZero, Status, Usage
from pinfold.records.restatements import Restatement
from pinfold.records.waiting import Waiting

Purpose = Literal["run", "rerun", "fork", "trial"]
"""A `trial` is one part of an eval or an experiment, and is not listed among the runs."""
StepKind = Literal["agent", "action", "field", "output", "split", "join", "group"]
Ending = Literal["succeeded", "failed", "interrupted", "waiting"]

OMITTED_IF_NONE = Field(exclude_if=lambda value: value is None)
"""An older record must encode to its own bytes again, since other records hold their hash."""
OmittedIfFalse = Annotated[bool, Field(exclude_if=lambda value: not value)]


class Distribution(Part):
    version: str
    url: str | None = None
    """Where it was installed from, if not from an index."""
    editable: bool = False


class Environment(Part):
    platform: str
    python: str
    distributions: dict[str, Distribution]
    pinfold: Blob | None = None
    """A wheel of the Pinfold that ran, which no index could give back."""


class Input(Part):
    source: str
    sha256: Sha256
    items: int
    read: bool = True
    """False where a scheduled run failed before it had its input. The snapshot is then empty."""
    files: OmittedIfZero = 0
    """How many items have files. Each one's line in the snapshot lists their hashes."""
    as_of: Annotated[datetime | None, OMITTED_IF_NONE] = None
    """When reading began, by the store's clock, or the earlier time that a backfill asked for.
    Of two versions of an item, the later one counts."""
    partial: OmittedIfFalse = False
    """`--limit` or `--item` took it, so the source may have had more."""
    skipped: OmittedIfZero = 0
    """How many more the source had, which an incremental run left out."""
    from_run: Annotated[str | None, OMITTED_IF_NONE] = None
    """For `results:FLOW`, the run whose results these are."""
    earlier_runs: Annotated[list[str], Field(exclude_if=lambda ids: not ids)] = []
    """Where that run had only some of its flow's items, the runs that gave the others."""


class Plan(Part):
    """What a run executes. It is the same in every attempt."""

    run_id: str
    flow: str
    bundle_id: Sha256
    commit: str | None
    dirty: bool
    input: Input
    actions: bool
    """Whether actions take effect."""
    dry_run: OmittedIfFalse = False
    """It was asked to leave no mark. A staging run takes no action either, and is no dry run."""
    skips_output: OmittedIfFalse = False
    """It leaves the flow's configured output alone, as with `--limit`, so it finishes no item."""
    purpose: Purpose = "run"
    parent: str | None = None
    """The run that this one repeats or forks, or the experiment that it is a trial of."""
    channel: str | None = None
    parent_channel: Annotated[str | None, OMITTED_IF_NONE] = None
    """A rerun or a fork is no run of its parent's channel, but its actions see that one."""
    scheduled_for: datetime | None = None
    restates: Annotated[Restatement | None, OMITTED_IF_NONE] = None


class Process(Part):
    user: str
    host: str
    pid: int
    born: float
    namespace: Annotated[str | None, OMITTED_IF_NONE] = None
    """Stands for the machine, its boot and the PID namespace. Only there does `pid` name it."""
    start_ticks: Annotated[int | None, OMITTED_IF_NONE] = None
    """Its start by a clock that cannot be set. This tells it from a later one with its pid."""


class Start(Record):
    plan: Plan
    attempt: int
    started_at: datetime
    started_by: Process
    prefect_run_id: str | None
    settings: dict[str, JsonValue]
    environment: Environment


class Counts(Part):
    accepted: int = 0
    rejected: int = 0
    errored: int = 0

    @property
    def total(self) -> int:
        return self.accepted + self.rejected + self.errored

    def plus(self, status: Status) -> "Counts":
        return self.model_copy(update={status: getattr(self, status) + 1})

    def __str__(self) -> str:
        return f"{self.accepted:,} accepted, {self.rejected:,} rejected, {self.errored:,} errored"


class ActionCounts(Part):
    """What became of the requests of one action."""

    taken: int = 0
    done_before: int = 0
    done_on: dict[str, int] = {}
    """Those of `done_before` that another channel did, by its name. "" is a run with no channel."""
    off: int = 0
    without_output: int = 0
    """Accepted items that were passed over, since no agent had given them an output."""

    @classmethod
    def of(cls, effect: ActionResult) -> "ActionCounts":
        return cls(
            taken=int(effect.effect == "done"),
            done_before=int(effect.effect == "done before"),
            done_on={} if effect.channel is None else {effect.channel: 1},
            off=int(effect.effect == "off"),
        )

    def __add__(self, other: "ActionCounts") -> "ActionCounts":
        return ActionCounts(
            taken=self.taken + other.taken,
            done_before=self.done_before + other.done_before,
            done_on=Counter(self.done_on) + Counter(other.done_on),
            off=self.off + other.off,
            without_output=self.without_output + other.without_output,
        )


class Escalation(Part):
    """What later steps did with the items that a step stopped."""

    items: int
    """How many were tried again."""
    rescued: int
    """How many of the step's stops a `merge` replaced. They do not count against its policy."""
    usage: Usage


def base_name(step: str) -> str:
    """A step's name without the number of a repeated use: `classify` for `classify#2`."""
    return step.partition("#")[0]


class StepSummary(Part):
    name: str
    kind: StepKind
    counts: Counts = Counts()
    usage: Usage = Usage()
    asked: str | None = None
    answered_by: dict[str, int] = {}
    """For each model that answered, on how many items."""
    fallbacks: Annotated[dict[str, int], Field(exclude_if=lambda counts: not counts)] = {}
    """For each fallback pointer that answered, on how many items."""
    catches: dict[str, int] = {}
    """For each rule, on how many items it caught something, repaired or not."""
    actions: Annotated[dict[str, ActionCounts], Field(exclude_if=lambda counts: not counts)] = {}
    escalation: Annotated[Escalation | None, Field(exclude_if=lambda found: not found)] = None
    left_out: OmittedIfZero = 0
    """How many parts a `join` went on without, or items a `group`, since they were not accepted."""
    values: Annotated[dict[str, dict[str, int]] | None, OMITTED_IF_NONE] = None
    """For each enumerated field, how many accepted outputs had each value.

    A field has no counts where it had too many values, or after an erasure.
    """


def action_counts(steps: Iterable[StepSummary]) -> dict[str, ActionCounts]:
    """For each action, over all the steps."""
    totals = defaultdict[str, ActionCounts](ActionCounts)
    for step in steps:
        for name, counts in step.actions.items():
            totals[name] += counts
    return dict(totals)


class ResultsFile(Part):
    md5: Md5
    sha256: Sha256


class End(Record):
    run_id: str
    attempt: int
    ended_at: datetime
    status: Ending
    reason: str | None
    exit_status: int
    cut_short: bool = False
    """Prefect stopped the flow, at a moment that no replay could find again."""
    counts: Counts
    steps: list[StepSummary]
    live_calls: int
    unrecorded_connections: OmittedIfZero = 0
    """Those that the project's code made outside any recorded call. A replay refuses them."""
    results: ResultsFile | None
    grouped_by: Annotated[list[str | None], Field(exclude_if=lambda columns: not columns)] = []
    """Where a result stands for several input items: the input column that says which, or None."""
    waiting: Annotated[Waiting | None, OMITTED_IF_NONE] = None
    """With the status `waiting`. The counts and the results then lack the items that wait."""
    earlier: dict[str, Sha256]
    """Every start record so far, and the end records of earlier attempts, by name."""
    segments: list[str]
    """The recording's files. Each name ends in its hash."""

    @property
    def usage(self) -> Usage:
        return sum((step.usage for step in self.steps), Usage())


class Marker(Record):
    """An entry in a listing of runs. It vouches for one record of the run."""

    run_id: str
    name: str
    sha256: Sha256
