"""The page of one run, whether it succeeded, failed, crashed or is still going."""

from pinfold import cache
from pinfold.engine.tally import StepTally
from pinfold.log import logger
from pinfold.recording.reader import Recording
from pinfold.records.recording import FLOW
from pinfold.records.runs import StepSummary
from pinfold.report import calls, items, pages
from pinfold.report.pages import Place
from pinfold.store.runs import Run

_QUICKLY_READ = 1000


def page(run: Run, place: Place) -> str:
    if run.plan.input.items > _QUICKLY_READ:
        logger.info(f"Reading the {run.plan.input.items:,} items of run {run.id}")
    manifest = run.folder.store.manifest(run.plan.bundle_id)
    flow = manifest.flows.get(run.plan.flow)
    agents = flow.agents if flow else []
    archive = Recording.of(run)
    finished = run.end if run.end and run.end.results else None
    steps = finished.steps if finished else _steps_so_far(archive)
    names = list(dict.fromkeys([*(step.name for step in steps), *agents]))
    with cache.scratch() as scratch:
        packed = items.pack(run, archive, names, scratch)
    return pages.render(
        "run.html",
        place,
        run=run,
        manifest=manifest,
        steps=steps,
        usage=finished.usage if finished else archive.usage(),
        items=packed,
        own_calls=[call for told in items.story(archive, [FLOW], "") for call in told.calls],
        passages=calls.passages,
    )


def _steps_so_far(archive: Recording) -> list[StepSummary]:
    """What the end record would have said of the steps, had the run reached its end."""
    tallies: dict[str, StepTally] = {}
    for outcome in archive.outcomes():
        if outcome.step not in tallies:
            # The recording does not tell the kinds of step apart, and the page does not show them.
            tallies[outcome.step] = StepTally(outcome.step, "agent", tolerance=1)
        tallies[outcome.step].add(outcome)
    return [tally.summary for name, tally in tallies.items() if name != FLOW]
