"""Running the search for causes on real trials, in waves, within a budget."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinfold import hashes, progress
from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import ServiceError, UsageError
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import Trial, TrialRunner, concurrently, run_experiment
from pinfold.experiments.variant_trials import BadVariant, VariantRunner, upstream
from pinfold.history.cases import CaseResult, CaseRows
from pinfold.history.flow_shape import output_policies, shape_of_flow
from pinfold.log import logger
from pinfold.models import prices
from pinfold.records.experiments import SMALLEST_EFFECT, Attribution, Cause, Effect, Probe
from pinfold.stats.attribution import BayesianSearch, EffectEstimate, TrialSpec
from pinfold.store import Store, evidence

_MAX_WAVE = 8
"""Trials chosen together cannot learn from each other, so wider waves need more of them."""
_MAX_DISCARDED = 20


@dataclass(frozen=True)
class TrialBudget:
    trials: int
    usd: float | None = None
    thorough: bool = False
    """Whether to go on spending it, once the causes are found, to show the other factors idle."""

    def is_spent(self, runner: TrialRunner) -> bool:
        """Whether the trials have cost `usd`. Raises where their cost is not known."""
        if self.usd is None:
            return False
        if runner.budgeted_cost()[0] >= self.usd:
            return True
        self.require_known_cost(runner)
        return False

    def require_known_cost(self, runner: TrialRunner) -> None:
        if self.usd is not None and (unknown := runner.budgeted_cost()[1]):
            raise UsageError(
                f"--budget-usd cannot be enforced: {unknown.explanation}, or drop --budget-usd"
            )

    def describe(self, bundle: Bundle, flow: str) -> str:
        catalog, params = bundle.catalog, bundle.manifest.flow_params(flow)
        for name in (spec.model for spec in catalog.agents_under(params).values()):
            if self.usd and (unknown := prices.missing_price(catalog.pointers[name])):
                path = path_of("model", name)
                raise UsageError(f'--budget-usd needs a "{unknown.missing}" in {path}')
        agents = bundle.manifest.flows[flow].agents or catalog.agents
        limits = [catalog.policy_of(each).limits for each in agents]
        of_outputs = (catalog.policies[name] for name in output_policies(bundle, flow))
        limits += [policy.limits for policy in of_outputs if policy.judges]
        shape = shape_of_flow(bundle, flow)
        # How many parts or rows a case has is not known before it has run.
        times = 1 if (open_ended := shape.splits or shape.groups) else self.trials
        most = [f"{times * sum(each.model_calls for each in limits):,} model calls"]
        if limits and all(each.tokens for each in limits):
            most.append(f"{times * sum(each.tokens or 0 for each in limits):,} tokens")
        usd = [f"${self.usd:g}"] if self.usd is not None else []
        if open_ended:
            trials = " and ".join([f"{self.trials:,} trials", *usd])
            each = "for each row, part and group of a trial's case"
            return f"at most {trials}, with at most {' and '.join(most)} {each}"
        return f"at most {self.trials:,} trials, and so at most {' and '.join(most + usd)}"


@dataclass(frozen=True)
class SearchSpec:
    factors: list[Factor]
    cases: list[CaseRows]
    passes: Callable[[CaseResult], bool]
    seed: int
    budget: TrialBudget
    source: Trial | None = None
    """A run from which every case's unperturbed steps can be replayed."""
    seeks_gains: bool = False
    crashes_count: bool = False
    """Whether a crash counts as a failed trial, as in a bisection, or is discarded."""


class _TrialError(NamedTuple):
    message: str
    outage: bool = False


class CauseSearch:
    """Runs the trials that a `BayesianSearch` asks for, and discards those that crash.

    Every trial, the baseline too, replays the same steps: those upstream of all the factors.
    Otherwise a noisy first agent would be fixed in only some, and its factors would seem to matter.
    On a suite, a flow that escalates replays none: one draw would fix whether a case ever does.
    """

    def __init__(self, variants: VariantRunner, spec: SearchSpec) -> None:
        self._variants, self._spec = variants, spec
        self._search = BayesianSearch(
            len(spec.factors),
            len(spec.cases),
            seed=spec.seed,
            budget=spec.budget.trials,
            helpful=spec.seeks_gains,
            smallest=SMALLEST_EFFECT,
            thorough=spec.budget.thorough,
        )
        self._probes: list[Probe] = []
        self._excluded: dict[str, str] = {}
        self._cases = list(spec.cases)
        self._replayable: dict[str, Trial] = {}
        self._escalates = shape_of_flow(variants.base, variants.runner.flow).escalates
        self._started = self._discarded = 0
        self._outage: str | None = None

    def run(self, screened: int = 0) -> dict[str, Any]:
        """Return the fields of an `Attribution` that the search decides."""
        spec, stopped = self._spec, None
        for number, factor in enumerate(spec.factors):
            if reason := self._variants.build_error(factor):
                self._exclude(number, reason)
        try:
            with progress.meter("Trials", spec.budget.trials) as advance:
                while self._discarded <= _MAX_DISCARDED and (wave := self._next_wave()):
                    self._run_wave(wave)
                    advance(self._started)
            if self._outage and not self._probes:
                raise ServiceError(f"no trial got an answer: {self._outage}")
        except ServiceError as error:
            stopped = str(error)
        conclusion, names = self._search.conclusion(), [each.name for each in spec.factors]
        effects = list(map(self._effect, spec.factors, conclusion.effects))
        found = conclusion.causes or any(each.state == "harms" for each in effects)
        return {
            "verdict": "found" if found else "none" if conclusion.complete else "undecided",
            "complete": conclusion.complete,
            "baseline": conclusion.baseline,
            "causes": [
                Cause(factors=[names[n] for n in each.factors], relation=each.relation)
                for each in conclusion.causes
            ],
            "effects": effects,
            "probes": self._probes,
            "other_trials": screened + self._started - len(self._probes),
            "stopped": stopped,
        }

    def _effect(self, factor: Factor, effect: EffectEstimate) -> Effect:
        if error := self._excluded.get(factor.name):
            return Effect(factor=factor.name, state="cannot run", detail=error)
        if effect.state == "harms" and factor.loosens_gate:
            detail = "more passes, but the gate changes with it, so that counts as no gain"
            return Effect(factor=factor.name, state="unknown", detail=detail)
        return effect_record(factor, effect)

    @property
    def _trials_left(self) -> int:
        budget = self._spec.budget
        return 0 if budget.is_spent(self._variants.runner) else budget.trials - self._started

    def _next_wave(self) -> list[TrialSpec]:
        width = min(self._variants.settings.concurrency, _MAX_WAVE, self._trials_left)
        return self._search.ask(width) if width > 0 else []

    def _run_wave(self, wave: list[TrialSpec]) -> None:
        cases = [self._cases[probe.case % len(self._cases)] for probe in wave]
        plans = [(self._started + n, wave[n].mask, case) for n, case in enumerate(cases)]
        self._started += len(wave)
        trials = concurrently(lambda plan: self._trial(*plan), plans, width=len(plans))
        for probe, case, trial in zip(wave, cases, trials, strict=True):
            if any(each.name in self._excluded for each in self._factors(probe.mask)):
                continue
            error = self._error(trial, case)
            if error is None or self._isolate_error(probe.mask, case, error):
                self._tell(probe, case, trial)
            else:
                self._discarded += 1
                self._outage = error.message if error.outage else self._outage

    def _trial(self, number: int, mask: Iterable[int], case: CaseRows) -> Trial:
        borrows = None
        if source := self._spec.source or self._replayable.get(case.id):
            varied = [each for each in self._spec.factors if each.name not in self._excluded]
            borrows = BorrowedRecording(source.run_id, upstream(source.steps, varied))
        return self._variants.trial(f"{number} {case.id}", self._factors(mask), [case], borrows)

    def _tell(self, probe: TrialSpec, case: CaseRows, trial: Trial) -> None:
        passed = not trial.fatal and self._spec.passes(trial.results.of(case))
        self._search.tell(probe, passed)
        names = [each.name for each in self._factors(probe.mask)]
        self._probes.append(Probe(factors=names, case=case.id, passed=passed, run_id=trial.run_id))
        if not (trial.fatal or self._escalates):
            self._replayable.setdefault(case.id, trial)

    def _error(self, trial: Trial, case: CaseRows) -> _TrialError | None:
        failure, fatal = trial.failure(case), trial.fatal
        if failure and failure.kind == "service":
            return _TrialError(failure.message, outage=True)
        if fatal and fatal.exit_status == ServiceError.exit_status:
            return _TrialError(str(fatal), outage=True)
        if self._spec.crashes_count and not isinstance(fatal, BadVariant):
            return None
        if fatal:
            return _TrialError(str(fatal))
        if (
            failure
            and failure.kind == "exception"
            and not self._spec.passes(trial.results.of(case))
        ):
            return _TrialError(failure.message)
        return None

    def _isolate_error(self, mask: frozenset[int], case: CaseRows, error: _TrialError) -> bool:
        """Drop the case or the one factor that crashes. True if it takes several: a real effect."""

        def retry(*alone: int) -> _TrialError | None:
            self._started += 1
            return self._error(self._trial(self._started - 1, alone, case), case)

        if case not in self._cases or self._variants.build_error(*self._factors(mask)):
            return False
        if self._trials_left <= len(mask):
            return False
        if own := retry() if mask else error:
            if own.outage or self._cases == [case]:
                raise ServiceError(f"it fails with nothing changed: {own.message}")
            self._cases.remove(case)
            return False
        for number in sorted(mask):
            if alone := retry(number):
                self._exclude(number, alone.message)
                return False
        return not error.outage

    def _exclude(self, number: int, reason: str) -> None:
        self._search.exclude(number)
        self._excluded[self._spec.factors[number].name] = reason

    def _factors(self, mask: Iterable[int]) -> list[Factor]:
        return [self._spec.factors[each] for each in sorted(mask)]


def run_attribution(
    store: Store, identity: object, search: Callable[[TrialRunner], dict[str, Any]], **fields: Any
) -> Attribution:
    """Run a search and store its record. With the same identity and seed, it resumes."""
    kind, flow, seed = fields["kind"], fields["flow"], fields["seed"]
    experiment = hashes.digest([kind, flow, identity, seed])[:16]
    logger.info(f"If this is interrupted, give the same command with: --seed {seed}")

    def work(runner: TrialRunner) -> Attribution:
        found = search(runner) | evidence.header(experiment, flow, fields["bundle_id"])
        return Attribution(**found | fields, usage=runner.usage)

    return evidence.add(store, run_experiment(kind, experiment, flow, store, work))


def effect_record(factor: Factor, effect: EffectEstimate) -> Effect:
    return Effect(
        factor=factor.name,
        state=effect.state,
        effect=round(effect.effect, 3),
        interval=(round(effect.interval[0], 3), round(effect.interval[1], 3)),
        bound=round(effect.bound, 3) if effect.state == "idle" else None,
        tokens=factor.tokens,
        detail=factor.how,
    )
