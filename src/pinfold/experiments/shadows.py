"""`pinfold shadow`: paired trials on a sample of a run's items."""

import random
from collections.abc import Sequence
from pathlib import Path

from pinfold import hashes
from pinfold.engine.job import BorrowedRecording
from pinfold.experiments import ablation, factor_discovery, factors
from pinfold.experiments.cause_search import TrialBudget
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import TrialRunner, concurrently, run_experiment
from pinfold.experiments.variant_trials import VariantRunner, upstream
from pinfold.history import cases
from pinfold.history.cases import CaseRows
from pinfold.log import logger
from pinfold.records.experiments import Shadow, ShadowPair
from pinfold.specs import Factors
from pinfold.store import evidence, runs


def shadow(
    run: runs.Run,
    share: float,
    budget: TrialBudget,
    only: Sequence[str],
    fields: Sequence[str],
    scratch: Path,
) -> Shadow:
    """Each chosen item gets two fresh trials, one with a factor perturbed and one without.

    Both are compared with the real result, so a model's own noise is not taken for an effect.
    """
    store, plan = run.folder.store, run.plan
    shadow_id, seed = hashes.digest(["shadow", run.id])[:16], int(run.id[:8], 16)
    for earlier in evidence.for_bundle(store, Shadow, plan.flow, plan.bundle_id):
        if earlier.id == shadow_id:
            return earlier
    target = ablation.run_input(run, {}, None, fields, scratch)
    bundle, steps = target.bundle, target.source.steps if target.source else ()
    candidates = factors.select(factor_discovery.discover(bundle, plan.flow), Factors(), only)
    generator = random.Random(seed)
    # The target may be a sample of a large run, and the share is of the whole.
    chance = share * cases.count(run).total / len(target.cases)
    picked = [case for case in target.cases if generator.random() < chance][: budget.trials // 2]
    logger.info(f"Shadowing {len(picked):,} cases: {budget.describe(bundle, plan.flow)}")

    def work(runner: TrialRunner) -> Shadow:
        variants = VariantRunner(runner, bundle, target.settings)
        runnable = [each for each in candidates if picked and not variants.build_error(each)]

        def pair(case: CaseRows, factor: Factor) -> ShadowPair | None:
            if budget.is_spent(runner):
                return None
            borrows = BorrowedRecording(run.id, upstream(steps, [factor]))
            trials = [variants.trial(case.id, side, [case], borrows) for side in ([], [factor])]
            if any(each.fatal or each.failures for each in trials):
                return None
            same, varied = (target.passes(each.results.of(case)) for each in trials)
            return ShadowPair(
                factor=factor.name, item=case.id, unchanged_agrees=same, perturbed_agrees=varied
            )

        assigned = [(case, generator.choice(runnable)) for case in picked if runnable]
        pairs = concurrently(lambda each: pair(*each), assigned, target.settings.concurrency)
        budget.require_known_cost(runner)
        header = evidence.header(shadow_id, plan.flow, plan.bundle_id)
        done = list(filter(None, pairs))
        return Shadow(**header, usage=runner.usage, run_id=run.id, seed=seed, pairs=done)

    return evidence.add(store, run_experiment("shadow", shadow_id, plan.flow, store, work))
