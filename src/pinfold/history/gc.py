"""`pinfold gc`: plan a deletion, confirm it, and apply it to the store and the local cache."""

from collections.abc import Callable

from pinfold.history.serialization import NotInJson
from pinfold.recording import journal
from pinfold.records.encoding import Part
from pinfold.store import Store, file_cache, gc, rewrites


class GcReport(Part):
    deleted: bool
    runs: list[str]
    bundles: list[str]
    objects: int
    bytes: int
    record: str | None
    """The key of the record that `--run` leaves."""
    kept_runs: NotInJson[int]


def collect_garbage(
    store: Store, retention: gc.Retention, confirm: Callable[[GcReport], bool]
) -> GcReport:
    """Delete what `retention` does not keep if `confirm` accepts the plan, else return the plan."""
    rewrites.check_none(store)
    garbage = gc.survey(store, retention)
    plan = _report(garbage, deleted=False)
    if not (plan.objects and confirm(plan)):
        return plan
    rewrites.discard_abandoned(store)
    swept = gc.sweep(store, retention, garbage)
    for run_id in swept.runs:
        journal.erase(run_id)
    file_cache.forget(swept.files)
    return _report(swept, deleted=True)


def _report(garbage: gc.Garbage, *, deleted: bool) -> GcReport:
    return GcReport(
        deleted=deleted,
        runs=list(garbage.runs),
        bundles=garbage.bundles,
        objects=len(garbage.keys),
        bytes=garbage.size,
        record=garbage.record,
        kept_runs=garbage.kept_runs,
    )
