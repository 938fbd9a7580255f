"""The items that a flow hands from step to step. They live in files, so memory stays flat."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pinfold.artifacts import code
from pinfold.engine.course import Course
from pinfold.engine.tally import StepTally
from pinfold.items import Item, ItemState
from pinfold.recording.tape import CallFailed, Diverged
from pinfold.recording.tools import as_json
from pinfold.records.recording import Failure, Outcome
from pinfold.specs import Policy


class Items:
    """A flow's input. Iterating gives the items accepted so far, in input order."""

    def __init__(self, path: Path, accepted: int) -> None:
        self._path, self._accepted = path, accepted

    def __len__(self) -> int:
        return self._accepted

    def __iter__(self) -> Iterator[Item]:
        return (row.item for row in self._rows() if row.status == "accepted")

    def with_field(self, name: str, function: Callable[[Item], Any]) -> Self:
        """The same items with one more field, which agents may then see.

        `function` may be a Prefect task. It must be pure: a replay calls it again.
        """
        course = Course.current("with_field")
        session, step = course.session, course.step_name(name)
        tally = StepTally(step, "field", Policy().max_not_accepted)
        course.tallies.append(tally)

        def derive(row: ItemState) -> ItemState:
            if row.status != "accepted":
                return row
            tape = session.tape(step, row.id)
            with session.recording(tape):
                ending = _derived(function, row.item)
            done = session.done(tape, Outcome(step=step, item=row.id, **ending))
            course.note(done)
            tally.add(done.outcome)
            if done.outcome.failure:
                return row.stopped_by(done.outcome)
            return row.model_copy(update={"fields": row.fields | {name: done.outcome.output}})

        return self._written(course.new_file(), map(derive, self._rows()))

    def _rows(self) -> Iterator[ItemState]:
        with self._path.open("rb") as file:
            yield from map(ItemState.model_validate_json, file)

    @classmethod
    def _written(cls, path: Path, rows: Iterable[ItemState]) -> Self:
        accepted = 0
        with path.open("wb") as file:
            for row in rows:
                accepted += row.status == "accepted"
                file.write(row.model_dump_json().encode() + b"\n")
        return cls(path, accepted)


class Results(Items):
    """Items that have been through an agent and its gate. A flow returns these."""


def _derived(function: Callable[[Item], Any], item: Item) -> dict[str, Any]:
    try:
        return {"status": "accepted", "output": as_json(function(item))}
    except Diverged:
        raise
    except CallFailed as error:
        return {"status": "errored", "failure": error.failure}
    except Exception as error:
        return {
            "status": "errored",
            "failure": Failure(kind="exception", message=code.describe_error(error)),
        }
