"""An eval as a JSON document, and as a person reads it."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pinfold.cli.frame import document_of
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
    return document_of(record, "eval_id", "exit_status") | {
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
        screen.heading("Cases that regressed" if record.against else "Cases that missed")
        screen.table(["case", "trials passed", "why", "run"], map(_row, missed[:_MOST_CASES]))
        screen.block(_beyond_the_most(missed), 0)
    screen.line()
    screen.line(f"Eval {record.id} of bundle {record.bundle_id[:12]}: ", record.verdict)
    screen.block(record.meaning)
    screen.block("\n".join(_figures(record)))
    screen.block(spent(record.usage))
    if earlier:
        verdicts = ", ".join(each.verdict for each in earlier)
        screen.block(f"earlier evals of this bundle on this suite: {verdicts}")
    if missed:
        command = f"pinfold show {_failed_run(missed[0])} --item {shlex.quote(missed[0].id)}"
        screen.next((command, "see what the model was asked and what it said"))


def _failed_run(case: Case) -> str:
    return case.runs[case.passed.index(False)][:8]


def _row(case: Case) -> list[str]:
    passed = f"{sum(case.passed)} of {len(case.passed)}"
    return [case.id, passed, "; ".join(case.reasons), _failed_run(case)]


def _beyond_the_most(listed: Sequence[object]) -> str:
    return f"… and {len(listed) - _MOST_CASES:,} more" if len(listed) > _MOST_CASES else ""


def _figures(record: Eval) -> Iterator[str]:
    if record.pass_rate is None:
        return
    low, high = record.interval
    rate = f"it passed {record.pass_rate:.0%} of {counted(len(record.cases), 'case')}"
    if record.against:
        change = f"{len(_moved(record, -1))} regressed and {len(_moved(record, 1))} improved"
        yield f"{rate}; against {record.against[:12]}, {change}"
        yield f"the difference is {low * 100:+.0f} to {high * 100:+.0f} points (95% interval)"
    else:
        yield f"{rate}; the true rate is {low:.0%} to {high:.0%} (95% interval)"
    floor, ceiling = (-record.margin, 0) if record.margin else (record.threshold, record.target)
    if {"pass": low < floor, "fail": high > ceiling}.get(record.verdict):
        yield "the interval is two-sided, and so more cautious than the verdict"
    if record.pass_all_trials is not None:
        k, flaky = len(record.cases[0].passed), _flaky(record)
        yield f"pass^{k}, the share of cases that passed every trial: {record.pass_all_trials:.0%}"
        yield f"flaky cases: {', '.join(flaky[:_MOST_CASES]) or 'none'} {_beyond_the_most(flaky)}"


def grounds(release: "Release") -> str:
    evidence, said = release.evidence, [release.reason] if release.reason else []
    if evidence.eval_id and evidence.pass_rate is not None:
        said.append(f"eval: {evidence.verdict}, at {evidence.pass_rate:.0%}")
    if evidence.run_id:
        said.append(f"diagnosis of run {evidence.run_id[:8]}: {evidence.verdict}")
    if release.overrode:
        said.append(f"forced, although {' and '.join(release.overrode)}")
    return "; ".join(said)
