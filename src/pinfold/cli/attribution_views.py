"""What an ablation or a bisection found, as a JSON document and as a person reads it."""

from typing import Any

from pinfold.cli.frame import document_of
from pinfold.cli.screen import Screen, brief, spent
from pinfold.errors import ServiceError
from pinfold.experiments.changes import Change
from pinfold.records.experiments import Attribution, Effect

_UNDECIDED = 3
_NOTHING = {
    "ablate": "varying these made no difference that the trials could see",
    "bisect": "the bad side did no worse than the good, as far as the trials could see",
}
_ORDER = ["matters", "harms", "unknown", "idle", "cannot run"]


def document(record: Attribution) -> dict[str, Any]:
    return document_of(record, "experiment_id") | {"trials": record.trials}


def culprit(change: Change, commit: tuple[str, str] | None) -> dict[str, Any]:
    which = {"factor": change.factor.name, "path": change.paths[0], "diff": change.diff}
    return which | dict(zip(("commit", "subject"), commit or (None, None), strict=True))


def show_culprits(screen: Screen, culprits: list[dict[str, Any]]) -> None:
    for each in culprits:
        screen.heading(f"{each['factor']} ({each['path']})")
        screen.diff(each["diff"] or "")
        came = f"came with {each['commit'][:12]} {each['subject']}" if each["commit"] else ""
        screen.block(came or "no commit between the two has this change")


def exit_status(record: Attribution) -> int:
    if record.stopped:
        return ServiceError.exit_status
    return _UNDECIDED if record.verdict == "undecided" else 0


def in_words(effect: Effect) -> str:
    if effect.state == "cannot run" or effect.effect is None or effect.interval is None:
        return brief(effect.detail, 160)
    if effect.state == "idle":
        cost = f"; costs about {effect.tokens:,} tokens a call" if effect.tokens else ""
        return f"no effect above {(effect.bound or 0) * 100:.0f} points{cost}"
    low, high = (-100 * end for end in reversed(effect.interval))
    span = f"{low:+.0f} to {high:+.0f}"
    if effect.state == "unknown":
        return f"not yet known ({span} points)"
    return f"{-100 * effect.effect:+.0f} points ({span}) when {effect.detail or 'perturbed'}"


def show(screen: Screen, record: Attribution) -> None:
    passes, trials = record.baseline
    unchanged = "On the good side" if record.kind == "bisect" else "With nothing changed"
    did = "gave the run's result" if record.run_id else "passed"
    screen.line()
    if trials:
        screen.line(f"{unchanged}, {passes} of {trials} trials {did}.")
    effects = sorted(record.effects, key=lambda each: _ORDER.index(each.state))
    screen.table(["factor", "finding", ""], ([e.factor, e.state, in_words(e)] for e in effects))
    screen.line()
    screen.line(record.verdict, f" after {record.trials:,} trials ({spent(record.usage)})")
    for cause in record.causes:
        names = ", ".join(cause.factors)
        if len(cause.factors) == 1:
            screen.block(f"changing this does the harm: {names}")
        elif cause.relation == "any":
            screen.block(f"changing any one of these does the harm: {names}")
        else:
            screen.block(f"only changing all of these together does the harm: {names}")
    if record.verdict == "none":
        screen.block(_NOTHING[record.kind])
    if record.stopped:
        screen.block(f"It stopped early: {record.stopped}")
    elif not record.complete:
        screen.block(
            f"More may be found. To go on, add: --seed {record.seed} with a larger --budget"
        )
