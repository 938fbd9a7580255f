"""`pinfold ablate`: which factors carry a suite's pass rate, or the outcome of a run's items."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold import tables
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.engine import planner
from pinfold.errors import UsageError, suggest
from pinfold.experiments import factor_discovery, factors, forks, variant_trials
from pinfold.experiments.cause_search import CauseSearch, SearchSpec, TrialBudget, run_attribution
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner, sample
from pinfold.experiments.variant_trials import VariantRunner, output_fields
from pinfold.history import cases
from pinfold.history.cases import CaseResult, CaseRows
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.experiments import Attribution
from pinfold.records.recording import Call
from pinfold.specs import Factors, RunSettings
from pinfold.store import Store
from pinfold.store.runs import Run

_MAX_ITEMS = 1000


@dataclass(frozen=True)
class AblationInput:
    flow: str
    bundle: Bundle
    settings: RunSettings
    passes: Callable[[CaseResult], bool]
    judged_by: object
    """Identifies the cases and their judge, as part of the experiment's id."""
    cases: Sequence[CaseRows] = ()
    rows: Sequence[tables.Row] = ()
    """Of a suite, whose cases are known only once its flow has run."""
    source: Trial | None = None
    calls: Sequence[Call] = ()


def suite_input(flow: str, bundle: Bundle, settings: RunSettings, judge: Judge) -> AblationInput:
    return AblationInput(flow, bundle, settings, judge.passes, [judge.digest], rows=judge.cases)


def run_input(
    run: Run, overrides: dict[str, Any], item: str | None, fields: Sequence[str], scratch: Path
) -> AblationInput:
    """Take a run's items as the cases, each judged by whether it gives the run's result again."""
    settings = planner.merge_settings(run.start.settings, overrides)
    bundle = transfer.materialise(run.folder.store, run.plan.bundle_id, scratch / "bundle")
    if item:
        kept = forks.cases_with(run, item, scratch)
    else:
        answered = (each for each in cases.of_run(run, scratch) if each.status != "errored")
        kept = sample((each for each in answered if not each.missing), _MAX_ITEMS, seed=run.id)
    if not any(each.lines for each in kept):
        raise UsageError(f"run {run.id} has no item {f'{item} ' if item else ''}with a result")
    known = {
        name
        for result in kept
        for line in result.lines
        for agent, key in output_fields(line)
        for name in (key, f"{agent}.{key}")
    }
    if (name := next((each for each in fields if each not in known), None)) is not None:
        raise UsageError(f'no output of run {run.id} has "{name}"; {suggest(name, known)}')
    source = Trial(run.id, steps=tuple(step.name for step in run.end.steps) if run.end else ())
    agrees = variant_trials.agreement_judge({each.case.id: each for each in kept}, fields)
    calls = forks.calls_of(run, item) if item else []
    judged_by = [run.id, item, list(fields)]
    chosen = [each.case for each in kept]
    return AblationInput(
        run.plan.flow, bundle, settings, agrees, judged_by, chosen, source=source, calls=calls
    )


def ablate(
    store: Store,
    target: AblationInput,
    declared: Factors,
    only: Sequence[str],
    must_vary: Iterable[str],
    budget: TrialBudget,
    seed: int,
) -> Attribution:
    flow, bundle, source = target.flow, target.bundle, target.source
    chosen = factors.select(factor_discovery.discover(bundle, flow, target.calls), declared, only)
    if name := min({*must_vary} - {each.name for each in chosen}, default=None):
        raise UsageError(f"{name} is set, but not among the factors to vary; add: --factor {name}")
    logger.info(f"Varying {counted(len(chosen), 'factor')}: {budget.describe(bundle, flow)}")
    # A run's own results cannot be improved on, and a suite's pass rate can.
    gains = source is None

    def search(runner: TrialRunner) -> dict[str, Any]:
        tried = list(target.cases) or runner.find_cases([bundle], target.rows, target.settings)
        spec = SearchSpec(chosen, tried, target.passes, seed, budget, source, gains)
        return CauseSearch(VariantRunner(runner, bundle, target.settings), spec).run()

    identity = [bundle.id, target.judged_by, [(each.name, each.how) for each in chosen]]
    fields = {"flow": flow, "bundle_id": bundle.id, "run_id": source and source.run_id}
    return run_attribution(store, identity, search, kind="ablate", seed=seed, **fields)
