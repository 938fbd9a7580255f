"""Commands that vary things on purpose, to learn what mattered."""

import secrets
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, FlowName, RunName, command, document_of, the_store
from pinfold.cli.judging import Cases
from pinfold.cli.running import Concurrency, Out, Rev, ran
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen

Item = Annotated[str | None, typer.Option(metavar="ID", help="This item of the run alone.")]
OfRun = Annotated[str | None, typer.Option("--run", metavar="RUN", help="Of this run's bundle.")]
Only = Annotated[
    list[str] | None, typer.Option("--factor", metavar="PATTERN", help="Only these; repeat it.")
]
Fields = Annotated[
    list[str] | None, typer.Option("--field", help="Compare only this output field; repeat it.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FACTOR=VALUE", help="The value is YAML, or @FILE; repeat it."),
]
Budget = Annotated[int, typer.Option(min=1, help="The most trials.")]
Usd = Annotated[float | None, typer.Option(min=0, help="Start no trial once this is spent.")]
Seed = Annotated[
    int | None,
    typer.Option(min=0, help="With an earlier one, resume from its trials."),
]
_SIDE = "A commit, run, channel or bundle id."


def _seed(given: int | None) -> int:
    return secrets.randbits(31) if given is None else given


@command()
def fork(
    run: RunName,
    settings: Settings = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="FACTOR", help="Leave this out; repeat it.")
    ] = None,
    item: Item = None,
    out: Out = None,
) -> Answer:
    """Ask one what-if of a run. Only what the change reaches runs live, and no action is taken."""
    from pinfold import cache
    from pinfold.cli import diff_views
    from pinfold.engine import outputs
    from pinfold.experiments import forks
    from pinfold.flows import launcher
    from pinfold.history import compare
    from pinfold.prefect_api import server
    from pinfold.store import runs

    store = the_store()
    parent, values = runs.find(store, run), [forks.setting(each) for each in settings or ()]
    with cache.scratch() as scratch, server.connection() as ready:
        if out:
            outputs.check_writable(out, scratch)
        job, changes = forks.job(parent, values, without or (), item, scratch)
        finish = launcher.run_live(job, ready)
        agreement = compare.of_runs(parent, runs.load(store, job.plan.run_id), scratch)

        def compared(screen: "Screen") -> None:
            screen.line("With " + "; ".join(f"{each.name} {each.how}" for each in changes) + ":")
            shared = agreement.model_copy(update={"only_before": 0}) if agreement else None
            diff_views.agreement(screen, shared, ("as it ran", "forked"))

        answer = ran(job, finish, out, instead_of_results=compared)
    answer.document["agreement"] = agreement.model_dump() if agreement else None
    return answer


@command()
def ablate(
    flow: FlowName = None,
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Explain this run, with no labels.")
    ] = None,
    item: Item = None,
    fields: Fields = None,
    only: Only = None,
    settings: Settings = None,
    rev: Rev = None,
    cases: Cases = None,
    budget: Budget = 200,
    budget_usd: Usd = None,
    seed: Seed = None,
    concurrency: Concurrency = None,
) -> Answer:
    """Find which factors carry a suite's pass rate, or a run's outcome, by varying them."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.cli import attribution_views as views
    from pinfold.engine import planner
    from pinfold.experiments import ablation, cause_search, forks
    from pinfold.experiments.evals import suites
    from pinfold.store import runs

    if (rev or cases) if run else (item or fields):
        raise UsageError("--item and --field go with --run; --rev and --cases go without it")
    store, overrides = the_store(), {"concurrency": concurrency}
    with cache.scratch() as scratch:
        if run:
            project, explained = Project.around(), runs.find(store, run)
            explained.check_flow(flow)
            how = planner.merge_settings(explained.start.settings, overrides)
            subject = ablation.of_run(explained, how, item, fields or (), scratch)
        else:
            project = Project.find()
            bundle = planner.pin(project, rev, scratch).bundle
            flow = planner.choose_flow(flow, bundle.manifest.flows)
            judge = suites.load(project, store, flow, [bundle], scratch, {"cases": cases})
            how = planner.settings_of(project, flow, overrides)
            subject = ablation.of_suite(flow, bundle, how, judge)
        declared = suites.declared_factors(project, subject.flow)
        given = dict(map(forks.setting, settings or ()))
        declared = declared.model_copy(update={"alternatives": declared.alternatives | given})
        allowance = cause_search.Allowance(budget, budget_usd)
        record = ablation.ablate(
            store, subject, declared, only or (), given, allowance, _seed(seed), scratch
        )
    return Answer(
        views.document(record), lambda s: views.show(s, record), views.exit_status(record)
    )


@command()
def bisect(
    good: Annotated[str, typer.Option(metavar="REV", help=_SIDE)],
    bad: Annotated[str, typer.Option(metavar="REV", help="Likewise, or `.` for the working tree.")],
    flow: FlowName = None,
    cases: Cases = None,
    budget: Budget = 200,
    budget_usd: Usd = None,
    seed: Seed = None,
    concurrency: Concurrency = None,
) -> Answer:
    """Find the smallest set of changes between two versions that brings a regression."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.cli import attribution_views as views
    from pinfold.engine import planner
    from pinfold.experiments import bisection, cause_search, changes
    from pinfold.experiments.evals import suites
    from pinfold.history import references

    project, store = Project.find(), the_store()
    with cache.scratch() as scratch:
        a = references.resolve(good, store, project, flow, scratch / "good")
        b = references.resolve(bad, store, project, flow, scratch / "bad")
        before, after = a.pinned.bundle, b.pinned.bundle
        name = planner.choose_flow(
            flow or (b.run.plan.flow if b.run else None), after.manifest.flows
        )
        planner.choose_flow(name, before.manifest.flows)
        record, blamed = bisection.bisect(
            store,
            name,
            before,
            after,
            suites.load(project, store, name, [before, after], scratch, {"cases": cases}),
            cause_search.Allowance(budget, budget_usd),
            _seed(seed),
            planner.settings_of(project, name, {"concurrency": concurrency}),
            scratch,
        )
    first, last = a.pinned.origin.commit, b.pinned.origin.commit
    culprits = [views.culprit(c, changes.commit_of(project, c, first, last)) for c in blamed]

    def show(screen: "Screen") -> None:
        views.show(screen, record)
        views.show_culprits(screen, culprits)

    return Answer(views.document(record) | {"culprits": culprits}, show, views.exit_status(record))


@command()
def shadow(
    run: RunName,
    share: Annotated[float, typer.Option(min=0, max=1, help="Of the run's items.")] = 0.05,
    only: Only = None,
    fields: Fields = None,
    budget: Budget = 100,
    budget_usd: Usd = None,
) -> Answer:
    """Try a share of a finished run's items with one factor perturbed. `factors` adds these up."""
    from pinfold import cache
    from pinfold.cli.screen import spent
    from pinfold.experiments import cause_search, shadows
    from pinfold.store import runs

    allowance, shadowed = cause_search.Allowance(budget, budget_usd), runs.find(the_store(), run)
    with cache.scratch() as scratch:
        record = shadows.shadow(shadowed, share, allowance, only or (), fields or (), scratch)

    def show(screen: "Screen") -> None:
        screen.line(f"Tried {counted(len(record.pairs), 'item')}: {spent(record.usage)}")
        screen.next((f"pinfold factors --run {shadowed.id[:8]}", "all that is known of its bundle"))

    return Answer(document_of(record, "experiment_id"), show)


@command("factors")
def list_factors(
    flow: FlowName = None,
    run: OfRun = None,
    item: Item = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Of its bundle.")] = None,
) -> Answer:
    """List what can be varied in a bundle, and what ablations and shadows have shown of each."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.cli import attribution_views as views
    from pinfold.engine import planner
    from pinfold.experiments import factors, forks, shadows
    from pinfold.experiments.evals import suites
    from pinfold.history import references

    if (item and not run) or (run and channel):
        raise UsageError("give --run, with or without --item, or else --channel")
    store, project = the_store(), Project.around() if run or channel else Project.find()
    source = f"run:{run}" if run else f"channel:{channel}" if channel else references.WORKING_TREE
    with cache.scratch() as scratch:
        found = references.resolve(source, store, project, flow, scratch)
        if found.run:
            found.run.check_flow(flow)
        bundle = found.pinned.bundle
        name = (
            found.run.plan.flow if found.run else planner.choose_flow(flow, bundle.manifest.flows)
        )
        calls = forks.calls_of(found.run, item) if found.run and item else []
        declared = suites.declared_factors(project, name)
        chosen = factors.chosen(factors.of(bundle, name, calls), declared)
    known = shadows.knowledge(store, name, bundle.id, chosen)

    def evidence(each: shadows.Knowledge) -> str:
        sources = {
            "ablation": each.ablated,
            f"shadow, {counted(each.pairs, 'item')}": each.shadowed,
        }
        said = [f"{title}: {e.state}, {views.in_words(e)}" for title, e in sources.items() if e]
        return "\n".join(said) or "never tested"

    def show(screen: "Screen") -> None:
        screen.line(f"{counted(len(known), 'factor')} of {name}, in bundle {bundle.id[:12]}")
        screen.table(
            ["factor", "varied by", "evidence"],
            ([k.factor.name, k.factor.how, evidence(k)] for k in known),
        )

    listed = [
        {
            "factor": each.factor.name,
            "perturbation": each.factor.how,
            "tested": bool(each.ablated or each.shadowed),
            "ablation": each.ablated and each.ablated.model_dump(),
            "shadow": each.shadowed and each.shadowed.model_dump() | {"items": each.pairs},
        }
        for each in known
    ]
    return Answer({"flow": name, "bundle_id": bundle.id, "factors": listed}, show)
