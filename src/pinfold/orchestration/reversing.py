"""Undoing a run, with the code that the run itself had."""

from pinfold import cache, progress
from pinfold.actions import undoing
from pinfold.bundles import copies
from pinfold.bundles.entering import inside
from pinfold.errors import UsageError
from pinfold.records.encoding import Record
from pinfold.store.runs import Run


def plan(run: Run) -> list[undoing.Taken]:
    if run.status == "running":
        raise UsageError(f"run {run.id} is still running; stop it, or wait for it to end")
    return undoing.outstanding(run.folder.store, run.id)


def carry_out(run: Run, taken: list[undoing.Taken]) -> list[undoing.Reversal]:
    reversals = []
    with (
        cache.scratch() as scratch,
        inside(copies.materialise(run.folder.store, run.plan.bundle_id, scratch)),
        progress.meter("Undoing", len(taken)) as advance,
    ):
        if taken:
            run.folder.store.create(run.folder.undone_key, Record())
        for reversal in undoing.undo(taken):
            reversals.append(reversal)
            advance(len(reversals))
    return reversals
