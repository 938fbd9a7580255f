"""`pinfold gc --where`: plan an erasure, confirm it, and apply it to the store and the cache."""

import shutil
from collections.abc import Callable

from pinfold import cache
from pinfold.errors import DamageError
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.history.erasure.plan import (
    KEEP_ALL,
    ErasurePlan,
    Mention,
    check_still_holds,
    leftovers,
    make_plan,
)
from pinfold.history.serialization import NotInJson
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.recording import journal
from pinfold.records.encoding import Part
from pinfold.records.erasures import RewriteCommit
from pinfold.store import Store, file_cache, gc, rewrites, runs
from pinfold.store.local import LocalBackend
from pinfold.store.objects import file_key

OUT_OF_REACH = (
    "the source of the input, and eval suites: a later run would store the items again",
    "bundles, with their indexes and data files, and git, DVC's cache and its remote",
    "output tables and files, reports and checkouts",
    "whatever the items' actions did, and what model providers and tracing were sent",
    "Prefect's database and logs, which have item ids and failure reasons",
    "hashes of the items' ids and action keys, which keep work from being repeated",
    "the caches of other machines",
    "backups, and old versions in a bucket with versioning",
)


class ErasureReport(Part):
    """A plan, or with `deleted`, what was done."""

    deleted: bool
    erased: int
    """The number of items. One that several runs had counts once."""
    runs: list[str]
    records: list[str]
    """The keys of the evals, experiments and releases that named or quoted them."""
    groups: int = 0
    actions: int = 0
    files: int = 0
    leftovers: int = 0
    """Objects that no run owns, so that nothing tells whose they are."""
    mentions: list[Mention] = []
    record: str | None = None
    out_of_reach: tuple[str, ...] = OUT_OF_REACH
    unfinished: NotInJson[bool] = False
    """It is about an earlier erasure, which was stopped."""
    has_work: NotInJson[bool] = True


def erase_items(
    store: Store, condition: FieldMatch, confirm: Callable[[ErasureReport], bool]
) -> ErasureReport:
    """Erase the items if `confirm` accepts the plan, and otherwise return the plan."""
    finished = None
    if commit := rewrites.unfinished(store):
        if not confirm(finished := _report_of_commit(commit)):
            return finished
        with rewrites.locked(store, commit.erasure.runs):
            # Whoever had the lock may have finished it meanwhile.
            if rewrites.unfinished(store) == commit:
                _finish(store, commit)
        finished = _done(finished, commit)
    with cache.scratch() as scratch:
        plan = make_plan(store, condition, scratch)
        report = _report_of_plan(plan)
        if not (finished or any(each.has_field for each in plan.search.inputs.values())):
            logger.warning(f'no stored input has a field "{condition.field}"; check its name')
        if not report.has_work:
            rewrites.discard_abandoned(store)
            return (finished or report).model_copy(update={"mentions": report.mentions})
        if finished:
            logger.info(f"Finished an earlier erasure, of {counted(finished.erased, 'item')}")
        if not confirm(report):
            return report
        with rewrites.locked(store, plan.erasure.runs) as check_held:
            rewrites.stage(store, plan.rewrite)
            check_still_holds(store, plan)
            check_held()
            _finish(store, commit := rewrites.commit(store, plan.rewrite, plan.erasure))
    if kept := sum(store.backend.size(file_key(each)) is not None for each in plan.files):
        logger.warning(
            f"the store still has {counted(kept, 'file')} of theirs, perhaps for a run that is "
            "starting, or was killed as it started; give this command again in a day"
        )
    return _done(report, commit).model_copy(update={"files": len(plan.files) - kept})


def _finish(store: Store, commit: RewriteCommit) -> None:
    """Every step of this can be repeated."""
    rewrites.apply(store, commit)
    for run_id in commit.erasure.runs:
        journal.erase(run_id)
    try:
        # The items' files now belong to no run, unless one has come to share them since the plan.
        garbage = leftovers(store)
        for run_id in garbage.runs:
            journal.erase(run_id)
        if garbage.keys:
            gc.sweep(store, KEEP_ALL, garbage, locked=True)
    except DamageError as error:
        # Left open, the erasure would refuse the `gc --run` that removes a damaged run.
        logger.warning(f"input files may be left, so give this command again later: {error}")
    file_cache.clear()
    shutil.rmtree(cache.folder() / "item-digests", ignore_errors=True)
    if isinstance(store.backend, LocalBackend):
        store.backend.discard_drafts()
    rewrites.close(store)


def _report_of_plan(plan: ErasurePlan) -> ErasureReport:
    return ErasureReport(
        deleted=False,
        erased=plan.erasure.items or 0,
        runs=plan.erasure.runs,
        records=plan.erasure.records,
        groups=sum(each.groups for each in plan.by_run.values()),
        actions=sum(each.actions for each in plan.by_run.values()),
        files=len(plan.files),
        leftovers=len(plan.leftovers.keys),
        mentions=plan.mentions,
        has_work=bool(plan.rewrite.writes),
    )


def _report_of_commit(commit: RewriteCommit) -> ErasureReport:
    erasure = commit.erasure
    return ErasureReport(
        deleted=False,
        erased=erasure.items or 0,
        runs=erasure.runs,
        records=erasure.records,
        unfinished=True,
    )


def _done(report: ErasureReport, commit: RewriteCommit) -> ErasureReport:
    return report.model_copy(update={"deleted": True, "record": runs.erasure_key(commit.erasure)})
