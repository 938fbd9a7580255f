"""The items that waiting runs hold. An incremental run leaves them out, or it would pay twice.

An empty marker lists each run that waits. Whether that still holds anything, its records say.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from pinfold import cache
from pinfold.databases.address import fill_channel, is_table
from pinfold.engine import outputs
from pinfold.engine.id_set import IdSet
from pinfold.engine.incremental.state import Finished, State
from pinfold.engine.job import Job
from pinfold.errors import DamageError, PinfoldError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.runs import Plan
from pinfold.store import Store, runs
from pinfold.store.deliveries import DeliveryScope

_DELIVERY = timedelta(minutes=10)
"""How long after its end a run may still be delivering its results."""


def _prefix(flow: str) -> str:
    return f"incremental/{flow}/waiting/"


def scope_of(plan: Plan, settings: Mapping[str, Any]) -> DeliveryScope | None:
    """Where a run with these settings finishes items, if it does."""
    output = settings.get("output")
    table = fill_channel(output, plan.channel) if output and is_table(output) else None
    counts = plan.purpose == "run" and not plan.dry_run and (table or not plan.skips_output)
    return DeliveryScope(plan.flow, plan.channel, table, plan.actions) if counts else None


def add(job: Job) -> None:
    if scope_of(job.plan, job.settings.model_dump()):
        try:
            job.store.backend.create(_prefix(job.plan.flow) + job.plan.run_id, b"")
        except PinfoldError as error:
            logger.warning(f"an incremental run will not know that this run waits: {error}")


def release(job: Job) -> None:
    with suppress(PinfoldError):  # A marker that is left costs each incremental run one read.
        job.store.backend.delete(_prefix(job.plan.flow) + job.plan.run_id)


def holders(store: Store, scope: DeliveryScope) -> list[runs.Run]:
    found = []
    for key in store.keys(prefix := _prefix(scope.flow)):
        with suppress(DamageError):  # `gc` has deleted it.
            run = runs.load(store, key.removeprefix(prefix))
            if scope_of(run.plan, run.start.settings) == scope and _holds(run):
                found.append(run)
    return found


def _holds(run: runs.Run) -> bool:
    if run.end is None:
        return run.status == "running"
    if not run.end.waiting:
        return bool(run.end.results) and now() < run.end.ended_at + _DELIVERY
    if overdue := now() >= run.end.waiting.deadline:
        logger.warning(
            f"run {run.id} has waited past its deadline, so the items that it did not finish are "
            f"run again; end it: pinfold cancel {run.id}"
        )
    return not overdue


def apply(run: runs.Run, state: State) -> None:
    """Count the run's items as finished, in a copy of the state that is not saved."""
    with cache.scratch() as scratch:
        state.finish(run.id, run.as_of, _held_by(run, scratch))
    finished = run.end.counts.total if run.end and run.end.waiting else 0
    some = "some of its" if finished else "its"
    logger.info(
        f"Run {run.id} has not delivered {some} {counted(run.plan.input.items, 'item')} yet. "
        "Those that are unchanged are left to it"
    )


def _held_by(run: runs.Run, scratch: Path) -> Iterator[Finished]:
    """An item that has its result is the log's matter: one that errored is due for another try."""
    done = IdSet()
    if run.end and run.end.waiting and run.end.results:
        run.download_results(results := scratch / "results.jsonl")
        done = items_with_results(results)
    run.download_input(taken := scratch / "input.jsonl")
    with taken.open("rb") as file:
        for row in map(json.loads, file):
            if row["id"] not in done:
                yield Finished(row["id"], row["fields"], None)


def items_with_results(results: Path) -> IdSet:
    """The input items that have a line in these results."""
    lines = outputs.read_results(results)
    return IdSet(item for line in lines for item in line.get("inputs") or [line["id"]])
