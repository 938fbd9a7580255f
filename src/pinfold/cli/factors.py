"""`pinfold factors` and `shadow`: list what can be varied, and gather evidence on it."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.ablate import format_effect
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.experiments.queries import FactorEvidence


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
    lines = [f"{title}: {e.state}, {format_effect(e)}" for title, e in effects.items() if e]
    return [found.factor, found.perturbation, "\n".join(lines) or "never tested"]


@command()
def shadow(
    run: options.RunArg,
    share: Annotated[float, Option(min=0, max=1, help="The share of items to try.")] = 0.05,
    only: options.FactorOpt = None,
    fields: options.FieldOpt = None,
    budget: options.BudgetOpt = 100,
    budget_usd: options.BudgetUsdOpt = None,
) -> Output:
    """Retry a sample of a run's items, each with one factor perturbed."""
    from pinfold import cache
    from pinfold.experiments import cause_search, shadows

    allowance, found = cause_search.TrialBudget(budget, budget_usd), options.find_run(run)
    with cache.scratch() as scratch:
        record = shadows.shadow(found, share, allowance, only or (), fields or (), scratch)

    def render() -> None:
        usage = terminal.format_usage(record.usage)
        terminal.line(f"Tried {counted(len(record.pairs), 'item')}: {usage}")
        terminal.next_steps((f"pinfold factors --run {found.id[:8]}", "the evidence so far"))

    return Output(record, render)
