"""Comparing two bundles or runs: what the team changed, what drifted, and which results differ."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pinfold import cache, hashes
from pinfold.bundles import diff as bundle_diff
from pinfold.bundles.bundle import Bundle, code_digest
from pinfold.bundles.project import Project
from pinfold.environments import lockfile, snapshot
from pinfold.errors import UsageError
from pinfold.history import cases
from pinfold.history.cases import ResultLine
from pinfold.history.queries import RunSummary, run_summary
from pinfold.history.references import Reference, resolve
from pinfold.history.serialization import NotInJson
from pinfold.history.shares import ShareChange, share_changes
from pinfold.items import ItemState
from pinfold.progress import counted
from pinfold.recording.reader import Recording
from pinfold.records.encoding import Part
from pinfold.records.recording import Call
from pinfold.store import Store, input_files
from pinfold.store.runs import Run
from pinfold.store.runs import find as find_run

_SHORTEST_ID = 4

MOST_LISTED = 1000


class Drift(Part):
    kind: Literal["package", "python", "platform", "model", "tool"]
    name: str
    before: str | None
    after: str | None
    detail: str = ""

    @property
    def description(self) -> str:
        return self.detail or f"{self.before or 'absent'} → {self.after or 'absent'}"


class ChangedItem(Part):
    """An item's line in each of two results files. A part that one lacks is `absent` there."""

    id: str
    before: dict[str, Any]
    after: dict[str, Any]


class Agreement(Part):
    compared: int
    """Cases with the same id on both sides, and summaries where the input is the same."""
    same: int
    same_status: int
    only_before: int
    only_after: int
    changed: list[ChangedItem]
    """The lines that differ, up to `MOST_LISTED`. A case may have several."""


class DiffSide(Part):
    bundle_id: str
    run_id: str | None
    title: NotInJson[str]
    run: NotInJson[RunSummary | None]


class DiffReport(Part):
    """`drift`, `same_input` and `agreement` are None unless both sides are runs."""

    a: DiffSide
    b: DiffSide
    changes: list[bundle_diff.FileChange]
    drift: list[Drift] | None
    same_input: bool | None
    agreement: Agreement | None
    changed_files: Annotated[list[str], Field(exclude_if=lambda ids: not ids)] = []
    """The items of both runs whose files have other bytes. At most `MOST_LISTED`."""
    shares: list[ShareChange] = []
    """For two runs, each value of their enumerated fields, the one that moved furthest first."""


def diff(store: Store, project: Project | None, a: str, b: str, flow: str | None) -> DiffReport:
    """Compare two runs, channels, bundles or commits, given by name."""
    with cache.scratch() as scratch:
        return diff_references(*resolve_pair(store, project, a, b, flow, scratch))


def resolve_pair(
    store: Store, project: Project | None, a: str, b: str, flow: str | None, scratch: Path
) -> tuple[Reference, Reference]:
    """Where one side is a run, that says which flow's bundle or channel the other means."""
    for name in b, a:
        with suppress(UsageError):
            if flow is None and len(name) >= _SHORTEST_ID:
                flow = find_run(store, name.removeprefix("run:")).plan.flow
    before = resolve(a, store, project, flow, scratch / "a")
    return before, resolve(b, store, project, flow, scratch / "b")


def diff_references(a: Reference, b: Reference) -> DiffReport:
    runs = (a.run, b.run) if a.run and b.run else None
    for run in filter(None, (a.run, b.run)):
        run.warn_if_erased()
    return DiffReport(
        a=_side(a),
        b=_side(b),
        changes=bundle_diff.compare(a.bundle, b.bundle),
        drift=drift(*runs, (a.bundle, b.bundle)) if runs else None,
        same_input=runs[0].plan.input.sha256 == runs[1].plan.input.sha256 if runs else None,
        agreement=compare_results(*runs) if runs else None,
        changed_files=_changed_files(*runs) if runs else [],
        shares=share_changes(*runs) if runs else [],
    )


def _changed_files(before: Run, after: Run) -> list[str]:
    old, new = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for run, by_item in (before, old), (after, new):
        for item, file in input_files.of_run(run.folder, run.plan.input):
            by_item[item].append(file.sha256)
    return [item for item in new if item in old and old[item] != new[item]][:MOST_LISTED]


def _side(side: Reference) -> DiffSide:
    run_id, run = (side.run.id, run_summary(side.run)) if side.run else (None, None)
    return DiffSide(bundle_id=side.bundle.id, run_id=run_id, title=side.title, run=run)


def drift(before: Run, after: Run, bundles: tuple[Bundle, Bundle]) -> list[Drift]:
    """List what differs outside the bundles: packages, platform, models and tool results."""
    old, new = before.start.environment, after.start.environment
    pins = [lockfile.pins_in(each.root) for each in bundles]
    asked_for = {name for name, _ in pins[0] ^ pins[1]}
    packages = snapshot.differences(old.distributions, new.distributions)
    if old.pinfold and new.pinfold and old.pinfold != new.pinfold:
        builds = (f"build {old.pinfold.sha256[:12]}", f"build {new.pinfold.sha256[:12]}")
        packages.setdefault("pinfold", builds)
    moved = {name: pair for name, pair in packages.items() if name not in asked_for}
    found = [Drift(kind="package", name=name, before=a, after=b) for name, (a, b) in moved.items()]
    for kind in "python", "platform":
        if (was := getattr(old, kind)) != (now := getattr(new, kind)):
            found.append(Drift(kind=kind, name=kind, before=was, after=now))
    found += _model_drift(before, after)
    same_code = len({code_digest(bundle.manifest) for bundle in bundles}) == 1
    return [*found, *(_tool_drift(before, after) if same_code else ())]


def describe_drift(found: list[Drift]) -> list[str]:
    """The lines for a diagnosis. Workers differ in platform as a rule, so that is left out."""
    return [f"{d.kind} {d.name}: {d.description}" for d in found if d.kind != "platform"]


def _model_drift(before: Run, after: Run) -> Iterator[Drift]:
    earlier = {step.name: step for step in before.end.steps} if before.end else {}
    for step in after.end.steps if after.end else ():
        if (old := earlier.get(step.name)) is None or old.asked != step.asked:
            continue
        answered = [", ".join(sorted(each.answered_by)) for each in (old, step)]
        if all(answered) and answered[0] != answered[1]:
            yield Drift(kind="model", name=step.name, before=answered[0], after=answered[1])


def tool_calls(run: Run) -> Iterator[Call]:
    """The run's tool calls that succeeded."""
    recording = Recording.of(run)
    made = (call for outcome in recording.outcomes() for call in recording.calls_of(outcome))
    return (call for call in made if call.kind == "tool" and not call.failure)


def _tool_drift(before: Run, after: Run) -> Iterator[Drift]:
    """Tools that gave another answer to the same arguments."""
    answers: dict[str, set[str]] = {}
    for call in tool_calls(before):
        answers.setdefault(call.key, set()).add(hashes.digest(call.response))
    changed = Counter(
        call.name
        for call in tool_calls(after)
        if call.key in answers and hashes.digest(call.response) not in answers[call.key]
    )
    for name, number in sorted(changed.items()):
        detail = f"{counted(number, 'call')} with the same arguments got another result"
        yield Drift(kind="tool", name=name, before=None, after=None, detail=detail)


def compare_results(before: Run, after: Run) -> Agreement | None:
    """Compare two runs' results case by case. Return None if either has no results."""
    if not all(run.end and run.end.results for run in (before, after)):
        return None
    same_input = before.plan.input.sha256 == after.plan.input.sha256
    counts, changed = Counter[str](), list[ChangedItem]()
    with cache.scratch() as scratch, closing(sqlite3.connect("")) as earlier:
        earlier.execute("CREATE TABLE cases (id PRIMARY KEY, result)")
        for name, *result in _compared(before, scratch, summaries=same_input):
            earlier.execute(
                "INSERT OR REPLACE INTO cases VALUES (?, ?)", [name, json.dumps(result)]
            )
            counts["before"] += 1
        for name, status, new in _compared(after, scratch, summaries=same_input):
            row = earlier.execute("SELECT result FROM cases WHERE id = ?", [name]).fetchone()
            if row is None:
                counts["only_after"] += 1
                continue
            old_status, old = json.loads(row[0])
            differing = list(_changed_lines(old, new))
            counts.update(compared=1, same=not differing, same_status=old_status == status)
            changed += differing[: MOST_LISTED - len(changed)]
    totals = {name: int(counts[name]) for name in ("compared", "same", "same_status", "only_after")}
    return Agreement(**totals, only_before=counts["before"] - counts["compared"], changed=changed)


def _compared(
    run: Run, scratch: Path, *, summaries: bool
) -> Iterator[tuple[str, str, list[ResultLine]]]:
    """The id, status and lines of each case that has a line, and of summaries on request."""
    yield from ((x.case.id, x.status, x.lines) for x in cases.of_run(run, scratch) if x.lines)
    for line in cases.summaries(run, scratch) if summaries else ():
        yield line["id"], line["status"], [line]


def _changed_lines(before: list[ResultLine], after: list[ResultLine]) -> Iterator[ChangedItem]:
    old, new = ({line["id"]: line for line in lines} for lines in (before, after))
    for item in old | new:
        if old.get(item) != new.get(item):
            absent = ItemState(id=item, fields={}).result() | {"status": "absent"}
            yield ChangedItem(id=item, before=old.get(item, absent), after=new.get(item, absent))
