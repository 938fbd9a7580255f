"""Undoing a run, with the code that the run itself had."""

from pinfold import cache, progress
from pinfold.actions import undo
from pinfold.bundles import transfer
from pinfold.bundles.bundle import activated
from pinfold.errors import UsageError
from pinfold.records.encoding import Record
from pinfold.store.runs import Run


def plan(run: Run) -> list[undo.ActionInEffect]:
    if run.status == "running":
        raise UsageError(f"run {run.id} is still running; stop it, or wait for it to end")
    return undo.in_effect(run.folder.store, run.id)


def carry_out(run: Run, taken: list[undo.ActionInEffect]) -> list[undo.UndoResult]:
    reversals = []
    with (
        cache.scratch() as scratch,
        activated(transfer.materialise(run.folder.store, run.plan.bundle_id, scratch)),
        progress.meter("Undoing", len(taken)) as advance,
    ):
        if taken:
            run.folder.store.create(run.folder.undone_key, Record())
        for reversal in undo.undo(taken):
            reversals.append(reversal)
            advance(len(reversals))
    return reversals
