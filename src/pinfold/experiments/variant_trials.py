"""Running trials of a bundle with some factors perturbed, for ablate, bisect and shadow."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import PinfoldError
from pinfold.experiments.factors import Factor, perturb_all
from pinfold.experiments.trials import Trial, TrialRunner
from pinfold.experiments.variants import Variant
from pinfold.history.cases import (
    CaseResult,
    CaseRows,
    ResultLine,
    comparable_id,
    outputs_of,
    rows_in,
)
from pinfold.records.recording import FLOW
from pinfold.records.runs import base_name
from pinfold.specs import RunSettings


class BadVariant(PinfoldError):
    """The perturbed bundle fails the checks of a build."""


class VariantRunner:
    """Builds, checks and caches the variants of a bundle, and runs trials on them."""

    def __init__(
        self, runner: TrialRunner, base: Bundle, settings: RunSettings, *, mixes_code: bool = False
    ) -> None:
        self.runner, self.base, self.settings = runner, base, settings
        self._mixes_code = mixes_code
        self._bundles: dict[frozenset[str], Bundle | BadVariant] = {frozenset(): base}
        self._folders = (runner.scratch / "variants" / str(n) for n in itertools.count())
        self._lock = threading.Lock()

    def build(self, factors: Sequence[Factor]) -> Bundle | BadVariant:
        names = frozenset(each.name for each in factors)
        with self._lock:
            if names not in self._bundles:
                try:
                    self._bundles[names] = self._write(factors)
                except PinfoldError as error:
                    self._bundles[names] = BadVariant(str(error))
            return self._bundles[names]

    def build_error(self, *factors: Factor) -> str | None:
        built = self.build(factors)
        return str(built) if isinstance(built, BadVariant) else None

    def _write(self, factors: Sequence[Factor]) -> Bundle:
        variant = Variant(self.base)
        perturb_all(factors, variant)
        bundle = variant.write(next(self._folders))
        inspection = self.runner.inspect(bundle)
        if self.runner.flow not in inspection.flows:
            raise BadVariant(f"it has no flow {self.runner.flow}")
        if not self._mixes_code:
            return bundle
        # A new mixture of code has flows and schemas of its own.
        variant = Variant(bundle)
        variant.flows = inspection.flows
        for path, content in inspection.schemas.items():
            variant.put(path, content)
        return variant.write(next(self._folders))

    def trial(
        self,
        name: str,
        factors: Sequence[Factor],
        cases: Sequence[CaseRows],
        borrows: BorrowedRecording | None = None,
    ) -> Trial:
        if isinstance(bundle := self.build(factors), BadVariant):
            return Trial("", fatal=bundle)
        arguments = (name, bundle, Origin(None, dirty=True), rows_in(cases), self.settings)
        trial = self.runner.trial(*arguments, borrows=borrows)
        if any(each.kind == "service" for each in trial.failures.values()):
            trial = self.runner.trial(*arguments, borrows=borrows, retry=True)
        if any(trial.results.grouped_by - case.grouped_by for case in cases):
            return Trial(trial.run_id, fatal=BadVariant("its groups cut across the cases"))
        return trial


def upstream(steps: Sequence[str], factors: Sequence[Factor]) -> frozenset[str]:
    """The steps that come before any that the factors reach. With no factor, there are none."""
    reached = [each.agents for each in factors]
    if not reached or any(agents is None or FLOW in agents for agents in reached):
        return frozenset()
    touched = frozenset().union(*filter(None, reached))
    before = list(itertools.takewhile(lambda step: base_name(step) not in touched, steps))
    # Were no step left to run live, a replayed answer would be counted as a fresh trial.
    return frozenset([FLOW, *before]) if 0 < len(before) < len(steps) else frozenset()


def output_fields(line: ResultLine) -> dict[tuple[str, str], Any]:
    """By agent and field. An output that is no object is one field, with its step's name."""
    return {
        (agent, key): value
        for agent, output in outputs_of(line).items()
        for key, value in (output if isinstance(output, dict) else {agent: output}).items()
    }


def agreement_judge(
    recorded: Mapping[str, CaseResult], fields: Sequence[str] = ()
) -> Callable[[CaseResult], bool]:
    """A judge that needs no labels: a case passes if each of its lines equals the recorded one.

    `fields` are like `intent` or `classify.intent`. Without them, every output counts.
    """

    def compared(line: ResultLine) -> object:
        return (
            comparable_id(line),
            line["status"],
            {
                (agent, key): value
                for (agent, key), value in output_fields(line).items()
                if not fields or key in fields or f"{agent}.{key}" in fields
            },
        )

    def agrees(result: CaseResult) -> bool:
        before = recorded[result.case.id].lines
        return not result.missing and [*map(compared, result.lines)] == [*map(compared, before)]

    return agrees
