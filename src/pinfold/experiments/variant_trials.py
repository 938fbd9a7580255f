"""Running trials of a bundle with some factors perturbed, for ablate, bisect and shadow."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pinfold import tables
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine.job import BorrowedRecording
from pinfold.errors import PinfoldError
from pinfold.experiments.factors import Factor, perturb_all
from pinfold.experiments.trials import Trial, TrialRunner
from pinfold.experiments.variants import Variant
from pinfold.records.recording import FLOW
from pinfold.specs import RunSettings

ResultLine = Mapping[str, Any]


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

    def _build(self, factors: Sequence[Factor]) -> Bundle | BadVariant:
        names = frozenset(each.name for each in factors)
        with self._lock:
            if names not in self._bundles:
                try:
                    self._bundles[names] = self._write(factors)
                except PinfoldError as error:
                    self._bundles[names] = BadVariant(str(error))
            return self._bundles[names]

    def build_error(self, *factors: Factor) -> str | None:
        built = self._build(factors)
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
        rows: Sequence[tables.Row],
        borrows: BorrowedRecording | None = None,
    ) -> Trial:
        if isinstance(bundle := self._build(factors), BadVariant):
            return Trial("", fatal=bundle)
        arguments = (name, bundle, Origin(None, dirty=True), rows, self.settings)
        trial = self.runner.trial(*arguments, borrows=borrows)
        if any(each.kind == "service" for each in trial.failures.values()):
            return self.runner.trial(*arguments, borrows=borrows, retry=True)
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


def output_fields(line: ResultLine) -> dict[tuple[str, str], Any]:
    outputs = dict(line["earlier"]) | {line["agent"]: line["output"]}
    return {(agent, k): v for agent, output in outputs.items() for k, v in (output or {}).items()}


def agreement_judge(
    recorded: Mapping[str, ResultLine], fields: Sequence[str] = ()
) -> Callable[[ResultLine], bool]:
    """A judge that needs no labels: a result passes if it equals the recorded one.

    `fields` are like `intent` or `classify.intent`. Without them, every output counts.
    """

    def compared(line: ResultLine) -> object:
        return line["status"], {
            (agent, key): value
            for (agent, key), value in output_fields(line).items()
            if not fields or key in fields or f"{agent}.{key}" in fields
        }

    return lambda line: compared(line) == compared(recorded[line["id"]])
