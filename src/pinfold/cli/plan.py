"""`pinfold plan`: what a bundle would change among the items that a channel has handled."""

import secrets
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.history.plan_examples import PlanExample
    from pinfold.records.impacts import Impact

_EXAMPLES = 5
_SHIFTS = 10
_IDS = 10


@command()
def plan(
    flow: options.FlowArg = None,
    rev: options.RevOpt = None,
    origin: options.FromOpt = None,
    channel: options.ChannelOpt = "production",
    since: options.RecentOpt = None,
    sample: Annotated[
        int | None, Option(metavar="N", min=1, help="Ask both bundles about N affected items.")
    ] = None,
    fields: Annotated[
        list[str] | None,
        Option("--field", metavar="NAME", help="Compare this output field too. Repeatable."),
    ] = None,
    seed: Annotated[int | None, Option(help="Draw the same sample again.")] = None,
    markdown: Annotated[
        bool, Option("--markdown", help="Write Markdown, for a pull request.")
    ] = False,
    env: options.EnvOpt = None,
) -> Output:
    """Say which recent items a bundle would affect, and the cost."""
    from pinfold import cache
    from pinfold.engine import planner
    from pinfold.experiments.impact import planning
    from pinfold.experiments.impact.sampling import SampleSpec
    from pinfold.history import plan_examples, references
    from pinfold.history.current_items import CurrentItems
    from pinfold.history.run_filter import parse_since
    from pinfold.report import impact as wording
    from pinfold.store import channels, evidence

    if sample is None and (fields or seed is not None):
        raise UsageError("--field and --seed are for a sample; add: --sample 100")
    environment.choose(env)
    moment, store = parse_since(since), options.open_store()
    name = references.flow_of_channel(store, flow, channel)
    releases = channels.history(store, name, channel)
    with cache.scratch() as scratch:
        pinned = references.candidate(store, name, rev, origin, scratch)
        planner.choose_flow(name, pinned.bundle.manifest.flows)
        spec = None
        if sample:
            settings = planner.settings_of(pinned.project, name, {"incremental": False})
            seed = secrets.randbelow(10**6) if seed is None else seed
            spec = SampleSpec(sample, seed, fields or (), settings)
        items = CurrentItems(store, releases, pinned.bundle.id, moment)
        found = planning.plan(store, releases[-1], pinned.bundle, items, sample=spec)
    impact = evidence.add(store, found.impact)
    examples = plan_examples.examples(store, impact, _EXAMPLES)
    ids = [item for each in found.affected.values() for item in each]

    def render() -> None:
        if markdown:
            print(wording.markdown(impact, examples))
            return
        move = f"bundle {impact.bundle_id[:12]} in the place of {impact.live[:12]}"
        terminal.line(f"Plan {impact.id}: {move}")
        print_plan(impact, examples, ids)
        steps = [(f"pinfold report {impact.id[:8]}", "this plan as a page")]
        if impact.affected and not impact.sample:
            steps.append(("add --sample 100", "how many of the outcomes would change"))
        if impact.has_older:
            steps.append(("add --since TIME", "older runs too"))
        terminal.next_steps(*steps)

    more: dict[str, object] = {"affected_items": ids, "affected_by_run": found.affected}
    if impact.sample:
        more |= {"changed": impact.sample.changed, "examples": examples, "seed": seed}
    elif sample and not impact.affected:
        more["changed"] = {"estimate": 0, "interval": [0, 0]}
    return Output(impact, render, extra=more)


def print_plan(impact: "Impact", examples: "list[PlanExample]", ids: list[str]) -> None:
    from pinfold.report import impact as wording

    terminal.indented("\n".join(wording.summary(impact)))
    if ids:
        more = f", and {len(ids) - _IDS:,} more" * (len(ids) > _IDS)
        terminal.indented(f"Items: {', '.join(ids[:_IDS])}{more}")
    for note in impact.notes:
        terminal.line("  ", "warning", f": {note}")
    if rows := wording.change_rows(impact):
        terminal.heading("What each change affects by itself")
        terminal.table(wording.CHANGE_COLUMNS, rows)
    if sample := impact.sample:
        terminal.heading("What would change")
        terminal.indented("\n".join(wording.sample_summary(sample)))
        terminal.indented(f"The sample took {terminal.format_usage(impact.usage)}.")
        if sample.shifts:
            terminal.line()
            shifts = map(wording.shift_row, sample.shifts[:_SHIFTS])
            terminal.table(wording.SHIFT_COLUMNS, shifts, len(sample.shifts))
    if examples:
        terminal.heading(counted(len(examples), "example"))
        terminal.table(wording.EXAMPLE_COLUMNS, (wording.example_row(x, 60) for x in examples))
