"""Running the search for causes on real trials, in waves, within a budget."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinfold import progress, tables
from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import Trial, concurrently
from pinfold.experiments.variant_trials import CannotRun, Laboratory, Line, upstream
from pinfold.models import pointers
from pinfold.records import experiments as records
from pinfold.records.recording import Usage
from pinfold.stats import attribution

_MOST_AT_ONCE = 8
"""Trials chosen together cannot learn from each other, so wider waves need more of them."""
_MOST_DISCARDED = 20


@dataclass(frozen=True)
class Allowance:
    trials: int
    usd: float | None = None

    def spent(self, usage: Usage) -> bool:
        return self.usd is not None and (usage.cost or 0) >= self.usd

    def in_words(self, bundle: Bundle, flow: str) -> str:
        catalog = bundle.catalog
        for name in {spec.model for spec in catalog.agents.values()} if self.usd else ():
            if not pointers.is_priced(catalog.pointers[name]):
                raise UsageError(f'--budget-usd needs a "price" in {path_of("model", name)}')
        limits = [catalog.policy_of(each).limits for each in bundle.manifest.flows[flow].agents]
        most = [f"{self.trials * sum(each.model_calls for each in limits):,} model calls"]
        if limits and all(each.tokens for each in limits):
            most.append(f"{self.trials * sum(each.tokens or 0 for each in limits):,} tokens")
        most += [f"${self.usd:g}"] if self.usd is not None else []
        return f"at most {self.trials:,} trials, and so at most {' and '.join(most)}"


@dataclass(frozen=True)
class Question:
    factors: list[Factor]
    cases: list[tables.Row]
    passes: Callable[[Line], bool]
    seed: int
    allowance: Allowance
    seeks_gains: bool = False
    crashes_count: bool = False
    """A perturbation that crashes is the very thing looked for, as in a bisection."""
    donor: Trial | None = None
    """A run that has every case's unperturbed steps."""


@dataclass
class Findings:
    conclusion: attribution.Conclusion
    probes: list[records.Probe]
    other_trials: int
    obstacles: dict[str, str]
    stopped: PinfoldError | None


class _Trouble(NamedTuple):
    """Why a trial may say nothing about the outcome."""

    message: str
    outage: bool = False


class Search:
    """Every trial, the baseline too, borrows the same steps: those upstream of all the factors.

    Were each to borrow all that it could, a noisy first agent would be held still in some trials
    and not in others, and its idle factors would seem to matter.
    """

    def __init__(self, laboratory: Laboratory, question: Question) -> None:
        self._laboratory, self._question = laboratory, question
        self._engine = attribution.Search(
            len(question.factors),
            len(question.cases),
            seed=question.seed,
            budget=question.allowance.trials,
            helpful=question.seeks_gains,
        )
        self._probes: list[records.Probe] = []
        self._obstacles: dict[str, str] = {}
        self._cases = list(question.cases)
        self._lenders: dict[str, Trial] = {}
        self._made = self._discarded = 0
        self._outage: str | None = None

    def run(self) -> Findings:
        question, stopped = self._question, None
        for number, factor in enumerate(question.factors):
            if obstacle := self._laboratory.obstacle(factor):
                self._exclude(number, obstacle)
        try:
            with progress.meter("Trials", question.allowance.trials) as advance:
                while self._discarded <= _MOST_DISCARDED and (wave := self._next_wave()):
                    self._try(wave)
                    advance(self._made)
            if self._outage and not self._probes:
                raise ServiceError(f"no trial got an answer: {self._outage}")
        except ServiceError as error:
            stopped = error
        others = self._made - len(self._probes)
        return Findings(self._engine.conclusion(), self._probes, others, self._obstacles, stopped)

    @property
    def _left(self) -> int:
        allowance = self._question.allowance
        return 0 if allowance.spent(self._laboratory.bench.usage) else allowance.trials - self._made

    def _next_wave(self) -> list[attribution.Probe]:
        width = min(self._laboratory.settings.concurrency, _MOST_AT_ONCE, self._left)
        return self._engine.ask(width) if width > 0 else []

    def _try(self, wave: list[attribution.Probe]) -> None:
        rows = [self._cases[probe.case % len(self._cases)] for probe in wave]
        plans = [(self._made + n, wave[n].mask, row) for n, row in enumerate(rows)]
        self._made += len(wave)
        trials = concurrently(lambda plan: self._trial(*plan), plans, width=len(plans))
        for probe, row, trial in zip(wave, rows, trials, strict=True):
            if any(each.name in self._obstacles for each in self._factors(probe.mask)):
                continue
            trouble = self._trouble(trial, row)
            if trouble is None or self._counts_after_all(probe.mask, row, trouble):
                self._tell(probe, row, trial)
            else:
                self._discarded += 1
                self._outage = trouble.message if trouble.outage else self._outage

    def _trial(self, number: int, mask: Iterable[int], row: tables.Row) -> Trial:
        borrows = None
        if lender := self._question.donor or self._lenders.get(row.id):
            varied = [each for each in self._question.factors if each.name not in self._obstacles]
            borrows = BorrowedRecording(lender.run_id, upstream(lender.steps, varied))
        return self._laboratory.trial(f"{number} {row.id}", self._factors(mask), [row], borrows)

    def _tell(self, probe: attribution.Probe, row: tables.Row, trial: Trial) -> None:
        passed = not trial.breakdown and self._question.passes(trial.results[row.id])
        self._engine.tell(probe, passed)
        names = [each.name for each in self._factors(probe.mask)]
        self._probes.append(
            records.Probe(factors=names, case=row.id, passed=passed, run_id=trial.run_id)
        )
        if not trial.breakdown:
            self._lenders.setdefault(row.id, trial)

    def _trouble(self, trial: Trial, row: tables.Row) -> _Trouble | None:
        failure, breakdown = trial.failures.get(row.id), trial.breakdown
        if failure and failure.kind == "service":
            return _Trouble(failure.message, outage=True)
        if breakdown and breakdown.exit_status == ServiceError.exit_status:
            return _Trouble(str(breakdown), outage=True)
        if self._question.crashes_count and not isinstance(breakdown, CannotRun):
            return None
        if breakdown:
            return _Trouble(str(breakdown))
        crashed = failure and failure.kind == "exception"
        if failure and crashed and not self._question.passes(trial.results[row.id]):
            return _Trouble(failure.message)
        return None

    def _counts_after_all(self, mask: frozenset[int], row: tables.Row, trouble: _Trouble) -> bool:
        """Blame the case, or one perturbation. A crash that needs several is a real effect."""

        def troubled(*alone: int) -> _Trouble | None:
            self._made += 1
            return self._trouble(self._trial(self._made - 1, alone, row), row)

        if row not in self._cases or self._laboratory.obstacle(*self._factors(mask)):
            return False
        if self._left <= len(mask):
            return False
        if own := troubled() if mask else trouble:
            if own.outage or self._cases == [row]:
                raise ServiceError(f"it fails with nothing changed: {own.message}")
            self._cases.remove(row)
            return False
        for number in sorted(mask):
            if alone := troubled(number):
                self._exclude(number, alone.message)
                return False
        return not trouble.outage

    def _exclude(self, number: int, obstacle: str) -> None:
        self._engine.exclude(number)
        self._obstacles[self._question.factors[number].name] = obstacle

    def _factors(self, mask: Iterable[int]) -> list[Factor]:
        return [self._question.factors[each] for each in sorted(mask)]


def described(findings: Findings, factors: Sequence[Factor]) -> dict[str, Any]:
    """The fields of an `Attribution` that the search decides."""
    conclusion = findings.conclusion
    effects = [
        _effect(factor, effect, findings.obstacles.get(factor.name))
        for factor, effect in zip(factors, conclusion.effects, strict=True)
    ]
    named = conclusion.causes or any(each.state == "harms" for each in effects)
    return {
        "verdict": "found" if named else "none" if conclusion.complete else "undecided",
        "complete": conclusion.complete,
        "baseline": tuple(conclusion.baseline),
        "causes": [
            records.Cause(factors=[factors[n].name for n in cause.factors], relation=cause.relation)
            for cause in conclusion.causes
        ],
        "effects": effects,
        "probes": findings.probes,
        "other_trials": findings.other_trials,
        "stopped": str(findings.stopped) if findings.stopped else None,
    }


def _effect(factor: Factor, effect: attribution.Effect, obstacle: str | None) -> records.Effect:
    if obstacle:
        return records.Effect(factor=factor.name, state="cannot run", detail=obstacle)
    if effect.state == "harms" and factor.loosens_the_gate:
        detail = "more passes, but the gate changes with it, so that counts as no gain"
        return records.Effect(factor=factor.name, state="unknown", detail=detail)
    return measured(factor, effect)


def measured(factor: Factor, effect: attribution.Effect) -> records.Effect:
    return records.Effect(
        factor=factor.name,
        state=effect.state,
        effect=round(effect.effect, 3),
        interval=(round(effect.interval[0], 3), round(effect.interval[1], 3)),
        bound=round(effect.bound, 3) if effect.state == "idle" else None,
        tokens=factor.tokens,
        detail=factor.how,
    )
