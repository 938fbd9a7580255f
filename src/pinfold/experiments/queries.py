"""`pinfold factors`: a bundle's factors, and what ablations and shadows have shown about each."""

from collections import Counter

from pinfold import cache
from pinfold.bundles.project import Project
from pinfold.engine import planner
from pinfold.experiments import factor_discovery, factors, forks
from pinfold.experiments.cause_search import effect_record
from pinfold.experiments.evals import suites
from pinfold.history import references
from pinfold.records.encoding import Part
from pinfold.records.experiments import Attribution, Effect, Shadow
from pinfold.stats.attribution import paired_effect
from pinfold.store import Store, evidence


class ShadowEffect(Effect):
    items: int


class FactorEvidence(Part):
    factor: str
    perturbation: str
    tested: bool
    ablation: Effect | None
    """From the latest ablation that decided on it. One on a suite outranks one on a run."""
    shadow: ShadowEffect | None


class FactorList(Part):
    flow: str
    bundle_id: str
    factors: list[FactorEvidence]


def list_factors(
    store: Store, project: Project | None, reference: str, flow: str | None, item: str | None
) -> FactorList:
    """List the factors of the bundle that `reference` names, and of one item if it names a run."""
    with cache.scratch() as scratch:
        found = references.resolve(reference, store, project, flow, scratch)
        bundle, run = found.bundle, found.run
        if run:
            run.check_flow(flow)
        flow = run.plan.flow if run else planner.choose_flow(flow, bundle.manifest.flows)
        calls = forks.calls_of(run, item) if run and item else []
        declared = suites.declared_factors(project, flow)
        chosen = factors.select(factor_discovery.discover(bundle, flow, calls), declared)
    ablated = _ablation_effects(store, flow, bundle.id)
    shadows = {each.id: each for each in evidence.for_bundle(store, Shadow, flow, bundle.id)}
    cells = Counter(
        (pair.factor, pair.unchanged_agrees, pair.perturbed_agrees)
        for each in shadows.values()
        for pair in each.pairs
    )

    def evidence_on(factor: factors.Factor) -> FactorEvidence:
        table = [cells[factor.name, a, b] for a in (True, False) for b in (True, False)]
        shadowed = effect_record(factor, paired_effect(*table)) if any(table) else None
        return FactorEvidence(
            factor=factor.name,
            perturbation=factor.how,
            tested=factor.name in ablated or any(table),
            ablation=ablated.get(factor.name),
            shadow=ShadowEffect(**dict(shadowed), items=sum(table)) if shadowed else None,
        )

    return FactorList(flow=flow, bundle_id=bundle.id, factors=list(map(evidence_on, chosen)))


def _ablation_effects(store: Store, flow: str, bundle_id: str) -> dict[str, Effect]:
    ranked = [
        ((effect.state != "unknown", record.run_id is None, record.at), effect)
        for record in evidence.for_bundle(store, Attribution, flow, bundle_id)
        if record.kind == "ablate"
        for varied in [{name for probe in record.probes for name in probe.factors}]
        for effect in record.as_shown().effects
        if effect.factor in varied and effect.state != "cannot run"
    ]
    return {effect.factor: effect for _, effect in sorted(ranked, key=lambda pair: pair[0])}
