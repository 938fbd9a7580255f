"""Commands that only read the store."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, RunName, command, the_store
from pinfold.errors import UsageError

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.store.runs import Run


@command("runs")
def list_runs(
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
) -> Answer:
    """List runs, newest first."""
    from pinfold.cli import run_views
    from pinfold.cli.screen import when
    from pinfold.store import objects, runs

    store = the_store()

    newest = islice(runs.newest(store, page=limit), limit)
    found = [
        run for run in objects.in_parallel(partial(runs.load_unless_damaged, store), newest) if run
    ]

    def show(screen: "Screen") -> None:
        if not found:
            screen.line("There is no run yet. Start one: pinfold run")
        screen.table(
            ["run", "started", "flow", "status", "accepted", "bundle", ""],
            (
                [
                    run.id,
                    when(run.start.started_at),
                    run.plan.flow,
                    run.status,
                    f"{run.end.counts.accepted if run.end else '?'}/{run.plan.input.items}",
                    run.plan.bundle_id[:12],
                    " ".join(_remarks(run)),
                ]
                for run in found
            ),
        )

    return Answer({"runs": [run_views.header(run) for run in found]}, show)


def _remarks(run: "Run") -> list[str]:
    plan = run.plan
    kind = plan.purpose if plan.purpose != "run" else None if plan.actions else "dry-run"
    return list(filter(None, [plan.channel, "dirty" if plan.dirty else None, kind]))


@command()
def show(
    run: RunName = "latest",
    item: Annotated[
        str | None, typer.Option(metavar="ID", help="One item's steps; if empty, the flow's own.")
    ] = None,
    guarantees: Annotated[
        bool, typer.Option("--guarantees", help="What its bundle can never emit or do.")
    ] = False,
) -> Answer:
    """Show what exactly a run used and did."""
    from pinfold.cli import run_views
    from pinfold.recording.reader import Recording
    from pinfold.store import runs

    store = the_store()
    found = runs.find(store, run)
    manifest = store.manifest(found.plan.bundle_id)
    usage = run_views.usage_of(found)
    document = run_views.document(found, manifest, usage)
    if guarantees:
        promised = document["guarantees"] = _guarantees(found)
        return Answer(document, lambda screen: run_views.guarantees(screen, found, promised))
    if item is None:
        return Answer(document, lambda screen: run_views.details(screen, found, manifest, usage))
    if not (story := Recording.of(found).item_history(item)):
        raise UsageError(f'run {found.id} recorded nothing about an item "{item}"; check its id')
    document["item"] = {"id": item, "steps": run_views.story_document(story)}

    def tell(screen: "Screen") -> None:
        screen.line(f"Item {item} of run {found.id}")
        run_views.story(screen, story)

    return Answer(document, tell)


def _guarantees(run: "Run") -> dict[str, list[str]]:
    from pinfold import cache
    from pinfold.bundles import transfer
    from pinfold.gate import guarantees

    with cache.scratch() as scratch:
        bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch)
        agents = bundle.manifest.flows[run.plan.flow].agents or list(bundle.catalog.agents)
        return guarantees.of(bundle.catalog, bundle.root, agents)
