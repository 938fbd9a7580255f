"""`pinfold undo`: reversing a run's actions, with the code that the run itself had."""

from collections.abc import Callable

from pinfold import cache, progress
from pinfold.actions import undo
from pinfold.actions.context import ActionContext
from pinfold.bundles import transfer
from pinfold.bundles.bundle import activated
from pinfold.log import logger
from pinfold.records.encoding import Part, Record
from pinfold.store import deliveries
from pinfold.store.file_cache import FileCache
from pinfold.store.runs import Run


class PlannedUndo(Part):
    action: str
    key: str
    item: str
    reversible: bool


class UndoReport(Part):
    """A run's actions in effect, newest first, and once confirmed, the result of undoing each."""

    run_id: str
    planned: list[PlannedUndo]
    undone: list[undo.UndoResult] = []
    remaining: list[undo.UndoResult] = []

    @property
    def applied(self) -> bool:
        return bool(self.undone or self.remaining)


def undo_run(run: Run, confirm: Callable[[UndoReport], bool]) -> UndoReport:
    """Undo the run's actions if `confirm` accepts the plan. Otherwise return just the plan."""
    run.check_over()
    store = run.folder.store
    actions = undo.in_effect(store, run.id)
    plan = _plan(run, actions)
    if not (actions and confirm(plan)):
        return plan
    FileCache(store).serve()
    with (
        cache.scratch() as scratch,
        activated(transfer.materialise(store, run.plan.bundle_id, scratch)),
        ActionContext.of(run.plan).entered(),
    ):
        # For incremental runs: now, in case of a kill, and after, for one that ran meanwhile.
        deliveries.record_undo(store, run.plan, (each.item for each in plan.planned))
        # From here on no attempt starts an action. Until now one may have, after a resume.
        store.create(run.folder.undone_key, Record())
        report = _plan(run, actions := undo.in_effect(store, run.id, actions))
        if (more := len(actions) - len(plan.planned)) > 0:
            logger.warning(f"the run has gone on since the plan; undoing its {more:,} more too")
        with progress.meter("Undoing", len(actions)) as advance:
            for done, result in enumerate(undo.undo(actions), 1):
                (report.undone if result.settled else report.remaining).append(result)
                advance(done)
        deliveries.record_undo(store, run.plan, (each.item for each in report.planned))
    return report


def _plan(run: Run, actions: list[undo.ActionInEffect]) -> UndoReport:
    return UndoReport(run_id=run.id, planned=[PlannedUndo(**dict(a.request)) for a in actions])
