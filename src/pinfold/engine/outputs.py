"""A run's results and metrics: saving them, reading them, and writing them for the user."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pinfold import files, hashes, tables
from pinfold.databases.address import TableAddress, check_place, is_table
from pinfold.engine.id_set import IdSet
from pinfold.errors import ServiceError, UsageError
from pinfold.items import INPUT_SUFFIX, ItemFile, ItemState
from pinfold.records.encoding import dumps
from pinfold.records.runs import Counts, End, ResultsFile
from pinfold.store import Address, Store


def save(items: ItemFile, path: Path) -> tuple[Counts, ResultsFile]:
    """Write the results file that the store keeps."""
    counts = Counts()
    with path.open("wb") as file:
        for line in _result_lines(items):
            counts = counts.plus(line["status"])
            file.write(dumps(line).encode() + b"\n")
    md5, sha256, _ = hashes.hash_file(path)
    return counts, ResultsFile(md5=md5, sha256=sha256)


def _result_lines(items: ItemFile) -> Iterator[dict[str, Any]]:
    """An item that was not split or grouped may have the id of a part or a group."""
    carried = IdSet(each.id for each in items.states() if each.carried) if items.carried else ()
    taken = {s.id for s in items.states() if s.id in carried and not s.carried} if carried else ()
    unfinished = (each.with_inputs() for each in items.states() if each.waiting)
    waiting = IdSet(row for each in unfinished for row in each.input_ids) if items.waiting else ()
    for state in map(ItemState.with_inputs, items.states()):
        if waiting and any(row in waiting for row in state.input_ids):
            continue  # An input item has all its lines, or none.
        renamed = {"id": f"{state.id}{INPUT_SUFFIX}", "inputs": state.input_ids}
        yield state.result() | (renamed if state.carried and state.id in taken else {})


def read_results(results: Path) -> Iterator[dict[str, Any]]:
    with results.open("rb") as file:
        yield from map(json.loads, file)


def check_destination(destination: str, scratch: Path) -> None:
    """For a command that may write a table too. Whether that fits is known only with the job."""
    check_place(destination)
    if is_table(destination):
        TableAddress.parse(destination).check_output()
    else:
        check_writable(destination, scratch)


def check_writable(destination: str, scratch: Path) -> None:
    if is_table(destination):
        raise UsageError("only pinfold run and deployments write a table; give --out a file")
    remote = destination.startswith("s3://")
    tables.check_writable(scratch / Path(destination).name if remote else Path(destination))


def check_not_input(source: str, destination: str) -> None:
    """Each is a URL, or a path from the working directory."""
    if os.path.realpath(source) == os.path.realpath(destination):
        other = "table" if is_table(destination) else "file"
        raise UsageError(f"{destination} is the input too; write the results to another {other}")
    if Path(os.path.realpath(destination)).is_relative_to(os.path.realpath(source)):
        raise UsageError(
            f"{destination} is in the input's folder, so the next run would read it; "
            "write the results to another folder"
        )


def write_results(results: Path, destination: str, store: Store) -> None:
    write_lines(read_results(results), destination, store, results.parent)


def write_lines(
    lines: Iterable[dict[str, Any]], destination: str, store: Store, scratch: Path
) -> None:
    if destination.startswith("s3://"):
        folder, _, name = destination.rpartition("/")
        converted = scratch / "delivery" / name
        tables.write(converted, lines)
        Address(folder, store.address.options).backend().overwrite(name, converted)
        return
    try:
        tables.write(Path(destination), lines)
    except OSError as error:
        raise ServiceError(f"cannot write {destination}: {error.strerror}") from None


def write_metrics(end: End, path: Path) -> None:
    """Only what a replay gives again, so that rebuilding a run leaves its metrics as they are."""
    counts, usage = end.counts, end.usage
    # A run of commit 2816551 counted no unknown calls, and its metrics have no known part.
    counted_unknown = usage.calls_without_usage or usage.calls_without_price
    metrics = {
        "items": counts.total,
        **counts.model_dump(),
        "pass_rate": round(counts.accepted / counts.total, 4) if counts.total else None,
        **usage.model_dump(exclude=None if counted_unknown else {"known_cost"}),
    }
    with files.atomic_write(path) as draft:
        draft.write_text(json.dumps(metrics, indent=2) + "\n")


def failure_reason(line: Mapping[str, Any]) -> str:
    """Why the item in this line of a results file was not accepted."""
    rules = dict.fromkeys(each["rule"] for each in line["violations"])
    return str(line["error"] or f"rejected by {', '.join(rules)}")
