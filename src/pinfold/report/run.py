"""The page of one run, whether it succeeded, failed, crashed or is still going."""

from collections.abc import Iterator
from typing import NamedTuple

from pinfold import cache
from pinfold.engine.tally import StepTally
from pinfold.history.queries import item_steps
from pinfold.history.shares import FieldShares, RunShares, most_notable, with_earlier
from pinfold.log import logger
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.recording import FLOW
from pinfold.records.runs import StepSummary
from pinfold.report import items, rendering
from pinfold.report.rendering import PageLinks
from pinfold.store.runs import Run

_LOG_ABOVE_ITEMS = 1000


def run_page(run: Run, links: PageLinks) -> str:
    if run.plan.input.items > _LOG_ABOVE_ITEMS:
        logger.info(f"Reading the {run.plan.input.items:,} items of run {run.id}")
    manifest = run.folder.store.manifest(run.plan.bundle_id)
    recording = Recording.of(run)
    finished = run.end if run.end and run.end.results else None
    steps = finished.steps if finished else _steps_so_far(recording)
    tree = ItemTree(recording)
    with cache.scratch() as scratch:
        packed = items.pack_items(run, tree, scratch)
    return rendering.render(
        "run.html",
        links,
        run=run,
        manifest=manifest,
        steps=steps,
        usage=finished.usage if finished and not recording.used_batches else recording.usage(),
        items=packed,
        shares=list(_share_tables(with_earlier(run))),
        reshaped=any(step.kind in ("split", "group") for step in steps),
        own_calls=[call for step in item_steps(tree, tree.input("")) for call in step.calls],
    )


class _ShareTable(NamedTuple):
    own: FieldShares
    earlier: list[tuple[RunShares, FieldShares]]
    values: list[str]


def _share_tables(recent: list[RunShares]) -> Iterator[_ShareTable]:
    for own in recent[-1].fields if recent else ():
        earlier = [(run, found) for run in recent[:-1] if (found := run.of(own.key))]
        yield _ShareTable(own, earlier, most_notable([*(each for _, each in earlier), own]))


def _steps_so_far(recording: Recording) -> list[StepSummary]:
    """Summarise the steps from the recording, for a run that has no results."""
    tallies: dict[str, StepTally] = {}
    for outcome in recording.outcomes():
        if outcome.step not in tallies:
            # The recording does not tell the kinds of step apart, and the page does not show them.
            tallies[outcome.step] = StepTally(outcome.step, "agent", tolerance=1)
        tallies[outcome.step].add(outcome)
    return [tally.summary for name, tally in tallies.items() if name != FLOW]
