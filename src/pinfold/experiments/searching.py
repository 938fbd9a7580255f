"""Running the search for causes on real trials, in waves, within a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pinfold import progress, tables
from pinfold.bundles.copies import Bundle
from pinfold.errors import PinfoldError, ServiceError
from pinfold.experiments.factors import Factor
from pinfold.experiments.laboratory import CannotRun, Laboratory, Line, upstream
from pinfold.orchestration.bench import Trial
from pinfold.orchestration.job import Borrowing
from pinfold.records import experiments as records
from pinfold.records.recording import FLOW
from pinfold.stats import attribution

_MOST_AT_ONCE = 8
"""Trials chosen together cannot learn from each other, so wider waves need more of them."""
_MOST_UNRUNNABLE = 20


@dataclass(frozen=True)
class Allowance:
    trials: int
    usd: float | None = None

    def in_words(self, bundle: Bundle, flow: str) -> str:
        catalog = bundle.catalog
        limits = [catalog.policy_of(each).limits for each in bundle.manifest.flows[flow].agents]
        most = [f"{self.trials * sum(each.model_calls for each in limits):,} model calls"]
        if limits and all(each.tokens for each in limits):
            most.append(f"{self.trials * sum(each.tokens or 0 for each in limits):,} tokens")
        most += [f"${self.usd:g}"] if self.usd else []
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
    obstacles: dict[str, str] = field(default_factory=dict)
    stopped: PinfoldError | None = None


class Search:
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
        self._have_run: set[int] = set()
        self._donors: dict[tuple[int, frozenset[str]], str] = {}
        self._steps = question.donor.steps if question.donor else ()
        self._made = self._unrunnable = 0

    def run(self) -> Findings:
        question, stopped = self._question, None
        for number, factor in enumerate(question.factors):
            if obstacle := self._laboratory.obstacle(factor):
                self._exclude(number, obstacle)
        try:
            with progress.meter("Trials", question.allowance.trials) as advance:
                while wave := self._next_wave():
                    self._try(wave)
                    advance(self._made)
        except ServiceError as error:
            stopped = error
        return Findings(self._engine.conclusion(), self._probes, self._obstacles, stopped)

    def _next_wave(self) -> list[attribution.Probe]:
        allowance, spent = self._question.allowance, self._laboratory.bench.usage.cost
        if self._unrunnable > _MOST_UNRUNNABLE or (allowance.usd and (spent or 0) >= allowance.usd):
            return []
        width = min(
            self._laboratory.settings.concurrency, _MOST_AT_ONCE, allowance.trials - self._made
        )
        return self._engine.ask(width) if width > 0 else []

    def _try(self, wave: list[attribution.Probe]) -> None:
        numbered = list(enumerate(wave, self._made))
        self._made += len(wave)
        trials = self._laboratory.side_by_side(lambda pair: self._trial(*pair), numbered)
        for probe, trial in zip(wave, trials, strict=True):
            if any(self._question.factors[each].name in self._obstacles for each in probe.mask):
                continue
            if trouble := self._trouble(trial, probe):
                if self._explained(probe, trouble):
                    continue
            else:
                self._have_run |= probe.mask
            self._tell(probe, trial)

    def _trial(self, name: object, probe: attribution.Probe) -> Trial:
        factors, donor = self._factors(probe), self._question.donor
        steps = upstream(self._steps, factors)
        lender = donor.run_id if donor else self._donors.get((probe.case, steps))
        borrows = Borrowing(lender, steps) if lender and steps else None
        row = self._question.cases[probe.case]
        return self._laboratory.trial(f"{name} {row.id}", factors, [row], borrows)

    def _tell(self, probe: attribution.Probe, trial: Trial) -> None:
        case, factors = self._question.cases[probe.case].id, self._factors(probe)
        passed = not trial.breakdown and self._question.passes(trial.results[case])
        self._engine.tell(probe, passed)
        names = [each.name for each in factors]
        self._probes.append(
            records.Probe(factors=names, case=case, passed=passed, run_id=trial.run_id)
        )
        self._steps = self._steps or (trial.steps if not factors else ())
        # It can lend any run of first steps that it took unperturbed.
        clean = upstream(self._steps, factors) if factors else frozenset(self._steps)
        for length in range(1, len(self._steps)):
            if (steps := self._steps[:length]) and clean.issuperset(steps):
                self._donors.setdefault((probe.case, frozenset([FLOW, *steps])), trial.run_id)

    def _trouble(self, trial: Trial, probe: attribution.Probe) -> str | None:
        """Why a trial says nothing about the outcome."""
        case = self._question.cases[probe.case].id
        failure = trial.failures.get(case)
        if failure and failure.kind == "service":
            return failure.message
        if self._question.crashes_count and not isinstance(trial.breakdown, CannotRun):
            return None
        if trial.breakdown:
            return str(trial.breakdown)
        crashed = failure and failure.kind == "exception"
        return (
            failure.message
            if failure and crashed and not self._question.passes(trial.results[case])
            else None
        )

    def _explained(self, probe: attribution.Probe, trouble: str) -> bool:
        """Find the perturbation that cannot run. False where the trial is to count after all."""

        def troubled(*mask: int) -> str | None:
            alone = attribution.Probe(frozenset(mask), probe.case)
            self._made += 1
            return self._trouble(self._trial(f"check {self._made}", alone), alone)

        if (own := troubled() if probe.mask else trouble) is not None:
            raise ServiceError(f"it fails with nothing changed, so no trial would tell: {own}")
        if not self._question.crashes_count:
            for number in sorted(probe.mask - self._have_run):
                if obstacle := troubled(number):
                    self._exclude(number, obstacle)
                    return True
                self._have_run.add(number)
        if self._laboratory.obstacle(*self._factors(probe)) is None:
            return False
        self._unrunnable += 1
        return True

    def _exclude(self, number: int, obstacle: str) -> None:
        self._engine.exclude(number)
        self._obstacles[self._question.factors[number].name] = obstacle

    def _factors(self, probe: attribution.Probe) -> list[Factor]:
        return [self._question.factors[each] for each in sorted(probe.mask)]


def described(findings: Findings, factors: Sequence[Factor]) -> dict[str, Any]:
    """The fields of an `Attribution` that the search decides."""
    conclusion = findings.conclusion
    effects = [
        records.Effect(factor=factor.name, state="cannot run", detail=obstacle)
        if (obstacle := findings.obstacles.get(factor.name))
        else records.Effect(
            factor=factor.name,
            state=effect.state,
            effect=round(effect.effect, 3),
            interval=(round(effect.interval[0], 3), round(effect.interval[1], 3)),
            bound=round(effect.bound, 3) if effect.state == "idle" else None,
            tokens=factor.tokens,
            detail=factor.how,
        )
        for factor, effect in zip(factors, conclusion.effects, strict=True)
    ]
    return {
        "verdict": conclusion.verdict,
        "complete": conclusion.complete,
        "baseline": tuple(conclusion.baseline),
        "causes": [
            records.Cause(factors=[factors[n].name for n in cause.factors], relation=cause.relation)
            for cause in conclusion.causes
        ],
        "effects": effects,
        "probes": findings.probes,
        "stopped": str(findings.stopped) if findings.stopped else None,
    }
