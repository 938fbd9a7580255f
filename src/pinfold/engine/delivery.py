"""Delivering a run's results to a file or a table, and logging that for incremental runs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import datetime
from itertools import accumulate, chain, takewhile
from pathlib import Path

from pinfold.databases.address import TableAddress, fill_channel, is_table
from pinfold.engine import flow_inputs, outputs, result_rows
from pinfold.engine.flow_scan import find_steps
from pinfold.engine.id_set import IdSet
from pinfold.engine.incremental import checkpoints, holds
from pinfold.engine.job import Job
from pinfold.errors import PinfoldError, UsageError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.recording.reader import Recording
from pinfold.records.deliveries import Delivery
from pinfold.records.runs import End, Plan
from pinfold.store import deliveries, runs


def check(job: Job, destination: str | None) -> None:
    """Refuse, before any call is paid for, a destination that could not take the results."""
    if job.settings.incremental and not job.plan.dry_run:
        deliveries.probe(job.store)
    if destination and is_table(destination):
        _check_table(job, TableAddress.parse(fill_channel(destination, job.plan.channel)))
    elif destination:
        outputs.check_writable(destination, job.scratch)
        if job.plan.input.skipped and Path(destination).exists():
            logger.warning(
                f"{destination} is replaced by the results of this run's items alone; for all of "
                "them, write to a table, or put {scheduled} in the file's name"
            )


def deliver(job: Job, end: End, destination: str | None, asked: Plan | None = None) -> bool:
    """Returns whether the results are now in the destination.

    `asked` is the plan that `job` stands in for, if it is a reused run.
    """
    try:
        return bool(end.results) and _deliver(job, end, destination, asked)
    finally:
        if end.attempt > 1 and not (end.waiting or job.replay):
            holds.release(job)


def is_logged(job: Job, attempt: int) -> bool:
    """Whether that attempt's results are known to have been delivered."""
    scope, store = holds.scope_of(job.plan, job.settings.model_dump()), job.store
    keys = store.keys(scope.deliveries) if scope else ()
    own = (key for key in keys if key.endswith(f"-{job.plan.run_id}.json"))
    return any(store.read(key, Delivery).attempt == attempt for key in own)


def _deliver(job: Job, end: End, destination: str | None, asked: Plan | None) -> bool:
    run, plan = runs.load(job.store, job.plan.run_id, end.attempt), asked or job.plan
    as_of = plan.input.as_of or run.as_of
    table = (
        fill_channel(destination, plan.channel) if destination and is_table(destination) else None
    )
    written = bool(table)
    try:
        if table:
            _write_table(job, run, TableAddress.parse(table), as_of)
        elif destination:
            written = _write_file(job, run, destination, as_of)
    except PinfoldError as error:
        flag = "" if job.plan.purpose == "run" else f" --out {destination}"
        again = f"the results are safe in the store; to deliver them: pinfold run --resume {run.id}"
        error.args = (f"{error}; {again}{flag}",)
        raise
    if plan.purpose != "run" or plan.dry_run:
        return written
    done = Delivery(run_id=run.id, attempt=end.attempt, channel=plan.channel, as_of=as_of)
    grouped = any(step.kind == "group" for step in end.steps)
    if job.replay:
        _log_reuse(job, done)
    elif plan.restates or (plan.input.items and not grouped and (table or not plan.skips_output)):
        _log(job, table, done)
    return written


def _write_file(job: Job, run: runs.Run, destination: str, as_of: datetime) -> bool:
    if later := None if job.replay else _later_run(job, run, as_of):
        logger.warning(
            f"{destination} keeps the results of run {later.id}, which took a later input while "
            f"this run waited; once this run has ended: pinfold replay {run.id} --out FILE"
        )
        return False
    waiting = _waiting_lines(job, run) if run.status == "waiting" else ()
    lines = _lines(job, run, waiting, versions=job.settings.output_versions)
    outputs.write_lines(lines, destination, job.store, job.scratch)
    if run.status == "waiting":
        logger.warning(f'{destination} is not final: some of its items have the status "waiting"')
    return True


def _later_run(job: Job, run: runs.Run, as_of: datetime) -> runs.Run | None:
    """One that has written the same file from a later input, while this run waited."""
    ends = map(run.folder.end, range(1, run.start.attempt))
    if not (job.settings.output and any(end and end.waiting for end in ends)):
        return None
    others = (runs.load_unless_damaged(job.store, each) for each in runs.newest(job.store))
    for other in takewhile(lambda each: each.began_at >= as_of, filter(None, others)):
        same_file = other.start.settings.get("output") == job.settings.output
        if same_file and other.end and other.end.results and other.as_of > as_of:
            return other
    return None


def _waiting_lines(job: Job, run: runs.Run) -> Iterator[result_rows.ResultLine]:
    """A line for each input item that waits, or a file of the others would pass for the whole."""
    asked = (each.item.split("/") for each in Recording.of_last_attempt(run).questions("approval"))
    # What waits for the part `a/1` waits for the input item `a`.
    waiting = IdSet(item for parts in asked for item in accumulate(parts, "{}/{}".format))
    done = holds.items_with_results(job.results)
    empty: result_rows.ResultLine = {
        "output": None,
        "violations": [],
        "error": None,
        "agent": None,
        "earlier": {},
    }
    with job.input.open("rb") as file:
        for item in (json.loads(line)["id"] for line in file):
            if item in waiting and item not in done:
                yield {"id": item, "status": "waiting"} | empty


def _lines(
    job: Job, run: runs.Run, more: Iterable[result_rows.ResultLine] = (), *, versions: bool
) -> Iterator[result_rows.ResultLine]:
    lines: Iterator[result_rows.ResultLine] = chain(outputs.read_results(job.results), more)
    lines = result_rows.with_columns(lines, job.input, job.settings.output_columns)
    return result_rows.with_versions(lines, run) if versions else lines


def _check_table(job: Job, address: TableAddress) -> None:
    from pinfold.databases import output_table

    if job.plan.dry_run or job.plan.purpose != "run":
        kind = "dry run" if job.plan.dry_run else job.plan.purpose
        raise UsageError(f"a {kind} writes no table; give --out a file")
    with job.input.open("rb") as file:
        first = json.loads(file.readline() or "null")
    # An errored item's row has the most nulls, so it finds a column that refuses them.
    line = {"status": "errored", "violations": [], "run_id": job.plan.run_id}
    line |= {"bundle_id": job.plan.bundle_id, "id": first and first["id"]}
    names = result_rows.column_names(job.settings.output_columns) if first else {}
    line |= {names[name]: first["fields"].get(name) for name in names}
    row = result_rows.table_row(line, job.settings.output_columns)
    sample = output_table.Entry(first["id"], row) if first else None
    agents = _answering(job)
    choices = result_rows.declared_types(job.bundle, agents)
    declared = _any_of(choices) if len(agents) == 1 else {}
    output_table.check(address, sample, declared | _input_types(job), choices)


def _input_types(job: Job) -> dict[str, set[type]]:
    from pinfold.databases.columns import type_of

    names = result_rows.column_names(job.settings.output_columns)
    types = {column: set[type]() for column in names.values()}
    with job.input.open("rb") as file:
        for row in map(json.loads, file if names else ()):
            for name, column in names.items():
                if (value := row["fields"].get(name)) is not None:
                    types[column].add(type_of(value))
    return types


def _any_of(choices: Mapping[str, list[Set[type]]]) -> dict[str, set[type]]:
    return {name: set[type]().union(*each) for name, each in choices.items()}


def _answering(job: Job) -> list[str]:
    """The agents whose outputs may be the results. A computed output may have any types."""
    flow, manifest = job.plan.flow, job.bundle.manifest
    module = manifest.flows[flow].entrypoint.partition(":")[0]
    steps = find_steps(job.bundle.root, module, flow, manifest.flow_params(flow))
    return [] if any(step.call == "output" for step in steps) else manifest.flows[flow].agents


def _write_table(job: Job, run: runs.Run, address: TableAddress, as_of: datetime) -> None:
    from pinfold.databases.output_table import Entry, write

    def entries() -> Iterator[Entry]:
        for line in _lines(job, run, versions=True):
            own = result_rows.input_id(line)
            yield Entry(own, result_rows.table_row(line, job.settings.output_columns))
            yield from (Entry(item, None) for item in line.get("inputs", ()) if item != own)

    agents = {line["agent"] for line in outputs.read_results(job.results)} - {None}
    if not agents and len(possible := _answering(job)) == 1:
        agents = set(possible)
    declared = _any_of(result_rows.declared_types(job.bundle, agents))
    if outdated := write(address, entries(), as_of, declared):
        logger.warning(
            f"{address} has later versions of {counted(outdated, 'item')}, and keeps those rows"
        )


def _log(job: Job, table: str | None, delivery: Delivery) -> None:
    plan = job.plan
    scope = deliveries.DeliveryScope(plan.flow, plan.channel, table, plan.actions)
    try:
        deliveries.record_delivery(job.store, scope, delivery)
    except PinfoldError as error:
        if job.settings.incremental:
            raise
        # As under an access policy that was written for an earlier Pinfold.
        logger.warning(f"an incremental run will not know what this run finished: {error}")
    if job.settings.incremental:
        # Now, and not at the next run, by when `gc` may have deleted this one.
        with checkpoints.current_state(job.store, scope, save=True):
            pass


def _log_reuse(job: Job, reuse: Delivery) -> None:
    """Or `results:FLOW` would go on giving a later run's answers."""
    flow = job.plan.flow
    try:
        if not (job.plan.input.partial or flow_inputs.is_latest(job.store, flow, reuse)):
            deliveries.record_reuse(job.store, flow, reuse)
    except PinfoldError as error:
        logger.warning(f"results:{flow} may give another run's results than these: {error}")
