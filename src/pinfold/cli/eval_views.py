"""An eval as a JSON document, and as a person reads it."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pinfold.cli.screen import Screen, spent
from pinfold.progress import counted
from pinfold.records.experiments import Case, Eval

if TYPE_CHECKING:
    from pinfold.records.releases import Release

_MOST_CASES = 10


def _flaky(record: Eval) -> list[str]:
    return [case.id for case in record.cases if len(set(case.passed)) > 1]


def _moved(record: Eval, sign: int) -> list[Case]:
    compared = [case for case in record.cases if case.passed_before]
    return [c for c in compared if (fmean(c.passed) - fmean(c.passed_before)) * sign > 0]


def document(record: Eval, earlier: Sequence[Eval]) -> dict[str, Any]:
    return record.model_dump(mode="json", exclude={"format", "id", "exit_status"}) | {
        "eval_id": record.id,
        "cases": len(record.cases),
        "trials": sum(len(case.passed) + len(case.passed_before) for case in record.cases),
        "flaky": _flaky(record),
        "regressed": [case.id for case in _moved(record, -1)],
        "improved": [case.id for case in _moved(record, 1)],
        "results": [case.model_dump() for case in record.cases],
        "earlier": [{"eval_id": each.id, "verdict": each.verdict} for each in earlier],
    }


def show(screen: Screen, record: Eval, earlier: Sequence[Eval]) -> None:
    missed = _moved(record, -1) if record.against else [c for c in record.cases if c.reasons]
    if missed:
        screen.line()
        screen.table(
            ["regressed" if record.against else "missed", "passed", "why", "run"],
            (
                [
                    case.id,
                    f"{sum(case.passed)}/{len(case.passed)}",
                    "; ".join(case.reasons),
                    run[:8],
                ]
                for case in missed[:_MOST_CASES]
                for run in [case.runs[case.passed.index(False)]]
            ),
        )
        screen.block(f"… and {len(missed) - _MOST_CASES} more" * (len(missed) > _MOST_CASES), 0)
    screen.line()
    screen.line(f"Eval of {record.bundle_id[:12]}: ", record.verdict, f", {record.meaning}")
    if record.pass_rate is not None:
        low, high = record.interval
        rate = f"passed {record.pass_rate:.0%} of {counted(len(record.cases), 'case')}"
        if record.against:
            change = f"{len(missed)} regressed and {len(_moved(record, 1))} improved"
            screen.block(f"{rate}; against {record.against[:12]}, {change}")
            screen.block(f"the difference is {low * 100:+.0f} to {high * 100:+.0f} points (95%)")
        else:
            screen.block(f"{rate}; the true rate is {low:.0%} to {high:.0%} (95%)")
    if record.pass_all_trials is not None:
        flaky = ", ".join(_flaky(record)[:_MOST_CASES]) or "none"
        k = len(record.cases[0].passed)
        screen.block(f"pass^{k} is {record.pass_all_trials:.0%}; flaky cases: {flaky}")
    screen.block(spent(record.usage))
    if earlier:
        verdicts = ", ".join(each.verdict for each in earlier)
        screen.block(f"earlier evals of this bundle on this suite: {verdicts}")


def grounds(release: "Release") -> str:
    evidence, said = release.evidence, [release.reason] if release.reason else []
    if evidence.eval_id and evidence.pass_rate is not None:
        said.append(f"eval: {evidence.verdict}, at {evidence.pass_rate:.0%}")
    if evidence.run_id:
        said.append(f"diagnosis of run {evidence.run_id[:8]}: {evidence.verdict}")
    if release.overrode:
        said.append(f"forced, although {' and '.join(release.overrode)}")
    return "; ".join(said)
