"""Read-only questions about experiments: a bundle's factors, and the commit behind a change."""

from pinfold import cache
from pinfold.bundles.project import Project
from pinfold.engine import planner
from pinfold.experiments import changes, factors, forks, shadows
from pinfold.experiments.evals import suites
from pinfold.history import references
from pinfold.records.encoding import Part
from pinfold.records.experiments import Effect
from pinfold.store import Store


class Culprit(Part):
    """A change that a bisection blamed, with the commit that made it, if one did."""

    factor: str
    path: str
    diff: str
    commit: str | None
    subject: str | None


class ShadowEffect(Effect):
    items: int


class FactorEvidence(Part):
    factor: str
    perturbation: str
    tested: bool
    ablation: Effect | None
    shadow: ShadowEffect | None


class FactorList(Part):
    flow: str
    bundle_id: str
    factors: list[FactorEvidence]


def culprit(project: Project, change: changes.Change, good: str | None, bad: str | None) -> Culprit:
    commit, subject = changes.commit_of(project, change, good, bad) or (None, None)
    name, path = change.factor.name, change.paths[0]
    return Culprit(factor=name, path=path, diff=change.diff, commit=commit, subject=subject)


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
        chosen = factors.select(factors.discover(bundle, flow, calls), declared)
    evidence = [
        FactorEvidence(
            factor=each.factor.name,
            perturbation=each.factor.how,
            tested=bool(each.ablated or each.shadowed),
            ablation=each.ablated,
            shadow=ShadowEffect(**dict(each.shadowed), items=each.pairs) if each.shadowed else None,
        )
        for each in shadows.summarise(store, flow, bundle.id, chosen)
    ]
    return FactorList(flow=flow, bundle_id=bundle.id, factors=evidence)
