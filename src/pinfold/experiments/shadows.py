"""`pinfold shadow`: paired trials on a sample of a run's items, and each factor's evidence."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold import hashes, tables
from pinfold.bundles import transfer
from pinfold.engine import planner
from pinfold.engine.job import BorrowedRecording
from pinfold.experiments import ablation, factors
from pinfold.experiments.cause_search import TrialBudget, effect_record
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import TrialRunner, concurrently, run_experiment
from pinfold.experiments.variant_trials import VariantRunner, upstream
from pinfold.log import logger
from pinfold.records.experiments import Attribution, Effect, Shadow, ShadowPair
from pinfold.specs import Factors
from pinfold.stats.attribution import paired_effect
from pinfold.store import Store, evidence, runs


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
    bundle = transfer.materialise(store, plan.bundle_id, scratch / "bundle")
    candidates = factors.select(factors.discover(bundle, plan.flow), Factors(), only)
    rows, agrees, source = ablation.cases_from_run(run, None, fields, scratch)
    generator = random.Random(seed)
    # `rows` may be a sample of a large run, and the share is of the whole.
    chance = share * plan.input.items / max(len(rows), 1)
    picked = [row for row in rows if generator.random() < chance][: budget.trials // 2]
    logger.info(f"Shadowing {len(picked):,} items: {budget.describe(bundle, plan.flow)}")

    def work(runner: TrialRunner) -> Shadow:
        variants = VariantRunner(runner, bundle, planner.merge_settings(run.start.settings, {}))
        runnable = [each for each in candidates if picked and not variants.build_error(each)]

        def pair(row: tables.Row, factor: Factor) -> ShadowPair | None:
            if budget.is_spent(runner.usage):
                return None
            borrows = BorrowedRecording(run.id, upstream(source.steps, [factor]))
            trials = [variants.trial(row.id, side, [row], borrows) for side in ([], [factor])]
            if any(each.fatal or each.failures for each in trials):
                return None
            same, varied = (agrees(each.results[row.id]) for each in trials)
            return ShadowPair(
                factor=factor.name, item=row.id, unchanged_agrees=same, perturbed_agrees=varied
            )

        assigned = [(row, generator.choice(runnable)) for row in picked if runnable]
        pairs = concurrently(lambda each: pair(*each), assigned, variants.settings.concurrency)
        header = evidence.header(shadow_id, plan.flow, plan.bundle_id)
        done = list(filter(None, pairs))
        return Shadow(**header, usage=runner.usage, run_id=run.id, seed=seed, pairs=done)

    return evidence.add(store, run_experiment("shadow", shadow_id, plan.flow, store, scratch, work))


@dataclass(frozen=True)
class FactorEvidence:
    """What ablations and shadows have shown about one factor of one bundle."""

    factor: Factor
    ablated: Effect | None
    """From the latest ablation that decided on it. One on a suite outranks one on a run."""
    shadowed: Effect | None
    pairs: int


def summarise(
    store: Store, flow: str, bundle_id: str, found: Sequence[Factor]
) -> list[FactorEvidence]:
    said = [
        ((effect.state != "unknown", record.run_id is None, record.at), effect)
        for record in evidence.for_bundle(store, Attribution, flow, bundle_id)
        if record.kind == "ablate"
        for varied in [{name for probe in record.probes for name in probe.factors}]
        for effect in record.effects
        if effect.factor in varied and effect.state != "cannot run"
    ]
    ablated = {effect.factor: effect for _, effect in sorted(said, key=lambda pair: pair[0])}
    shadows = {each.id: each for each in evidence.for_bundle(store, Shadow, flow, bundle_id)}
    cells = Counter(
        (pair.factor, pair.unchanged_agrees, pair.perturbed_agrees)
        for each in shadows.values()
        for pair in each.pairs
    )

    def known(factor: Factor) -> FactorEvidence:
        table = [cells[factor.name, a, b] for a in (True, False) for b in (True, False)]
        shadowed = effect_record(factor, paired_effect(*table)) if any(table) else None
        return FactorEvidence(factor, ablated.get(factor.name), shadowed, sum(table))

    return [known(each) for each in found]
