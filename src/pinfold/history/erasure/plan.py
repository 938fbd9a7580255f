"""Planning an erasure: every byte that it will write is worked out before any is stored."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from pinfold import progress
from pinfold.errors import DamageError, UsageError
from pinfold.history.erasure.derivation import Derivation
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.history.erasure.record_rewrite import RecordRewriter
from pinfold.history.erasure.run_rewrite import RunRewriter
from pinfold.history.erasure.search import ItemSearch, upstream_runs
from pinfold.history.erasure.terms import Terms, is_identifying
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.approvals import Decision
from pinfold.records.encoding import Part, now, seal
from pinfold.records.erasures import Erasure, RunErasure
from pinfold.store import Store, audit, decisions, gc, liveness, runs
from pinfold.store.backend import ListEntry, Missing
from pinfold.store.objects import INPUT_FILES, SWEEP_TTL, in_parallel
from pinfold.store.rewrites import Rewrite

KEEP_ALL = gc.Retention(days=inf)


class Mention(Part):
    """An item that stays, although it has something of the erased ones."""

    run_id: str
    item: str
    has: str


@dataclass(frozen=True)
class ErasurePlan:
    erasure: Erasure
    rewrite: Rewrite
    by_run: dict[str, RunErasure]
    files: set[str]
    """The hashes of the input files that no other item has."""
    leftovers: gc.Garbage
    mentions: list[Mention]
    search: ItemSearch
    listed: Mapping[str, list[ListEntry]]
    """The keys of each run, as they were before anything was read."""
    record_keys: set[str]


def leftovers(store: Store) -> gc.Garbage:
    """Input files that no run has, and runs that never began or are half deleted."""
    garbage = gc.survey(store, KEEP_ALL)
    return replace(garbage, others=[key for key in garbage.others if key.startswith(INPUT_FILES)])


def make_plan(store: Store, condition: FieldMatch, scratch: Path) -> ErasurePlan:
    try:
        return _plan(store, condition, scratch)
    except DamageError as error:
        cause = str(error).partition(", so it is unknown")[0]
        raise DamageError(
            f"{cause}, so nothing was erased; mend it with pinfold verify --repair, or delete "
            "the damaged run with pinfold gc --run RUN"
        ) from None


def _plan(store: Store, condition: FieldMatch, scratch: Path) -> ErasurePlan:
    listed, record_keys, garbage = audit.begun_runs(store), _record_keys(store), leftovers(store)
    known = {run.id: run for run in garbage.loaded.values() if run.id in listed}
    (search := ItemSearch(condition)).add(list(known.values()))
    terms, derivations = search.terms(), dict(search.derivations)
    identifying = search.terms(is_identifying)
    for run in known.values():
        if not run.plan.input.read and identifying.found_in(_about(run)):
            derivations[run.id] = Derivation(run, {})
    _warn_of_untraced(search, known)
    _check_stopped(store, [each.run for each in derivations.values()])
    _check_undamaged(store, derivations)
    unstarted = _in_unstarted_runs(store, condition, listed)
    erasure = Erasure(
        id=runs.new_id(),
        at=now(),
        by=liveness.identity(),
        field=condition.field,
        items=len(search.item_ids | unstarted),
        runs=sorted(derivations),
    )
    key, rewrite, by_run = runs.erasure_key(erasure), Rewrite(scratch), {}
    mentions, harmless = list(_in_other_items(search, known, terms)), set[str]()
    with progress.meter("Planning", len(derivations)) as advance:
        for done, run_id in enumerate(erasure.runs, 1):
            rewriter = RunRewriter(derivations[run_id], terms, rewrite)
            by_run[run_id] = rewriter.rewrite(key, erasure.at)
            rewrite.deletes += _decisions_on(derivations[run_id])
            harmless |= rewriter.harmless
            quoting = sorted(rewriter.mentions.difference(search.inputs[run_id].mentions))
            mentions += (
                Mention(run_id=run_id, item=each, has="one of their values") for each in quoting
            )
            advance(done)
    records = RecordRewriter(search, harmless).rewrite(store, rewrite)
    erasure = erasure.model_copy(update={"records": records})
    if rewrite.writes or garbage.keys:
        rewrite.put(key, seal(erasure))
    files = search.files.difference(*(each.files for each in search.inputs.values()))
    return ErasurePlan(
        erasure, rewrite, by_run, files, garbage, mentions, search, listed, record_keys
    )


def check_still_holds(store: Store, plan: ErasurePlan) -> None:
    """Call it under the lock, after which no attempt at the plan's runs can begin."""
    again = "since the plan, so nothing was erased; run gc again"
    claimed, swept = gc.claimed_keys(store), store.claimed_keys("sweeps/", SWEEP_TTL)
    listed = audit.begun_runs(store)
    for run_id in plan.erasure.runs:
        folder = runs.RunFolder(store, run_id)
        gc.check_erasable(folder, claimed)
        if folder.input_key in swept:
            raise UsageError(f"another gc is deleting run {run_id}; wait for it to end")
        if listed.get(run_id) != plan.listed[run_id]:
            raise UsageError(f"run {run_id} has changed {again}")
    if _record_keys(store) != plan.record_keys:
        raise UsageError(f"an eval, an experiment or another erasure has ended {again}")
    new = in_parallel(lambda run_id: runs.load(store, run_id), listed.keys() - plan.listed.keys())
    plan.search.add(new)
    for run in new:
        if run.id in plan.search.derivations:
            raise UsageError(f"run {run.id} has taken such an item {again}")


def _decisions_on(derived: Derivation) -> list[str]:
    """Each holds what its person was shown of the item."""
    store = derived.run.folder.store
    keys = list(store.keys(decisions.run_prefix(derived.run.id)))
    shown = in_parallel(lambda key: store.read(key, Decision).proposal, keys)
    return [key for key, x in zip(keys, shown, strict=True) if derived.covers(x.step, x.item)]


def _record_keys(store: Store) -> set[str]:
    return set(store.list_each(("evals/", "experiments/", "erasures/")))


def _about(run: runs.Run) -> list[str | None]:
    return [run.plan.input.source, run.end.reason if run.end else None]


def _warn_of_untraced(search: ItemSearch, known: Mapping[str, runs.Run]) -> None:
    untraced = [
        run.id
        for run in known.values()
        if run.plan.input.items and not search.inputs[run.id].has_field
        if upstream_runs(run) - known.keys()
    ]
    if untraced:
        logger.warning(
            f"the items of {counted(len(untraced), 'run')}, such as {untraced[0]}, have no field "
            f'"{search.condition.field}" and came from a run that has been deleted, so they cannot '
            "be traced; erase them by their id, or the run with --run"
        )


def _check_stopped(store: Store, affected: Iterable[runs.Run]) -> None:
    claimed = gc.claimed_keys(store)
    for run in affected:
        process = run.start.started_by
        # A paused process is silent, and would write the items again as it woke.
        paused = liveness.probe(process) == "alive"
        if run.status == "running" or (paused and not run.end):
            raise UsageError(
                f"run {run.id} has such an item and is still running on {process.host}, so "
                "nothing was erased; stop it, or wait for it to end"
            )
        gc.check_erasable(run.folder, claimed)


def _check_undamaged(store: Store, run_ids: Iterable[str]) -> None:
    """A rewrite seals everything anew, which would hide damage for good."""
    checked = audit.Audit(store)
    for run_id in run_ids:
        checked.run(run_id)
    for problem in checked.problems:
        if problem.key.startswith(("runs/", "listings/", decisions.PREFIX)):
            raise DamageError(str(problem))


def _in_unstarted_runs(store: Store, condition: FieldMatch, begun: Iterable[str]) -> set[str]:
    """The matching ids in inputs that have no start record. Those are among the leftovers."""
    found = set[str]()
    stored = {key.split("/")[1] for key in store.keys("runs/")}
    for folder in (runs.RunFolder(store, run_id) for run_id in stored.difference(begun)):
        with suppress(Missing):
            rows = map(json.loads, store.get(folder.input_key).splitlines())
            if matching := {row["id"] for row in rows if condition.matches(row)}:
                gc.check_erasable(folder, gc.claimed_keys(store))
                found |= matching
    return found


def _in_other_items(
    search: ItemSearch, known: Mapping[str, runs.Run], terms: Terms
) -> Iterator[Mention]:
    files = search.files
    for run_id, found in search.inputs.items():
        yield from (Mention(run_id=run_id, item=each, has="the value") for each in found.mentions)
        for item in sorted({found.files[each] for each in files.intersection(found.files)}):
            yield Mention(run_id=run_id, item=item, has="the same file")
        run = known[run_id]
        if run.plan.input.read and not found.rows and terms.found_in(_about(run)):
            yield Mention(run_id=run_id, item="", has="one of their values in its reason or source")
