"""Finding the items to erase in every stored input, and following them from flow to flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pinfold import hashes, progress
from pinfold.history.erasure import run_files
from pinfold.history.erasure.derivation import Derivation
from pinfold.history.erasure.field_match import FieldMatch, InputLine
from pinfold.history.erasure.terms import Terms, is_searchable
from pinfold.store import input_files
from pinfold.store.runs import Run


def upstream_runs(run: Run) -> set[str]:
    """The runs whose results are this one's input."""
    taken = run.plan.input
    return set(filter(None, [taken.from_run, *taken.earlier_runs]))


@dataclass
class InputMatches:
    """What one run's input has."""

    rows: dict[str, InputLine] = field(default_factory=dict)
    has_field: bool = False
    mentions: list[str] = field(default_factory=list)
    """The other items that have the value somewhere in their fields."""
    files: dict[str, str] = field(default_factory=dict)
    """The other items' files, each with an item that has it."""


class ItemSearch:
    def __init__(self, condition: FieldMatch) -> None:
        self.condition = condition
        self.inputs: dict[str, InputMatches] = {}
        self.derivations: dict[str, Derivation] = {}
        """For each run that has an item to erase."""
        self._value = Terms(filter(is_searchable, [condition.value]))
        self._runs: dict[str, Run] = {}
        self._copies: set[str] = set()
        """The digests of rows that only their origin gives away, since a trial does not keep it."""

    def add(self, runs: Sequence[Run]) -> None:
        self._runs |= {run.id: run for run in runs}
        todo = runs
        while todo:
            changed, copies = self._read(todo), len(self._copies)
            for run in changed:
                self.derivations[run.id] = Derivation(run, rows := self.inputs[run.id].rows)
                derived = (row for row in rows.values() if not self.condition.matches(row))
                self._copies.update(map(hashes.digest, derived))
            upstream = {run.id for run in changed}
            downstream = [run for run in runs if upstream_runs(run) & upstream]
            todo = runs if len(self._copies) > copies else downstream

    def _read(self, runs: Sequence[Run]) -> list[Run]:
        """Returns the runs in which more was found."""
        changed = []
        found = input_files.for_each(self._search, runs)
        with progress.meter("Searching runs", len(runs)) as advance:
            for done, (run, matches) in enumerate(zip(runs, found, strict=True), 1):
                if len(matches.rows) > len(self.inputs.get(run.id, InputMatches()).rows):
                    changed.append(run)
                self.inputs[run.id] = matches
                advance(done)
        return changed

    def _search(self, run: Run) -> InputMatches:
        found, value = InputMatches(), self.condition.value
        inherited = self._inherited(run)
        for data, row in run_files.input_lines(run):
            found.has_field |= bool(values := self.condition.values(row))
            is_copy = self._copies and hashes.digest(row) in self._copies
            if value in values or row["id"] in inherited or is_copy:
                found.rows[row["id"]] = row
                continue
            found.files |= dict.fromkeys(row.get("files", ()), row["id"])
            if value.casefold() in data.decode().casefold() and self._value.found_in(row):
                found.mentions.append(row["id"])
        return found

    def _inherited(self, run: Run) -> set[str]:
        """Its items that were erased results. Each came from the latest run that had its id."""
        taken, inherited = run.plan.input, set[str]()
        for run_id in reversed([taken.from_run or "", *taken.earlier_runs]):
            if inherited and (later := self._runs.get(run_id)) and later.end:
                lines = run_files.result_lines(later, later.end)
                inherited.difference_update(line.value["id"] for line in lines)
            if derivation := self.derivations.get(run_id):
                inherited |= derivation.result_ids
        return inherited

    @property
    def item_ids(self) -> set[str]:
        """An item counts once, however many runs had it. What was made from it does not count."""
        rows = (row for each in self.inputs.values() for row in each.rows.values())
        return {row["id"] for row in rows if self.condition.matches(row)}

    @property
    def files(self) -> set[str]:
        rows = (row for each in self.inputs.values() for row in each.rows.values())
        return {sha256 for row in rows for sha256 in row.get("files", ()) if sha256}

    def terms(self, wanted: Callable[[str], bool] = bool) -> Terms:
        """The value, and those of the items' ids and values that no item beside them has."""
        found = self.derivations.values()
        own = {text for each in found for text in each.values}
        own -= {text for each in found for text in each.shared}
        return Terms({*filter(wanted, own), *filter(is_searchable, [self.condition.value])})
