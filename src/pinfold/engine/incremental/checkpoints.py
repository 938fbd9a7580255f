"""Loading the state from its newest checkpoint and the log since, and saving another.

A checkpoint is only a cache. Without one, the state is rebuilt from the whole log and the runs.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pinfold import cache, hashes
from pinfold.engine.incremental.state import Blame, Finished, State
from pinfold.errors import DamageError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.recording.reader import Recording
from pinfold.records.deliveries import Delivery, Undo
from pinfold.store import Store, rewrites, runs
from pinfold.store.backend import Missing
from pinfold.store.deliveries import DeliveryScope


@contextmanager
def current_state(store: Store, scope: DeliveryScope, *, save: bool) -> Iterator[State]:
    """A private copy of the state. With `save`, what the checkpoint lacked is not read again."""
    prefix = f"incremental/{scope.path}state-1-"
    with cache.scratch() as scratch:
        stored = _download_newest(store, prefix, path := scratch / "state.sqlite")
        with closing(State(path)) as state:
            if _apply_log(store, scope, state, scratch) and save:
                name = f"{len(state.applied):010d}-{hashes.sha256_chunks(hashes.chunks(path))}"
                store.backend.create(key := f"{prefix}{name}.sqlite", path)
                for replaced in set(stored) - {key}:
                    store.backend.delete(replaced)
            yield state


def _download_newest(store: Store, prefix: str, target: Path) -> list[str]:
    """Returns the keys of all the checkpoints. The newest has applied the most of the log."""
    while keys := list(store.keys(prefix)):
        try:
            store.download(keys[-1], Path(keys[-1]).stem.rpartition("-")[2], target)
        except Missing:
            continue  # Another run has just replaced it.
        except DamageError as error:
            logger.warning(f"{error}, so the state of incremental runs is rebuilt from the runs")
        break
    return keys


def _apply_log(store: Store, scope: DeliveryScope, state: State, scratch: Path) -> bool:
    applied, lost = state.applied, []
    # Oldest first, which is how an item's errors are counted.
    new = sorted(store.list_each([scope.deliveries, scope.undos]).keys() - applied, reverse=True)
    for key in new:
        if key.startswith(scope.undos):
            state.undo(store.read(key, Undo))
        else:
            delivery = store.read(key, Delivery)
            try:
                run = runs.load(store, delivery.run_id, delivery.attempt)
                state.finish(run.id, delivery.as_of, _finished_by(run, scratch))
            except DamageError:
                rewrites.check_none(store, delivery.run_id)
                # An output table itself says which rows that run replaced.
                if not scope.table:
                    state.add_gap(delivery.as_of)
                lost.append(delivery.run_id)
        state.mark_applied(key)
    if lost:
        logger.warning(
            f"{counted(len(lost), 'earlier run')} cannot be read, such as {lost[-1]}, so an item "
            "is run again unless a later run has finished it"
        )
    return bool(new)


def _finished_by(run: runs.Run, scratch: Path) -> Iterator[Finished]:
    """The input items that have a result. One has errored if any of its parts has."""
    if run.end is None:
        raise Missing(f"{run.folder.prefix}end-{run.start.attempt}.json")
    run.download_input(taken := scratch / "input.jsonl")
    run.download_results(results := scratch / "results.jsonl")
    blames = _blames(run) if run.end.counts.errored else {}
    with (
        closing(sqlite3.connect("")) as ends,
        taken.open("rb") as rows,
        results.open("rb") as lines,
    ):
        ends.execute("CREATE TABLE ends (id PRIMARY KEY, blame) WITHOUT ROWID")
        ends.executemany(
            "INSERT INTO ends VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET blame = coalesce(blame, excluded.blame)",
            (
                (item, blames.get(line["error"], "item") if line["status"] == "errored" else None)
                for line in map(json.loads, lines)
                for item in line.get("inputs") or [line["id"]]
            ),
        )
        for row in map(json.loads, rows):
            for (blame,) in ends.execute("SELECT blame FROM ends WHERE id = ?", [row["id"]]):
                yield Finished(row["id"], row["fields"], blame)


def _blames(run: runs.Run) -> dict[str, Blame]:
    """By their messages, the failures that may be no fault of the item, such as a spent budget."""
    assert run.end
    none_answered = run.end.counts.errored == run.end.counts.total
    blames: dict[str, Blame] = {}
    for failure in filter(None, (each.failure for each in Recording.of(run).outcomes())):
        if failure.stops_the_run:
            blames[failure.message] = "run"
        elif none_answered and failure.kind in ("service", "timeout"):
            blames[failure.message] = "unclear"
    return blames
