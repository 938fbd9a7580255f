"""Experiments in the shadow of a finished run, and what their evidence adds up to."""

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
from pinfold.experiments import trials as benches
from pinfold.experiments.cause_search import Allowance, measured
from pinfold.experiments.factors import Factor
from pinfold.experiments.trials import TrialRunner, concurrently
from pinfold.experiments.variant_trials import Laboratory, upstream
from pinfold.log import logger
from pinfold.records.encoding import now
from pinfold.records.experiments import Attribution, Effect, Pair, Shadow
from pinfold.specs import Factors
from pinfold.stats.attribution import paired_effect
from pinfold.store import Store, evidence, runs


def shadow(
    run: runs.Run,
    share: float,
    allowance: Allowance,
    only: Sequence[str],
    fields: Sequence[str],
    scratch: Path,
) -> Shadow:
    """Each chosen item gets two fresh trials, one with a factor perturbed and one without.

    Both are held against the real result, so a model's own noise is not taken for an effect.
    """
    store, plan = run.folder.store, run.plan
    experiment, seed = hashes.digest(["shadow", run.id])[:16], int(run.id[:8], 16)
    for earlier in evidence.about(store, Shadow, plan.flow, plan.bundle_id):
        if earlier.id == experiment:
            return earlier
    bundle = transfer.materialise(store, plan.bundle_id, scratch / "bundle")
    candidates = factors.chosen(factors.of(bundle, plan.flow), Factors(), only)
    rows, agrees, donor = ablation.recorded(run, None, fields, scratch)
    generator = random.Random(seed)
    # `rows` may be a sample of a large run, and the share is of the whole.
    chance = share * plan.input.items / max(len(rows), 1)
    picked = [row for row in rows if generator.random() < chance][: allowance.trials // 2]
    logger.info(f"Shadowing {len(picked):,} items: {allowance.in_words(bundle, plan.flow)}")

    def work(bench: TrialRunner) -> Shadow:
        laboratory = Laboratory(bench, bundle, planner.merge_settings(run.start.settings, {}))
        runnable = [each for each in candidates if picked and not laboratory.obstacle(each)]

        def pair(row: tables.Row, factor: Factor) -> Pair | None:
            if allowance.spent(bench.usage):
                return None
            borrows = BorrowedRecording(run.id, upstream(donor.steps, [factor]))
            trials = [laboratory.trial(row.id, side, [row], borrows) for side in ([], [factor])]
            if any(each.breakdown or each.failures for each in trials):
                return None
            same, varied = (agrees(each.results[row.id]) for each in trials)
            return Pair(
                factor=factor.name, item=row.id, unchanged_agrees=same, perturbed_agrees=varied
            )

        assigned = [(row, generator.choice(runnable)) for row in picked if runnable]
        pairs = concurrently(lambda each: pair(*each), assigned, laboratory.settings.concurrency)
        return Shadow(
            id=experiment,
            flow=plan.flow,
            bundle_id=plan.bundle_id,
            at=now(),
            by=runs.user_at_host(),
            usage=bench.usage,
            run_id=run.id,
            seed=seed,
            pairs=list(filter(None, pairs)),
        )

    record = benches.run_experiment("shadow", experiment, plan.flow, store, scratch, work)
    evidence.add(store, record)
    return record


@dataclass(frozen=True)
class Knowledge:
    """All that the store holds about one factor of one bundle."""

    factor: Factor
    ablated: Effect | None
    """By the latest ablation that decided on it. One on a suite outranks one on a run."""
    shadowed: Effect | None
    pairs: int


def knowledge(store: Store, flow: str, bundle_id: str, found: Sequence[Factor]) -> list[Knowledge]:
    ablations = [
        e for e in evidence.about(store, Attribution, flow, bundle_id) if e.kind == "ablate"
    ]
    said = [
        ((effect.state != "unknown", record.run_id is None, record.at), effect)
        for record in ablations
        for varied in [{name for probe in record.probes for name in probe.factors}]
        for effect in record.effects
        if effect.factor in varied and effect.state != "cannot run"
    ]
    ablated = {effect.factor: effect for _, effect in sorted(said, key=lambda pair: pair[0])}
    shadows = {each.id: each for each in evidence.about(store, Shadow, flow, bundle_id)}
    cells = Counter(
        (pair.factor, pair.unchanged_agrees, pair.perturbed_agrees)
        for each in shadows.values()
        for pair in each.pairs
    )

    def known(factor: Factor) -> Knowledge:
        table = [
            cells[factor.name, same, varied] for same in (True, False) for varied in (True, False)
        ]
        shadowed = measured(factor, paired_effect(*table)) if any(table) else None
        return Knowledge(factor, ablated.get(factor.name), shadowed, sum(table))

    return [known(each) for each in found]
