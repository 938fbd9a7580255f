"""`pinfold eval`, and how an eval is printed."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, eval_tables, options, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.experiments.evals.scoreboard import Scoreboard
    from pinfold.history.evidence import EvalResult
    from pinfold.records.evals import Case, Eval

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
    all_cases: Annotated[
        bool, Option("--all", help="Try every case, and decide only then.")
    ] = False,
    out: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Write each case's output and verdict: .jsonl, .csv, .parquet."
        ),
    ] = None,
    metrics: Annotated[
        Path | None, Option(metavar="FILE", help="Write JSON for dvc metrics and dvc plots.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Override the suite's threshold.")] = None,
    target: Annotated[float | None, Option(help="Override the suite's target.")] = None,
    seed: Annotated[int | None, Option(help="The default is random, and is recorded.")] = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Judge a bundle on the flow's suite, until the evidence decides."""
    from pinfold import cache, files
    from pinfold.bundles.project import Project
    from pinfold.engine import outputs, planner
    from pinfold.experiments.evals import evaluation, exports, suites
    from pinfold.experiments.evals import junit as junit_xml
    from pinfold.history import evidence, references

    if against and (threshold, target) != (None, None):
        raise UsageError("--against judges by the suite's margin; drop --threshold and --target")
    for path in filter(None, [junit, metrics]):
        files.check_writable(path)
    environment.choose(env)
    project, store, release = Project.find(), options.open_store(), None
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        pinned = planner.pin(project, rev, scratch, flow)
        flow = planner.choose_flow(flow, pinned.bundle.manifest.flows)
        if against:
            release = references.from_channel(store, project, flow, against, scratch / "a")
        bundles = [each.bundle for each in (pinned, release) if each]
        overrides = {"cases": cases, "threshold": threshold, "target": target}
        judge = suites.load(project, store, flow, bundles, overrides)
        for written in filter(None, [out, metrics, junit]):
            source = (Path.cwd() if cases else project.root) / judge.spec.cases
            outputs.check_not_input(str(source), str(written))
        compared = release.bundle.id if release else None
        earlier = evaluation.earlier_evals(store, flow, pinned.bundle.id, judge, compared)
        settings = planner.settings_of(project, flow, {"concurrency": concurrency})

        def export(record: "Eval", board: "Scoreboard") -> None:
            if out:
                outputs.write_lines(exports.case_rows(record, board), out, store, scratch)

        arguments = (store, flow, pinned, judge, settings)
        record = evaluation.evaluate(
            *arguments, against=release, seed=seed, exhaustive=all_cases, export=export
        )
    if junit:
        junit_xml.write(record, junit)
    result = evidence.eval_result(record, earlier)
    if metrics:
        exports.write_metrics(result, metrics)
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
    eval_tables.print_labels(result)
    eval_tables.print_criteria(result)
    terminal.line()
    terminal.line(f"Eval {record.id} of bundle {record.bundle_id[:12]}: ", record.verdict)
    terminal.indented(record.meaning)
    terminal.indented("\n".join([*_statistics(result), *_judges(result)]))
    terminal.indented(terminal.format_usage(record.usage))
    if record.judge_usage:
        terminal.indented(f"of which the judges: {terminal.format_usage(record.judge_usage)}")
    if record.unfilled:
        terminal.indented(f"unfilled cases, which were left out: {_some(record.unfilled)}")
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
    rate = f"it passed {record.pass_rate:.0%} of {counted(result.sampled, 'case')}"
    if extra := result.cases - result.sampled:
        rate += f" drawn from the whole suite ({extra:,} more were drawn for the criteria)"
    if record.against:
        change = f"{len(result.regressed)} regressed and {len(result.improved)} improved"
        yield f"{rate}; against {record.against[:12]}, {change}"
        yield f"the difference is {low * 100:+.0f} to {high * 100:+.0f} points (95% interval)"
    else:
        yield f"{rate}; the true rate is {low:.0%} to {high:.0%} (95% interval)"
    floor, ceiling = (-record.margin, 0) if record.margin else (record.threshold, record.target)
    if {"pass": low < floor, "fail": high > ceiling}.get(record.overall or record.verdict):
        yield "the interval is two-sided, and so more cautious than the verdict"
    if record.pass_all_trials is not None:
        k = len(record.cases[0].passed)
        yield f"pass^{k}, the share of cases that passed every trial: {record.pass_all_trials:.0%}"
        yield f"flaky cases: {_some(result.flaky) or 'none'}"


def _judges(result: "EvalResult") -> Iterator[str]:
    for each in result.judges:
        if each.agreement is not None:
            yield (
                f"{each.expectation}: the judge agrees with people in {each.agreement:.0%} of "
                f"{counted(each.labelled, 'verdict')}; {each.too_lenient:,} too lenient and "
                f"{each.too_strict:,} too strict"
            )


def _some(names: list[str]) -> str:
    unlisted = len(names) - _MOST_CASES
    return ", ".join(names[:_MOST_CASES]) + (f" … and {unlisted:,} more" if unlisted > 0 else "")
