"""`pinfold eval`, and how an eval is printed."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.history.evidence import EvalResult
    from pinfold.records.evals import Case

_MOST_CASES = 10


@command("eval")
def evaluate(
    flow: options.FlowArg = None,
    rev: options.RevOpt = None,
    cases: options.CasesOpt = None,
    against: Annotated[
        str | None, Option(metavar="CHANNEL", help="Compare with this release, case by case.")
    ] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    threshold: Annotated[float | None, Option(help="Override the suite's threshold.")] = None,
    target: Annotated[float | None, Option(help="Override the suite's target.")] = None,
    seed: Annotated[int | None, Option(help="The default is random, and is recorded.")] = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Judge a bundle on the flow's suite, until the evidence decides."""
    from pinfold import cache, files
    from pinfold.bundles.project import Project
    from pinfold.engine import planner
    from pinfold.experiments.evals import evaluation, suites
    from pinfold.experiments.evals import junit as junit_xml
    from pinfold.history import evidence, references

    if against and (threshold, target) != (None, None):
        raise UsageError("--against judges by the suite's margin; drop --threshold and --target")
    if junit:
        files.check_writable(junit)
    environment.choose(env)
    project, store, release = Project.find(), options.open_store(), None
    with cache.scratch() as scratch:
        pinned = planner.pin(project, rev, scratch, flow)
        flow = planner.choose_flow(flow, pinned.bundle.manifest.flows)
        if against:
            release = references.from_channel(store, project, flow, against, scratch / "a")
        bundles = [each.bundle for each in (pinned, release) if each]
        overrides = {"cases": cases, "threshold": threshold, "target": target}
        judge = suites.load(project, store, flow, bundles, overrides)
        compared = release.bundle.id if release else None
        earlier = evaluation.earlier_evals(store, flow, pinned.bundle.id, judge, compared)
        settings = planner.settings_of(project, flow, {"concurrency": concurrency})
        record = evaluation.evaluate(
            store, flow, pinned, judge, settings, against=release, seed=seed
        )
    if junit:
        junit_xml.write(record, junit)
    result = evidence.eval_result(record, earlier)
    outlook = evaluation.forecast(judge, comparing=bool(against), groups=record.groups)
    return Output(result, lambda: print_eval(result), record.exit_status, {"outlook": outlook})


def print_eval(result: "EvalResult") -> None:
    record, regressed = result.record, set(result.regressed)
    missed = [c for c in record.cases if (c.id in regressed if record.against else c.reasons)]
    if missed:
        terminal.heading("Cases that regressed" if record.against else "Cases that missed")
        rows = (
            [c.id, f"{sum(c.passed)} of {len(c.passed)}", "; ".join(c.reasons), _failed_run(c)]
            for c in missed[:_MOST_CASES]
        )
        terminal.table(["case", "trials passed", "why", "run"], rows, len(missed))
    terminal.line()
    terminal.line(f"Eval {record.id} of bundle {record.bundle_id[:12]}: ", record.verdict)
    terminal.indented(record.meaning)
    terminal.indented("\n".join([*_statistics(result), terminal.format_usage(record.usage)]))
    if verdicts := ", ".join(each.verdict for each in result.earlier):
        terminal.indented(f"earlier evals of this bundle on this suite: {verdicts}")
    if missed:
        show = f"pinfold show {_failed_run(missed[0])} --item {shlex.quote(missed[0].id)}"
        terminal.next_steps((show, "see what the model was asked and what it said"))


def _failed_run(case: "Case") -> str:
    return case.runs[case.passed.index(False)][:8]


def _statistics(result: "EvalResult") -> Iterator[str]:
    record = result.record
    if record.pass_rate is None:
        return
    low, high = record.interval
    rate = f"it passed {record.pass_rate:.0%} of {counted(result.cases, 'case')}"
    if record.against:
        change = f"{len(result.regressed)} regressed and {len(result.improved)} improved"
        yield f"{rate}; against {record.against[:12]}, {change}"
        yield f"the difference is {low * 100:+.0f} to {high * 100:+.0f} points (95% interval)"
    else:
        yield f"{rate}; the true rate is {low:.0%} to {high:.0%} (95% interval)"
    floor, ceiling = (-record.margin, 0) if record.margin else (record.threshold, record.target)
    if {"pass": low < floor, "fail": high > ceiling}.get(record.verdict):
        yield "the interval is two-sided, and so more cautious than the verdict"
    if record.pass_all_trials is not None:
        k, unlisted = len(record.cases[0].passed), len(result.flaky) - _MOST_CASES
        yield f"pass^{k}, the share of cases that passed every trial: {record.pass_all_trials:.0%}"
        more = f" … and {unlisted:,} more" if unlisted > 0 else ""
        yield f"flaky cases: {', '.join(result.flaky[:_MOST_CASES]) or 'none'}{more}"
