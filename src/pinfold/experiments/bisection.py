"""`pinfold bisect`: the smallest set of changes between two bundles that brings a regression."""

import random
from dataclasses import replace
from typing import Any

from pinfold.bundles.bundle import Bundle
from pinfold.experiments import changes
from pinfold.experiments.cause_search import CauseSearch, SearchSpec, TrialBudget, run_attribution
from pinfold.experiments.changes import Change
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.factor_groups import SEPARATOR, group_dependent
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import TrialRunner
from pinfold.experiments.variant_trials import VariantRunner
from pinfold.history.cases import CaseRows
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.experiments import Attribution
from pinfold.specs import RunSettings
from pinfold.store import Store

_SCREEN_BATCH = 10
_ENOUGH_CASES = 5


def bisect(
    store: Store,
    flow: str,
    good: Bundle,
    bad: Bundle,
    judge: Judge,
    budget: TrialBudget,
    seed: int,
    settings: RunSettings,
) -> tuple[Attribution, list[Change]]:
    """Return the bisection's record, and the changes that caused the regression."""
    found = changes.find_changes(good, bad, flow)
    logger.info(f"They differ by {counted(len(found), 'change')}: {budget.describe(bad, flow)}")

    def search(runner: TrialRunner) -> dict[str, Any]:
        base = changes.base_variant(good, bad).write(runner.scratch / "base")
        variants = VariantRunner(runner, base, settings, mixes_code=True)
        factors = group_dependent(variants, [each.factor for each in found])
        cases = runner.find_cases([good, bad], judge.cases, settings)
        cases, screened = _screen_cases(variants, factors, cases, judge, budget, seed)
        left = replace(budget, trials=budget.trials - screened)
        spec = SearchSpec(factors, cases, judge.passes, seed, left, crashes_count=True)
        return CauseSearch(variants, spec).run(screened)

    identity = [good.id, bad.id, judge.digest]
    fields = {"flow": flow, "bundle_id": bad.id, "good": good.id}
    record = run_attribution(store, identity, search, kind="bisect", seed=seed, **fields)
    named = {name for c in record.causes for each in c.factors for name in each.split(SEPARATOR)}
    return record, [each for each in found if each.factor.name in named]


def _screen_cases(
    variants: VariantRunner,
    factors: list[Factor],
    cases: list[CaseRows],
    judge: Judge,
    budget: TrialBudget,
    seed: int,
) -> tuple[list[CaseRows], int]:
    """Cases that pass on the good side and fail on the bad, and the trials spent finding them.

    A regression may touch few cases. Luck can choose these, so these trials are not evidence.
    """
    everything = [each for each in factors if each.perturb]
    drawn = random.Random(seed).sample(cases, len(cases))[: budget.trials // 6]
    regressed: list[CaseRows] = []
    tried = 0
    while everything and tried < len(drawn) and len(regressed) < _ENOUGH_CASES:
        if budget.is_spent(variants.runner):
            break
        some = drawn[tried : tried + _SCREEN_BATCH]
        name = f"screen {tried}+{len(some)}"
        sides = [variants.trial(name, side, some) for side in ([], everything)]
        for case in some:
            passed = [not t.fatal and judge.passes(t.results.of(case)) for t in sides]
            regressed += [case] * (passed == [True, False])
        tried += len(some)
    return regressed or cases, 2 * tried
