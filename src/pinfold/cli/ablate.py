"""`pinfold ablate`, `bisect`, `shadow` and `factors`: find which factors a result depends on."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import UNDECIDED, Output, command
from pinfold.errors import ServiceError, UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.experiments.changes import Culprit
    from pinfold.experiments.queries import FactorEvidence
    from pinfold.records.experiments import Attribution, Effect

BudgetOpt = Annotated[int, Option(min=1, help="The maximum number of trials.")]
BudgetUsdOpt = Annotated[float | None, Option(min=0, help="Start no trial once this is spent.")]
FactorOpt = Annotated[
    list[str] | None, Option("--factor", metavar="PATTERN", help="Vary only these. Repeatable.")
]
FieldOpt = Annotated[
    list[str] | None, Option("--field", help="Compare only this output field. Repeatable.")
]
SeedOpt = Annotated[int | None, Option(min=0, help="Give an earlier seed to reuse its trials.")]
ThoroughOpt = Annotated[
    bool, Option("--thorough", help="After the causes, go on until each other factor is idle.")
]
_REFERENCE = "a commit, run, channel or bundle id, or `.` for the working tree."
_CHANGING = {"any": "changing any one of these", "all": "only changing all of these together"}
_NO_CAUSE = {
    "ablate": "varying these made no difference that the trials could see",
    "bisect": "the bad side did no worse than the good, as far as the trials could see",
}


@command()
def ablate(
    flow: options.FlowArg = None,
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Explain this run, with no labels.")
    ] = None,
    item: options.ItemOpt = None,
    fields: FieldOpt = None,
    only: FactorOpt = None,
    settings: options.SetOpt = None,
    rev: options.RevOpt = None,
    cases: options.CasesOpt = None,
    budget: BudgetOpt = 200,
    budget_usd: BudgetUsdOpt = None,
    thorough: ThoroughOpt = False,
    seed: SeedOpt = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Find which factors a pass rate or a run's outcome depends on."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.engine import planner
    from pinfold.experiments import ablation, cause_search, forks
    from pinfold.experiments.evals import suites
    from pinfold.store import runs

    if (rev or cases) if run else (item or fields):
        raise UsageError("--item and --field go with --run; --rev and --cases go without it")
    environment.choose(env)
    store, overrides = options.open_store(), {"concurrency": concurrency}
    with cache.scratch() as scratch:
        if run:
            project, explained = Project.nearest(), runs.find(store, run)
            explained.check_flow(flow)
            subject = ablation.run_input(explained, overrides, item, fields or (), scratch)
        else:
            project = Project.find()
            bundle = planner.pin(project, rev, scratch, flow).bundle
            flow = planner.choose_flow(flow, bundle.manifest.flows)
            judge = suites.load(project, store, flow, [bundle], {"cases": cases})
            run_settings = planner.settings_of(project, flow, overrides)
            subject = ablation.suite_input(flow, bundle, run_settings, judge)
        declared = suites.declared_factors(project, subject.flow)
        given = dict(map(forks.parse_setting, settings or ()))
        declared = declared.model_copy(update={"alternatives": declared.alternatives | given})
        limit = cause_search.TrialBudget(budget, budget_usd, thorough)
        record = ablation.ablate(store, subject, declared, only or (), given, limit, _seed(seed))
    return _output(record, thorough)


@command()
def bisect(
    good: Annotated[str, Option(metavar="REV", help=f"The good version: {_REFERENCE}")],
    bad: Annotated[str, Option(metavar="REV", help=f"The bad version: {_REFERENCE}")],
    flow: options.FlowArg = None,
    cases: options.CasesOpt = None,
    budget: BudgetOpt = 200,
    budget_usd: BudgetUsdOpt = None,
    thorough: ThoroughOpt = False,
    seed: SeedOpt = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Find the smallest set of changes that causes a regression."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.engine import planner
    from pinfold.experiments import bisection, cause_search, changes
    from pinfold.experiments.evals import suites
    from pinfold.history import compare

    environment.choose(env)
    project, store = Project.find(), options.open_store()
    with cache.scratch() as scratch:
        a, b = compare.resolve_pair(store, project, good, bad, flow, scratch)
        flow = flow or next((each.run.plan.flow for each in (b, a) if each.run), None)
        flow = planner.choose_flow(flow, b.bundle.manifest.flows)
        planner.choose_flow(flow, a.bundle.manifest.flows)
        judge = suites.load(project, store, flow, [a.bundle, b.bundle], {"cases": cases})
        limit = cause_search.TrialBudget(budget, budget_usd, thorough)
        settings = planner.settings_of(project, flow, {"concurrency": concurrency})
        record, blamed = bisection.bisect(
            store, flow, a.bundle, b.bundle, judge, limit, _seed(seed), settings
        )
    culprits = [changes.blame(project, each, a.commit, b.commit) for each in blamed]
    return _output(record, thorough, culprits)


def _seed(given: int | None) -> int:
    return secrets.randbits(31) if given is None else given


def _output(record: "Attribution", thorough: bool, culprits: "Sequence[Culprit]" = ()) -> Output:
    def render() -> None:
        _print_attribution(record)
        _print_what_is_left(record, thorough)
        for each in culprits:
            terminal.heading(f"{each.factor} ({each.path})")
            terminal.diff(each.diff)
            origin = f"came with {each.commit[:12]} {each.subject}" if each.commit else ""
            terminal.indented(origin or "no commit between the two has this change")

    status = UNDECIDED if record.verdict == "undecided" else 0
    extra = {"trials": record.trials, **({"culprits": culprits} if record.kind == "bisect" else {})}
    return Output(record, render, ServiceError.exit_status if record.stopped else status, extra)


def _format_effect(effect: "Effect") -> str:
    if effect.state == "cannot run" or effect.effect is None or effect.interval is None:
        return terminal.one_line(effect.detail, 160)
    if effect.state == "idle":
        cost = f"; costs about {effect.tokens:,} tokens a call" if effect.tokens else ""
        return f"no effect above {(effect.bound or 0) * 100:.0f} points{cost}"
    low, high = (-100 * end for end in reversed(effect.interval))
    span = f"{low:+.0f} to {high:+.0f}"
    if effect.state == "unknown":
        return f"not yet known ({span} points)"
    return f"{-100 * effect.effect:+.0f} points ({span}) when {effect.detail or 'perturbed'}"


def _print_attribution(record: "Attribution") -> None:
    from pinfold.history.evidence import ranked_effects

    passes, trials = record.baseline
    baseline = "On the good side" if record.kind == "bisect" else "With nothing changed"
    passed = "gave the run's result" if record.run_id else "passed"
    terminal.line()
    if trials:
        terminal.line(f"{baseline}, {passes} of {trials} trials {passed}.")
    rows = ([each.factor, each.state, _format_effect(each)] for each in ranked_effects(record))
    terminal.table(["factor", "finding", ""], rows)
    terminal.line()
    usage = terminal.format_usage(record.usage)
    terminal.line(record.verdict, f" after {record.trials:,} trials ({usage})")
    for cause in record.causes:
        change = "changing this" if len(cause.factors) == 1 else _CHANGING[cause.relation]
        terminal.indented(f"{change} makes trials fail: {', '.join(cause.factors)}")
    if record.verdict == "none":
        terminal.indented(_NO_CAUSE[record.kind])


def _print_what_is_left(record: "Attribution", thorough: bool) -> None:
    from pinfold.records.experiments import SMALLEST_EFFECT

    larger = f"--seed {record.seed} with a larger --budget"
    if record.stopped:
        terminal.indented(f"It stopped early: {record.stopped}")
    elif not record.complete:
        terminal.indented(f"More may be found. To go on, add: {larger}")
    elif record.unsettled:
        factors = counted(len(record.unsettled), "factor")
        effect = f"an effect above {SMALLEST_EFFECT * 100:.0f} points"
        flags = larger if thorough else f"--seed {record.seed} --thorough"
        terminal.indented(f"For {factors}, {effect} is not ruled out. To go on, add: {flags}")


@command()
def factors(
    flow: options.FlowArg = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Use a run's bundle.")] = None,
    item: options.ItemOpt = None,
    channel: Annotated[str | None, Option(metavar="NAME", help="Use a channel's bundle.")] = None,
) -> Output:
    """List what can be varied in a bundle, and the evidence on each."""
    from pinfold.bundles.project import Project
    from pinfold.experiments.queries import list_factors
    from pinfold.history.references import WORKING_TREE

    if (item and not run) or (run and channel):
        raise UsageError("give --run, with or without --item, or else --channel")
    store, project = options.open_store(), Project.nearest() if run or channel else Project.find()
    reference = f"run:{run}" if run else f"channel:{channel}" if channel else WORKING_TREE
    found = list_factors(store, project, reference, flow, item)

    def render() -> None:
        number = counted(len(found.factors), "factor")
        terminal.line(f"{number} of {found.flow}, in bundle {found.bundle_id[:12]}")
        terminal.table(["factor", "varied by", "evidence"], map(_factor_row, found.factors))

    return Output(found, render)


def _factor_row(found: "FactorEvidence") -> list[str]:
    effects = {"ablation": found.ablation}
    if found.shadow:
        effects[f"shadow, {counted(found.shadow.items, 'item')}"] = found.shadow
    lines = [f"{title}: {e.state}, {_format_effect(e)}" for title, e in effects.items() if e]
    return [found.factor, found.perturbation, "\n".join(lines) or "never tested"]


@command()
def shadow(
    run: options.RunArg,
    share: Annotated[float, Option(min=0, max=1, help="The share of items to try.")] = 0.05,
    only: FactorOpt = None,
    fields: FieldOpt = None,
    budget: BudgetOpt = 100,
    budget_usd: BudgetUsdOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Retry a sample of a run's items, each with one factor perturbed."""
    from pinfold import cache
    from pinfold.experiments import cause_search, shadows

    environment.choose(env)
    limit, found = cause_search.TrialBudget(budget, budget_usd), options.find_run(run)
    with cache.scratch() as scratch:
        record = shadows.shadow(found, share, limit, only or (), fields or (), scratch)

    def render() -> None:
        usage = terminal.format_usage(record.usage)
        terminal.line(f"Tried {counted(len(record.pairs), 'item')}: {usage}")
        terminal.next_steps((f"pinfold factors --run {found.id[:8]}", "the evidence so far"))

    return Output(record, render)
