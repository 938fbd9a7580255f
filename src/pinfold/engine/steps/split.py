"""The steps behind `Items.split` and `Items.join`: an item into its parts, and back."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from pinfold import hashes
from pinfold.documents.file import check_passed_on, hashes_in, restore
from pinfold.engine.context import RunContext
from pinfold.engine.steps.field import with_field
from pinfold.engine.steps.function import FunctionStep
from pinfold.engine.steps.group import GROUP_FIELDS, is_group
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.items import Item, ItemFile, ItemState
from pinfold.recording.json_values import to_json
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome
from pinfold.specs import Policy

MAX_PARTS = 100_000

Splitter = Callable[[Item], Iterable[Mapping[str, Any] | BaseModel]]


class SplitStep(FunctionStep):
    """Its recorded output is the number of parts and their hash. A replay makes them again."""

    def __init__(self, run: RunContext, function: Splitter, seconds: float | None) -> None:
        super().__init__(run, "split", "the split", seconds)
        self._function, self._folder = function, run.new_file().with_suffix("")

    def tally(self) -> StepTally:
        return StepTally(self.label, "split", Policy().max_not_accepted)

    def parents_and_parts(self, items: ItemFile) -> tuple[ItemFile, ItemFile]:
        self._folder.mkdir()
        parents = self.map(items)
        states = itertools.chain.from_iterable(map(self._parts_of, parents.positioned()))
        parts = ItemFile.write(self.run.new_file(), states)
        shutil.rmtree(self._folder, ignore_errors=True)
        return parents, parts

    def compute(self, item: Item) -> dict[str, Any]:
        parts, digest, count = self._function(item), hashlib.sha256(), 0
        if isinstance(parts, Mapping | str | BaseModel) or not isinstance(parts, Iterable):
            raise TypeError(f"split needs a dict for each part, not one {type(parts).__name__}")
        with self._spool(item.id).open("wb") as file:
            for count, part in enumerate(parts, 1):
                if not isinstance(fields := to_json(part), dict):
                    kind = type(part).__name__
                    raise TypeError(f'part {count} is a {kind}; yield a dict, like {{"text": …}}')
                check_passed_on(part, item.fields)
                if count > MAX_PARTS:
                    raise ValueError(f"it has more than {MAX_PARTS:,} parts")
                file.write(line := dumps(fields).encode() + b"\n")
                digest.update(line)
        return {"output": {"parts": count, "sha256": digest.hexdigest()}}

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        assert isinstance(output, dict)
        return state.but(parts=output["parts"])

    def _spool(self, item: str) -> Path:
        return self._folder / hashes.digest(item)

    def _parts_of(self, parent: ItemState) -> Iterator[ItemState]:
        if not (parent.active and parent.parts):
            yield parent.but(carried=True)
            return
        own = GROUP_FIELDS if is_group(parent) else ()  # Else each part would hold all members.
        inherited = {name: value for name, value in parent.fields.items() if name not in own}
        known, made_from = set(parent.files), self._made_from(parent)
        with self._spool(parent.id).open("rb") as file:
            for number, line in enumerate(file, 1):
                yield ItemState(
                    id=f"{parent.id}/{number}",
                    fields=(fields := inherited | json.loads(line)),
                    files=hashes_in(restore(fields, known)),
                    outputs=parent.outputs,
                    escalated=parent.escalated,
                    position=f"{parent.position}.{number:06d}",
                    made_by=self.label,
                    parent=parent.id,
                    inherits=True,
                    **made_from,
                )

    def _made_from(self, parent: ItemState) -> dict[str, Any]:
        if not is_group(parent):
            return {"inputs": parent.input_ids, "group_file": parent.group_file}
        path = self.run.new_file()
        path.write_text(parent.model_dump_json(include={"inputs", "left_out"}), encoding="utf-8")
        return {"group_file": path}


def join(
    run: RunContext, parents: ItemFile, parts: ItemFile, name: str, *, allow_failed: bool
) -> tuple[ItemFile, set[str]]:
    """The parents, each with its parts' last outputs, and the names of the parts' other outputs.

    Both files are in input order.
    """
    dropped = set[str]()
    run.tallies.append(tally := StepTally(run.step_label("join"), "join", tolerance=1))
    left = (part for part in parts.states() if not part.carried)

    def joined(parent: ItemState) -> ItemState:
        if not parent.active:
            return parent
        outputs, stops, waits = [], [], False
        for number in range(1, parent.parts + 1):
            if (part := next(left, None)) is None or part.id != f"{parent.id}/{number}":
                raise UsageError(
                    f'join("{name}") lacks the part {parent.id}/{number}; after `rejected` or '
                    "`errored`, merge the parts with the others before you join them"
                )
            outputs.append(None if part.stops or part.inherits else part.item.output)
            stops += part.stops
            waits |= part.waiting
            if not part.stops:
                dropped.update({*list(part.outputs)[:-1]} - parent.outputs.keys())
        if waits:
            return parent.but(waiting=True)
        failed = sum(each is None for each in outputs) if stops else 0
        if stops and not (allow_failed and failed < len(outputs)):
            # An error comes first, since a resume may yet mend it.
            state = parent.stopped_by(*sorted(stops, key=lambda stop: stop.status != "errored"))
            ending = state.stops[0].model_dump(include={"status", "violations", "failure"})
        else:
            state = with_field(run, parent, name, list[JsonValue](outputs))
            left_out = list(dict.fromkeys(stop.item for stop in stops))
            tally.left_out += len(left_out)
            ending = {"status": "accepted", "output": {"left_out": left_out} if stops else None}
        run.record(outcome := Outcome(step=tally.name, item=parent.id, **ending), live_calls=0)
        tally.counts = tally.counts.plus(outcome.status)
        return state

    return ItemFile.write(run.new_file(), map(joined, parents.states())), dropped
