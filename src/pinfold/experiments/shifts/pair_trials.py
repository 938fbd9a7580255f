"""Running the trials that judge a shift, on cases drawn from a channel's runs."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from pinfold import hashes
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine import planner
from pinfold.experiments.diagnosis_trials import MAX_CASE_ROWS
from pinfold.experiments.shifts.verdict import (
    MAX_CONTROLS,
    MAX_PAIRS,
    WAVE_SIZE,
    FreshPair,
    TrialsInterrupted,
)
from pinfold.experiments.trials import TrialRunner, concurrently
from pinfold.history import cases
from pinfold.history.cases import CaseRows
from pinfold.history.shares import CaseShares, CaseValues, StepField
from pinfold.store import runs
from pinfold.store.runs import Run


class _Drawn(NamedTuple):
    case: CaseRows
    recorded: CaseShares


class PairTrials:
    """Each case is tried once: to repeat a few would pass them off as a large sample."""

    def __init__(
        self,
        runner: TrialRunner,
        bundles: tuple[Bundle, Bundle],
        suspect_runs: Sequence[Run],
        baseline_runs: Sequence[Run],
        fields: Sequence[StepField],
    ) -> None:
        """Of the bundles, the live one comes first."""
        self._runner, self._bundles, self._names = runner, bundles, itertools.count()
        self._suspect_runs, self._baseline_runs = suspect_runs, baseline_runs
        self._settings = planner.merge_settings(suspect_runs[-1].start.settings, {})
        self._fields = fields

    def pairs(self) -> Iterator[list[FreshPair]]:
        for wave in _waves(self._draw(self._suspect_runs, MAX_PAIRS)):
            # Concurrently, so that a brief change in a service affects both alike.
            answers = concurrently(partial(self._ask, wave), self._bundles, width=2)
            yield list(map(FreshPair, *answers, (each.recorded for each in wave)))

    def controls(self) -> Iterator[list[tuple[CaseShares, CaseShares]]]:
        for wave in _waves(self._draw(self._baseline_runs, MAX_CONTROLS)):
            fresh = self._ask(wave, self._bundles[1])
            yield list(zip(fresh, (each.recorded for each in wave), strict=True))

    def _draw(self, source: Sequence[Run], size: int) -> list[_Drawn]:
        """A uniform sample of the distinct cases that got one of the fields.

        A case's rank is a hash of its rows, so one that came in many runs is drawn once.
        """
        drawn: dict[str, _Drawn] = {}
        for run in source:
            recorded = CaseValues(run, self._fields)
            ranked = (
                (hashes.digest([self._runner.experiment, _identity(each.case)]), found)
                for each in cases.of_run(run, self._runner.scratch)
                if len(each.case.rows) <= MAX_CASE_ROWS
                if (found := _Drawn(each.case, recorded.of(each))).recorded
            )
            both = drawn | dict(heapq.nsmallest(size, ranked, key=itemgetter(0)))
            drawn = {rank: both[rank] for rank in sorted(both)[:size]}
        return list(drawn.values())

    def _ask(self, wave: Sequence[_Drawn], bundle: Bundle) -> list[CaseShares]:
        answers: dict[int, CaseShares] = {}
        errors: list[str] = []
        for batch in _batches([each.case for each in wave]):
            name, rows = str(next(self._names)), cases.rows_in(batch.values())
            trial = self._runner.trial(
                name, bundle, Origin(None, dirty=False), rows, self._settings
            )
            if trial.fatal:
                raise TrialsInterrupted(f"bundle {bundle.id[:12]} gave no results")
            fresh = CaseValues(runs.load(self._runner.store, trial.run_id), self._fields)
            answers |= {n: fresh.of(trial.results.of(case)) for n, case in batch.items()}
            errors += [each.kind for each in map(trial.failure, batch.values()) if each]
        if len(errors) > len(wave) / 2:
            # Only the kind: a message may quote an item, and the trial's own record has it.
            raise TrialsInterrupted(
                f"bundle {bundle.id[:12]} errored on {len(errors)} of {len(wave)} items "
                f"({errors[0]}); see: pinfold show {trial.run_id}"
            )
        return [answers[number] for number in range(len(wave))]


def _identity(case: CaseRows) -> list[object]:
    return [[row.id, row.fields] for row in case.rows]


def _waves(drawn: Sequence[_Drawn]) -> Iterator[Sequence[_Drawn]]:
    return (drawn[first : first + WAVE_SIZE] for first in range(0, len(drawn), WAVE_SIZE))


def _batches(wave: Sequence[CaseRows]) -> list[dict[int, CaseRows]]:
    """Cases of different runs may share an id or a group, and then need a trial each."""
    batches: list[tuple[set[str], dict[int, CaseRows]]] = []
    for number, case in enumerate(wave):
        ids = {case.id, *(row.id for row in case.rows)}
        if (fitting := next((each for each in batches if not ids & each[0]), None)) is None:
            batches.append(fitting := (set(), {}))
        fitting[0].update(ids)
        fitting[1][number] = case
    return [batch for _, batch in batches]
