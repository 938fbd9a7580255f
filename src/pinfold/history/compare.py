"""What differs between two runs beyond their bundles: what drifted, and which outcomes moved."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pinfold import hashes
from pinfold.bundles.bundle import Bundle, code_digest
from pinfold.engine import outputs
from pinfold.environments import lockfile, snapshot
from pinfold.progress import counted
from pinfold.recording.reader import Recording
from pinfold.records.encoding import Part
from pinfold.records.recording import Call
from pinfold.store.runs import Run

MOST_LISTED = 1000


class Drift(Part):
    kind: Literal["package", "python", "platform", "model", "tool"]
    name: str
    before: str | None
    after: str | None
    detail: str = ""

    @property
    def how(self) -> str:
        return self.detail or f"{self.before or 'absent'} → {self.after or 'absent'}"


class Moved(Part):
    id: str
    before: dict[str, Any]
    after: dict[str, Any]
    """Lines of the two results files."""


class Agreement(Part):
    compared: int
    """Items with the same id on both sides."""
    same: int
    same_status: int
    only_before: int
    only_after: int
    changed: list[Moved]
    """At most `MOST_LISTED`."""


def drift(before: Run, after: Run, bundles: tuple[Bundle, Bundle]) -> list[Drift]:
    """What changed although nobody asked for it."""
    old, new = before.start.environment, after.start.environment
    pins = [lockfile.pins_in(each.root) for each in bundles]
    asked_for = {name for name, _ in pins[0] ^ pins[1]}
    packages = snapshot.differences(old.distributions, new.distributions)
    if old.pinfold and new.pinfold and old.pinfold != new.pinfold:
        builds = (f"build {old.pinfold.sha256[:12]}", f"build {new.pinfold.sha256[:12]}")
        packages.setdefault("pinfold", builds)
    found = [
        Drift(kind="package", name=name, before=pair[0], after=pair[1])
        for name, pair in packages.items()
        if name not in asked_for
    ]
    if old.python != new.python:
        found.append(Drift(kind="python", name="python", before=old.python, after=new.python))
    if old.platform != new.platform:
        found.append(
            Drift(kind="platform", name="platform", before=old.platform, after=new.platform)
        )
    found += _models(before, after)
    same_code = len({code_digest(bundle.manifest) for bundle in bundles}) == 1
    return [*found, *(_tools(before, after) if same_code else ())]


def _models(before: Run, after: Run) -> Iterator[Drift]:
    earlier = {step.name: step for step in before.end.steps} if before.end else {}
    for step in after.end.steps if after.end else ():
        if (old := earlier.get(step.name)) is None or old.asked != step.asked:
            continue
        answered = [", ".join(sorted(each.answered_by)) for each in (old, step)]
        if all(answered) and answered[0] != answered[1]:
            yield Drift(kind="model", name=step.name, before=answered[0], after=answered[1])


def _tools(before: Run, after: Run) -> Iterator[Drift]:
    """Tools that gave another answer to the same arguments."""

    def calls(run: Run) -> Iterator[Call]:
        archive = Recording.of(run)
        made = (call for outcome in archive.outcomes() for call in archive.behind(outcome))
        return (call for call in made if call.kind == "tool" and not call.failure)

    answers: dict[str, set[str]] = {}
    for call in calls(before):
        answers.setdefault(call.key, set()).add(hashes.digest(call.response))
    moved = Counter(
        call.name
        for call in calls(after)
        if call.key in answers and hashes.digest(call.response) not in answers[call.key]
    )
    for name, number in sorted(moved.items()):
        detail = f"{counted(number, 'call')} with the same arguments got another result"
        yield Drift(kind="tool", name=name, before=None, after=None, detail=detail)


def agreement(before: Path, after: Path) -> Agreement:
    """Compares two results files by item id."""
    offsets: dict[str, int] = {}
    with before.open("rb") as file:
        position = 0
        for line in file:
            offsets[outputs.parse_result(line)["id"]] = position
            position += len(line)
        counts, changed = Counter[str](), []
        for new in outputs.read_results(after):
            if (offset := offsets.pop(new["id"], None)) is None:
                counts["only_after"] += 1
                continue
            file.seek(offset)
            old = outputs.parse_result(file.readline())
            counts.update(compared=1, same=old == new, same_status=old["status"] == new["status"])
            if old != new and counts["compared"] - counts["same"] <= MOST_LISTED:
                changed.append(Moved(id=new["id"], before=old, after=new))
    totals = {name: int(counts[name]) for name in ("compared", "same", "same_status", "only_after")}
    return Agreement(**totals, only_before=len(offsets), changed=changed)


def of_runs(before: Run, after: Run, scratch: Path) -> Agreement | None:
    """None where one of them has no results."""
    paths = scratch / "before.jsonl", scratch / "after.jsonl"
    for run, path in zip((before, after), paths, strict=True):
        if not (run.end and run.end.results):
            return None
        run.download_results(path)
    return agreement(*paths)
