"""Expectations that a model judges, in trials of the judge's own bundle."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pinfold import hashes, tables
from pinfold.artifacts.variables import Shape
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.outputs import failure_reason
from pinfold.errors import ServiceError, UsageError, suggest
from pinfold.experiments.evals.expectations import (
    VARIABLES,
    AcceptedResult,
    CelExpectation,
    Expression,
)
from pinfold.experiments.evals.judge_bundles import JudgeFiles
from pinfold.experiments.evals.suite_rows import SuiteRows
from pinfold.experiments.trials import Trial, TrialResults, TrialRunner
from pinfold.log import logger
from pinfold.records.evals import Judgement
from pinfold.records.recording import Usage
from pinfold.specs import Suite

_ANSWERS: dict[str, bool | None] = {
    **dict.fromkeys(["yes", "true", "pass", "1"], True),
    **dict.fromkeys(["no", "false", "fail", "0"], False),
    "": None,
}


class NoVerdict(ServiceError):
    """A judge did not answer, which says nothing about the result that it was shown."""


class Ruling(NamedTuple):
    verdict: Any
    """The judge's output."""
    run_id: str


class ModelJudge:
    """Asks one judge about each result once, however many expectations read its verdict."""

    def __init__(self, files: JudgeFiles, suite: Suite, hidden: Collection[str]) -> None:
        """`hidden` are the columns of people's answers, which it must not be able to copy."""
        self.files, self._suite, self._hidden = files, suite, hidden
        self._bundles = WeakKeyDictionary[TrialRunner, Bundle]()
        self._asked = WeakKeyDictionary[TrialResults, dict[str, Trial]]()
        self._usage: dict[tuple[str, str], Usage] = {}
        self._lock = threading.Lock()

    def check_sees(self, columns: Collection[str]) -> None:
        where, known = self.files.document.where("sees"), [*VARIABLES, *columns]
        for name in self.files.spec.sees:
            if name in self._hidden:
                raise UsageError(f'{where}: "{name}" is what the judge is checked by; take it out')
            if name not in known:
                raise UsageError(f'{where}: a judge is given no "{name}"; {suggest(name, known)}')

    def bundle(self, runner: TrialRunner) -> Bundle:
        with self._lock:
            if runner not in self._bundles:
                self._bundles[runner] = self.files.build(runner)
                logger.info(
                    f"The judge {self.files.name} adds model calls for each accepted result."
                )
            return self._bundles[runner]

    def usage(self, runner: TrialRunner) -> Usage:
        own = (each for (of, _), each in self._usage.copy().items() if of == runner.experiment)
        return sum(own, Usage())

    def ask(self, answers: Sequence[AcceptedResult]) -> None:
        """Put results of one trial to the judge, all in one trial of its own."""
        if not answers:
            return
        judged = answers[0].trial
        runner, asked = judged.runner, self._asked.setdefault(judged, {})
        if not (rows := [self._row(each) for each in answers if each.line["id"] not in asked]):
            return
        name = hashes.digest([judged.run.id, [[row.id, row.fields] for row in rows]])
        arguments = (name, self.bundle(runner), Origin(None, dirty=True), rows, judged.settings)
        trial = runner.trial(*arguments, from_run=judged.run.id)
        if trial.failures:
            trial = runner.trial(*arguments, from_run=judged.run.id, retry=True)
        self._usage[runner.experiment, trial.run_id] = trial.usage
        asked |= dict.fromkeys((row.id for row in rows), trial)

    def ruling(self, answer: AcceptedResult) -> Ruling:
        self.ask([answer])
        name, item = self.files.name, answer.line["id"]
        trial = self._asked[answer.trial][item]
        if trial.fatal:
            kind = UsageError if trial.fatal.exit_status == UsageError.exit_status else NoVerdict
            raise kind(f"the judge {name}: {self.files.in_project_terms(str(trial.fatal))}")
        line = next(each for each in trial.results.lines if each["id"] == item)
        if line["status"] != "accepted":
            raise NoVerdict(
                f"the judge {name} gave no verdict on {item}, in run {trial.run_id[:8]}: "
                f"{failure_reason(line)}"
            )
        return Ruling(line["output"], trial.run_id)

    def _row(self, answer: AcceptedResult) -> tables.Row:
        """It keeps the columns that the flow had, seen or not, so that an erasure finds it."""
        sees, case = self.files.spec.sees, self._shown(answer.case)
        fields = {k: v for k, v in case.items() if k in sees or not self._suite.withholds(k)}
        fields = dict.fromkeys(sees) | fields | answer.values(sees)
        fields |= {"case": case} if "case" in sees else {}
        fields.pop("id", None)
        return tables.Row(answer.line["id"], fields, 0)

    def _shown(self, case: Mapping[str, Any]) -> dict[str, Any]:
        shown = {name: value for name, value in case.items() if name not in self._hidden}
        if isinstance(members := shown.get("members"), list):
            shown["members"] = [self._shown(x) if isinstance(x, dict) else x for x in members]
        return shown


class ModelExpectation(CelExpectation):
    """Holds where the judge's verdict meets `require`."""

    def __init__(
        self, judge: ModelJudge, require: Expression, scope: Mapping[str, Shape], human: str | None
    ) -> None:
        super().__init__(require)
        self.judge, self._scope, self._human = judge, scope, human

    def check(self, runner: TrialRunner) -> None:
        """Find a mistake in the judge, or in what is required of it, before any call is made."""
        fields = self.judge.files.verdict_fields(self.judge.bundle(runner))
        verdict: Shape = None if fields is None else dict.fromkeys(fields)
        self.condition.check_names({**self._scope, "verdict": verdict})

    def values(self, answer: AcceptedResult) -> dict[str, Any]:
        return super().values(answer) | {"verdict": self.judge.ruling(answer).verdict}

    def judgement(self, name: str, answer: AcceptedResult, *, holds: bool) -> Judgement:
        human = _ANSWERS[_word(answer.case.get(self._human))] if self._human else None
        run_id = self.judge.ruling(answer).run_id
        return Judgement(expectation=name, holds=holds, human=human, run_id=run_id)


def check_human(column: str, where: str, rows: SuiteRows) -> None:
    if column not in rows.columns:
        raise UsageError(f'{where}: no case has "{column}"; {suggest(column, rows.columns)}')
    if column not in rows.withheld:
        raise UsageError(f'{where}: the flow would get "{column}"; add it to "withheld"')
    for name, row in rows.by_id.items():
        if _word(row.get(column)) not in _ANSWERS:
            raise UsageError(
                f'{where}: the case {name} has another "{column}" than yes, no or none'
            )


def _word(cell: object) -> str:
    return "" if cell is None else str(cell).strip().lower().removesuffix(".0")
