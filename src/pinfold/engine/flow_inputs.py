"""`results:FLOW[@CHANNEL]`: one flow's latest accepted items, as the input of another."""

import json
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pinfold import tables
from pinfold.documents.file import restore
from pinfold.engine import outputs, result_rows
from pinfold.engine.id_set import IdSet
from pinfold.errors import UsageError, suggest
from pinfold.log import logger
from pinfold.store import Store, runs
from pinfold.tables.rows import assign_ids

PREFIX = "results:"


def find_runs(store: Store, source: str, channel: str | None) -> list[runs.Run]:
    """The latest run that took its whole input, and each since that took a part. Latest first.

    With no channel in `source`, it is that of the run that reads it. One without any reads the
    channel that the flow last ran on.
    """
    flow, _, named = source.removeprefix(PREFIX).partition("@")
    channel, found, flows = named or channel, list[runs.Run](), set[str]()
    for run in (runs.load(store, run_id) for run_id in runs.newest(store)):
        plan = run.plan
        flows.add(plan.flow)
        if plan.flow != flow or plan.purpose != "run" or plan.dry_run:
            continue
        if (channel or found) and plan.channel != (channel or found[0].plan.channel):
            continue
        if not (run.end and run.end.results):
            if not found:
                logger.warning(f"{source} passes over run {run.id}, which is {run.status}")
            continue
        if run.folder.undo_begun():
            continue
        found.append(run)
        if not (plan.input.skipped or plan.input.partial or plan.input.source.startswith("run:")):
            return _latest_first([each for each in found if each.as_of >= run.as_of], source)
    if not found:
        where = f" on the channel {channel}" if channel else ""
        hint = "run it first" if flow in flows or not flows else suggest(flow, flows)
        raise UsageError(f'{source}: no run of "{flow}"{where} has results; {hint}')
    logger.warning(
        f"{source} may lack items: no run of {flow} that is still stored took its whole input"
    )
    return _latest_first(found, source)


def _latest_first(found: list[runs.Run], source: str) -> list[runs.Run]:
    if found[0].status != "succeeded":
        logger.warning(f"{source}: run {found[0].id} failed, and only its accepted items are taken")
    latest = sorted(found, key=lambda run: run.as_of, reverse=True)
    return [latest[0], *(run for run in latest[1:] if run.plan.input.items)]


def rows(
    found: list[runs.Run], source: str, needs: Collection[str], scratch: Path
) -> Iterator[tables.Row]:
    """Each has its input's fields, and its outputs by agent. `output` is the last of those."""
    return assign_ids(enumerate(_records(found, scratch), 1), source, needs)


def _records(found: list[runs.Run], scratch: Path) -> Iterator[dict[str, Any]]:
    superseded = IdSet()
    taken, results = scratch / "upstream-input.jsonl", scratch / "upstream-results.jsonl"
    for run in found:
        run.download_input(taken)
        run.download_results(results)
        with closing(sqlite3.connect("")) as inputs, taken.open("rb") as file:
            inputs.execute("CREATE TABLE inputs (id PRIMARY KEY, line)")
            lines = ((json.loads(line)["id"], line) for line in file)
            inputs.executemany("INSERT INTO inputs VALUES (?, ?)", lines)
            for result in outputs.read_results(results):
                item = result_rows.input_id(result)
                if result["status"] == "accepted" and item not in superseded:
                    own = item in result.get("inputs", [item])
                    stored = inputs.execute("SELECT line FROM inputs WHERE id = ?", [item])
                    yield _record(result, json.loads(stored.fetchone()[0]) if own else {})
        for result in outputs.read_results(results) if run is not found[-1] else ():
            superseded.add(result_rows.input_id(result))


def _record(result: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    fields = restore(row.get("fields", {}), row.get("files", ()))
    last = {result["agent"]: result["output"]} if result["agent"] else {}
    return {**fields, "id": result["id"], **result["earlier"], **last, "output": result["output"]}
