"""Trials of one bundle with some factors perturbed. Ablation, bisection and shadows share it."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold import tables
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import PinfoldError
from pinfold.experiments import variants
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import Trial, TrialRunner
from pinfold.records.recording import FLOW
from pinfold.specs import RunSettings

Line = Mapping[str, Any]


class CannotRun(PinfoldError):
    """The perturbed bundle fails the checks of a build."""


class Laboratory:
    def __init__(
        self, bench: TrialRunner, base: Bundle, settings: RunSettings, *, mixes_code: bool = False
    ) -> None:
        self.bench, self.base, self.settings = bench, base, settings
        self._mixes_code = mixes_code
        self._bundles: dict[frozenset[str], Bundle | CannotRun] = {frozenset(): base}
        self._folders = (bench.scratch / "variants" / str(n) for n in itertools.count())
        self._lock = threading.Lock()

    def varied(self, factors: Sequence[Factor]) -> Bundle:
        names = frozenset(each.name for each in factors)
        with self._lock:
            if names not in self._bundles:
                try:
                    self._bundles[names] = self._made(factors)
                except PinfoldError as error:
                    self._bundles[names] = CannotRun(str(error))
        if isinstance(made := self._bundles[names], CannotRun):
            raise made
        return made

    def obstacle(self, *factors: Factor) -> str | None:
        """Why these cannot run together. Finding out calls no model."""
        try:
            self.varied(factors)
        except CannotRun as error:
            return str(error)
        return None

    def _made(self, factors: Sequence[Factor]) -> Bundle:
        variant = variants.Variant(self.base)
        for factor in factors:
            if factor.perturb is None:
                raise CannotRun(factor.how)
            factor.perturb(variant)
        bundle = variant.write(next(self._folders))
        findings = self.bench.inspect(bundle)
        if self.bench.flow not in findings.flows:
            raise CannotRun(f"it has no flow {self.bench.flow}")
        return (
            variants.refrozen(bundle, findings, next(self._folders)) if self._mixes_code else bundle
        )

    def trial(
        self,
        name: str,
        factors: Sequence[Factor],
        rows: Sequence[tables.Row],
        borrows: BorrowedRecording | None = None,
    ) -> Trial:
        try:
            bundle = self.varied(factors)
        except CannotRun as error:
            return Trial("", breakdown=error)
        arguments = (name, bundle, Origin(None, dirty=True), rows, self.settings)
        trial = self.bench.trial(*arguments, borrows=borrows)
        if any(each.kind == "service" for each in trial.failures.values()):
            return self.bench.trial(*arguments, borrows=borrows, again=True)
        return trial


def upstream(steps: Sequence[str], factors: Sequence[Factor]) -> frozenset[str]:
    """The steps that come before any that the factors reach. With no factor, there are none."""
    reached = [each.agents for each in factors]
    if not reached or any(agents is None or FLOW in agents for agents in reached):
        return frozenset()
    touched = frozenset().union(*filter(None, reached))
    before = list(itertools.takewhile(lambda step: step.partition("#")[0] not in touched, steps))
    # Were no step left to run live, a replayed answer would be counted as a fresh trial.
    return frozenset([FLOW, *before]) if 0 < len(before) < len(steps) else frozenset()


def agreement(recorded: Mapping[str, Line], fields: Sequence[str] = ()) -> Callable[[Line], bool]:
    """A judge that needs no labels: is this the result that the run had?

    `fields` are like `intent` or `classify.intent`. Without them, every output counts.
    """

    def outputs(line: Line) -> dict[str, Any]:
        by_agent = dict(line["earlier"]) | {line["agent"]: line["output"]}
        return {
            f"{agent}.{key}": value
            for agent, output in by_agent.items()
            for key, value in (output or {}).items()
            if not fields or key in fields or f"{agent}.{key}" in fields
        }

    def agrees(line: Line) -> bool:
        then = recorded[line["id"]]
        return bool(line["status"] == then["status"] and outputs(line) == outputs(then))

    return agrees
