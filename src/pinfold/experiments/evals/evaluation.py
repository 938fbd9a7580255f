"""`pinfold eval`: shuffled cases, in waves, until the evidence decides."""

import math
import random
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pinfold import progress, tables
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import ServiceError, UsageError
from pinfold.experiments.evals import suites
from pinfold.experiments.evals.scoreboard import UNDECIDED, EvalAborted, Scoreboard, overall_test
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner, concurrently, run_experiment
from pinfold.history import cases
from pinfold.history.cases import CaseRows, ResultLine
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.evals import RAN_OUT, CriterionResult, Eval
from pinfold.records.recording import Usage
from pinfold.specs import RunSettings
from pinfold.stats.sequential import PassRateTest, SequentialTest
from pinfold.store import Store, evidence, runs

_EXIT_STATUS = {"pass": 0, "fail": 1}
_GOOD_CHANCE = 0.95
_EXHAUSTIVE_WAVE = 100

Export = Callable[[Eval, Scoreboard], None]


class _Regrouped(Exception):
    """A wave has shown that the flow groups its rows, so it may have held only part of a group."""


@dataclass(frozen=True)
class SuiteForecast:
    """The chances that a suite passes a healthy bundle, or leaves it undecided."""

    cases: int
    passes: float
    undecided: float
    cases_needed: int | None

    def __str__(self) -> str:
        said = (
            f"With {counted(self.cases, 'case')}, a healthy bundle passes {self.passes:.0%} of the "
            f"time and is left undecided {self.undecided:.0%} of the time."
        )
        if self.passes >= _GOOD_CHANCE:
            return said
        goal = f"{_GOOD_CHANCE:.0%}"
        if self.cases_needed is None:
            return f"{said} No number of cases brings that to {goal}."
        return f"{said} To pass {goal} of the time it needs {self.cases_needed:,} cases."


def forecast(judge: Judge, *, comparing: bool, groups: int = 0) -> SuiteForecast:
    """For the overall pass rate. `groups` is the number of cases, where they are not the rows."""
    test = overall_test(judge.spec, comparing=comparing)
    return _forecast(test, judge.spec.target, groups or len(judge.cases))


def _forecast(test: SequentialTest, rate: float, size: int) -> SuiteForecast:
    chances = test.chances(rate, size)
    return SuiteForecast(size, chances.passes, chances.undecided, test.cases_needed(rate))


def earlier_evals(
    store: Store, flow: str, bundle_id: str, judge: Judge, against: str | None = None
) -> list[Eval]:
    """A bundle's evals on this suite, oldest first: plain ones, or comparisons with `against`."""
    found = evidence.for_bundle(store, Eval, flow, bundle_id)
    return [each for each in found[::-1] if (each.suite, each.against) == (judge.digest, against)]


def evaluate(
    store: Store,
    flow: str,
    pinned: PinnedBundle,
    judge: Judge,
    settings: RunSettings,
    *,
    against: PinnedBundle | None = None,
    seed: int | None = None,
    exhaustive: bool = False,
    export: Export | None = None,
) -> Eval:
    """Run an eval. If it tried any case, it is stored however it ends, and then exported."""
    spec = judge.spec
    record = Eval(
        **evidence.header(runs.new_id(), flow, pinned.bundle.id),
        # An older reader would take the cases drawn for a criterion for part of the sample.
        format=2 if spec.criteria else 1,
        commit=pinned.origin.commit,
        dirty=pinned.origin.dirty,
        suite=judge.digest,
        seed=secrets.randbits(32) if seed is None else seed,
        threshold=spec.threshold,
        target=spec.target,
        against=against.bundle.id if against else None,
        margin=spec.margin if against else None,
        exhaustive=exhaustive,
    )
    loop = _EvalLoop(record, judge, [pinned, against] if against else [pinned], settings, export)
    return run_experiment("eval", record.id, flow, store, loop.run)


class _EvalLoop:
    def __init__(
        self,
        record: Eval,
        judge: Judge,
        sides: list[PinnedBundle],
        settings: RunSettings,
        export: Export | None,
    ) -> None:
        self.record, self.judge, self.sides, self.export = record, judge, sides, export
        self.settings, self.trials = settings, judge.spec.trials
        self.grouped_by: frozenset[str | None] = frozenset()
        self.scoreboard = self._scoreboard([])

    def _scoreboard(self, found: list[CaseRows]) -> Scoreboard:
        shuffled = random.Random(self.record.seed).sample(found, len(found))
        comparing, exhaustive = len(self.sides) > 1, self.record.exhaustive
        return Scoreboard(self.judge, shuffled, comparing=comparing, exhaustive=exhaustive)

    def run(self, runner: TrialRunner) -> Eval:
        try:
            self.judge.check_models(runner)
            bundles = [side.bundle for side in self.sides]
            self.grouped_by = runner.probe_grouping(bundles, self.judge.cases, self.settings)
            while True:
                with suppress(_Regrouped):
                    (self._run_whole if None in self.grouped_by else self._run_waves)(runner)
                    break
        except (ServiceError, EvalAborted) as error:
            return self._save(runner, str(error), error.exit_status)
        except BaseException as error:
            if self.scoreboard.scored:
                self._save(runner, str(error) or "it was interrupted", UNDECIDED)
            raise
        return self._save(runner, RAN_OUT, None)

    def _begin(self, lines: Sequence[ResultLine] = ()) -> None:
        """Find the cases and their order, check them, and say how likely they are to decide."""
        judge, found = self.judge, cases.connect(self.judge.rows.visible, self.grouped_by, lines)
        board = self.scoreboard = self._scoreboard(found)
        if self.grouped_by:
            rows = counted(len(judge.rows.visible), "row")
            logger.info(f"The flow groups the suite's {rows} into {counted(len(found), 'case')}.")
        if len(judge.cases) == len(judge.rows.visible):  # Or else the suite has said so already.
            suites.report_unfilled(
                judge.spec, [case.id for case in board.unfilled], len(board.cases)
            )
        if judge.labeller:  # A mistake in `actual` is found before any call.
            for case in board.cases:
                judge.labeller.actual(judge.rows.of_case(case))
        for each in board.criteria():
            where = judge.criteria[each.name].where
            if not each.selected and judge.has_own_cases:
                raise UsageError(f"{where}: it selects no case; correct it, or add such cases")
            if not each.selected or (each.unfilled and each.target is None):
                logger.warning(f"{where}: the eval cannot pass, since {_obstacle(each)}")
        if not self.record.exhaustive:
            self._log_forecasts()

    def _log_forecasts(self) -> None:
        board = self.scoreboard
        overall = forecast(self.judge, comparing=len(self.sides) > 1, groups=len(board.cases))
        logger.info(f"Overall: {overall}" if board.slices else str(overall))
        for name, each in board.slices.items():
            if isinstance(test := each.test, PassRateTest) and each.members:
                logger.info(f"Criterion {name}: {_forecast(test, test.target, len(each.members))}")

    def _run_waves(self, runner: TrialRunner) -> None:
        """Batches of cases, none much larger than the fewest that could still decide."""
        self._begin()
        board = self.scoreboard
        at_once = math.ceil(self.settings.concurrency / self.trials / len(self.sides))
        least = max(at_once, _EXHAUSTIVE_WAVE) if self.record.exhaustive else at_once
        with progress.meter("Cases", len(board.cases)) as advance:
            while wave := board.test.next_wave(least):
                rows = cases.rows_in(board.cases[number] for number in wave)
                self._score(wave, self._try(runner, rows, name=wave[0]))
                advance(len(board.scored))

    def _run_whole(self, runner: TrialRunner) -> None:
        """Only the results tell the groups. Rows that any trial put together are one case."""
        logger.info("No column tells the flow's groups, so the whole suite runs at once.")
        done = self._try(runner, self.judge.cases, name=0)
        self._begin([line for trial in done for line in trial.results.lines])
        self._score(range(len(self.scoreboard.cases)), done)

    def _try(self, runner: TrialRunner, rows: list[tables.Row], name: int) -> list[Trial]:
        plans = [(side, n) for side in range(len(self.sides)) for n in range(self.trials)]
        share = max(self.settings.concurrency // len(plans), 1)
        settings = self.settings.model_copy(update={"concurrency": share})

        def run(plan: tuple[int, int]) -> Trial:
            side, label = self.sides[plan[0]], f"{len(self.grouped_by)} {name} {plan}"
            arguments = (label, side.bundle, side.origin, rows, settings)
            trial = runner.trial(*arguments)
            return runner.trial(*arguments, retry=True) if trial.failures else trial

        done = concurrently(run, plans, width=self.settings.concurrency)
        if found := {each for trial in done for each in trial.results.grouped_by} - self.grouped_by:
            self.grouped_by, self.scoreboard = self.grouped_by | found, self._scoreboard([])
            raise _Regrouped
        return done

    def _score(self, wave: Sequence[int], done: list[Trial]) -> None:
        def ask_models(trial: Trial) -> None:
            if not trial.fatal:
                self.judge.ask_models([trial.results.of(self.scoreboard.cases[n]) for n in wave])

        if self.judge.models:
            concurrently(ask_models, done, width=self.settings.concurrency)
        self.scoreboard.add(wave, done)

    def _save(self, runner: TrialRunner, reason: str, exit_status: int | None) -> Eval:
        """`reason` and `exit_status` are for an eval that has no verdict."""
        board = self.scoreboard
        # One that was to try every case has no verdict until it has.
        verdict = None if exit_status and self.record.exhaustive else board.test.verdict
        judged = [each.usage(runner) for each in self.judge.models]
        outcome = board.summary() | {
            "verdict": verdict or "undecided",
            "reason": None if verdict else reason,
            "exit_status": _EXIT_STATUS[verdict] if verdict else exit_status or UNDECIDED,
            "groups": len(board.cases) if self.grouped_by else 0,
            "usage": runner.usage,
            "judge_usage": sum(judged, Usage()) if judged else None,
        }
        record = evidence.add(runner.store, self.record.model_copy(update=outcome))
        if self.export:
            self.export(record, board)
        return record


def _obstacle(criterion: CriterionResult) -> str:
    return "it selects an unfilled case" if criterion.selected else "it selects none of these cases"
