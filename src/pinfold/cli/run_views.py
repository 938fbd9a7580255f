"""A run as a JSON document, and as a person reads it."""

from collections.abc import Iterable
from typing import Any

from pinfold.cli.screen import Screen, brief, spent, when
from pinfold.errors import DamageError
from pinfold.recording.reader import Recording
from pinfold.records.bundles import Manifest
from pinfold.records.encoding import dumps
from pinfold.records.recording import Call, Outcome, Usage
from pinfold.records.runs import Counts
from pinfold.report import figures
from pinfold.report.calls import passages
from pinfold.store.runs import Run

PREVIEW_ITEMS = 10


def header(run: Run) -> dict[str, Any]:
    plan, end = run.plan, run.end
    return {
        **plan.model_dump(mode="json"),
        "status": run.status,
        "reason": end.reason if end else None,
        "counts": (end.counts if end else Counts()).model_dump(),
        "live_calls": end.live_calls if end else 0,
        "usage": end.usage.model_dump() if end and end.results else None,
        "started_at": run.start.started_at.isoformat(),
        "ended_at": end.ended_at.isoformat() if end else None,
    }


def usage_of(run: Run) -> Usage | None:
    """A run that stopped in mid-step has paid for calls that only its recording knows of."""
    if run.end and run.end.results:
        return run.end.usage
    try:
        return Recording.of(run).usage()
    except DamageError:
        return None


def document(run: Run, manifest: Manifest, usage: Usage | None) -> dict[str, Any]:
    start = run.start
    return header(run) | {
        "usage": usage.model_dump() if usage else None,
        "attempt": start.attempt,
        "started_by": f"{start.started_by.user}@{start.started_by.host}",
        "prefect_run_id": start.prefect_run_id,
        "params": manifest.flow_params(run.plan.flow),
        "settings": start.settings,
        "steps": [step.model_dump() for step in run.end.steps] if run.end else [],
        "artifacts": [
            file.model_dump(include={"kind", "name", "md5", "sha256"}) | {"path": file.project_path}
            for file in manifest.artifacts
        ],
        "environment": {
            "platform": start.environment.platform,
            "python": start.environment.python,
            "distributions": {
                name: each.version for name, each in start.environment.distributions.items()
            },
        },
    }


def origin(run: Run) -> str:
    plan = run.plan
    commit = f"commit {plan.commit[:12]}" if plan.commit else "no commit"
    channel = f", from the channel {plan.channel}" if plan.channel else ""
    return f"{plan.bundle_id[:12]}, {commit}{', dirty' if plan.dirty else ''}{channel}"


def verdict(screen: Screen, run: Run) -> None:
    end = run.end
    counts = f": {end.counts}" if end and end.results else ""
    screen.line(f"Run {run.id} ", run.status, counts)
    if end and end.reason:
        screen.block(end.reason)


def fate(result: dict[str, Any]) -> str:
    """A line of a results file, without its id and status."""
    if result["error"]:
        return brief(result["error"])
    return "\n".join(f"{label}: {brief(text)}" for label, text in figures.fate(result))


def results(screen: Screen, shown: list[dict[str, Any]], total: int) -> None:
    screen.table(["item", "status", "output"], ([r["id"], r["status"], fate(r)] for r in shown))
    if total > len(shown):
        screen.line(f"… and {total - len(shown):,} more")


def details(screen: Screen, run: Run, manifest: Manifest, usage: Usage | None) -> None:
    plan, start, end = run.plan, run.start, run.end
    verdict(screen, run)
    screen.line()
    around = start.environment
    facts = {
        "flow": plan.flow + ("" if plan.actions else ", with actions off"),
        "bundle": origin(run),
        plan.purpose + " of": plan.parent,
        "input": f"{plan.input.source}, {plan.input.items:,} items, {plan.input.sha256[:12]}",
        "started": f"{when(start.started_at)} by {start.started_by.user}@{start.started_by.host}"
        + (f", attempt {start.attempt}" if start.attempt > 1 else ""),
        "took": f"{(end.ended_at - start.started_at).total_seconds():.1f} s" if end else None,
        "used": spent(usage) if usage else None,
        "ran on": f"Python {around.python} with {len(around.distributions)} packages, "
        + around.platform,
        "prefect": start.prefect_run_id,
        "undone": f"wholly or in part; see: pinfold undo {run.id[:8]}" if run.undo_begun else None,
    }
    screen.table(None, (pair for pair in facts.items() if pair[1]))
    if end and end.steps:
        screen.heading("Steps")
        screen.table(
            ["step", "accepted", "rejected", "errored", "cost", "asked", "answered"],
            (
                [
                    step.name,
                    *step.counts.model_dump().values(),
                    figures.money(step.usage.cost) if step.asked else "",
                    step.asked,
                    ", ".join(step.answered_by),
                ]
                for step in end.steps
            ),
        )
    catches = [
        [
            step.name,
            rule,
            f"{caught:,} of {step.counts.total:,}",
            f"{caught / step.counts.total:.1%}",
        ]
        for step in (end.steps if end else ())
        for rule, caught in step.catches.items()
        if step.counts.total
    ]
    if catches:
        screen.heading("Catches, repaired or not")
        screen.table(["step", "rule", "items", "rate"], catches)
    screen.heading("Artifacts")
    screen.table(
        ["kind", "name", "md5", "sha256"],
        ([file.kind, file.name, file.md5, file.sha256[:12]] for file in manifest.artifacts),
    )


def guarantees(screen: Screen, run: Run, by_agent: dict[str, list[str]]) -> None:
    screen.line(f"Whatever its models say, bundle {run.plan.bundle_id[:12]} holds to this.")
    for agent, sentences in by_agent.items():
        screen.heading(f"Agent {agent}")
        screen.table(None, (["-", sentence] for sentence in sentences))


Story = Iterable[tuple[str, Outcome | None, list[Call]]]


def story_document(story: Story) -> list[dict[str, Any]]:
    return [
        {"step": step, "status": None}
        | (outcome.model_dump(exclude={"entry", "item"}) if outcome else {})
        | {"calls": [*map(_call_document, calls)]}
        for step, outcome, calls in story
    ]


def _call_document(call: Call) -> dict[str, Any]:
    private = {"response": {"native"}} if call.kind == "model" else None
    shown = {"kind", "name", "request", "response", "failure", "seconds"}
    return call.model_dump(include=shown, exclude=private)


def story(screen: Screen, steps: Story) -> None:
    for step, outcome, calls in steps:
        screen.heading(f"Step {step}")
        for call in calls:
            screen.line(f"  {call.kind} {call.name} ({call.seconds:.2f} s)")
            _call(screen, call)
        if outcome is None:
            screen.line("  The run stopped before this step did.")
            continue
        for refusal in outcome.refusals:
            screen.block(f"refused: {brief(refusal.text)}")
            for each in refusal.violations:
                screen.block(f"{each.rule}: {each.message}", 4)
        for fix in outcome.corrections:
            change = f"{dumps(fix.claimed)} to {dumps(fix.derived)}"
            screen.block(f"{fix.check} corrected {fix.field} from {change}")
        reasons = ", ".join(dict.fromkeys(each.rule for each in outcome.violations))
        said = outcome.failure.message if outcome.failure else reasons or dumps(outcome.output)
        screen.line("  ", outcome.status, "" if said == "null" else f": {said}")


def _call(screen: Screen, call: Call) -> None:
    for each in passages(call):
        whole = call.kind == "model" or each.kind == "failed"
        text = each.text if whole else brief(each.text, 90 if each.label == "document" else 400)
        about = f"{each.aside}: " if each.aside and each.label != "reply" else ""
        for number, line in enumerate(f"{about}{text}".strip().splitlines() or [""]):
            screen.block(f"{'' if number else each.label:>9} | {line}", 2)
