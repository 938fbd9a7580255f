"""Making a plan: replay a channel's recent items under a candidate, explain it, and store it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from pinfold import progress
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.experiments.impact.causes import CauseFinder
from pinfold.experiments.impact.preview import Preview, preview
from pinfold.experiments.impact.sampling import Sampler, SampleSpec
from pinfold.experiments.trials import TrialRunner, run_experiment
from pinfold.history.current_items import CurrentItems, Source
from pinfold.progress import counted
from pinfold.records.impacts import Impact
from pinfold.records.recording import Usage
from pinfold.records.releases import Release
from pinfold.store import Store, evidence, runs


@dataclass(frozen=True)
class ImpactPlan:
    impact: Impact
    affected: dict[str, list[str]]
    """By run, the ids of its affected items."""


def plan(
    store: Store,
    live: Release,
    candidate: Bundle,
    items: CurrentItems,
    *,
    causes: bool = True,
    sample: SampleSpec | None = None,
) -> ImpactPlan:
    """Only `sample` calls a model. The plan is not stored."""
    plan_id = runs.new_id()

    def work(runner: TrialRunner) -> ImpactPlan:
        @cache
        def bundle(bundle_id: str) -> Bundle:
            return transfer.materialise(store, bundle_id, runner.scratch / bundle_id)

        found = previews(runner, candidate, items)
        finder, by_bundle = CauseFinder(runner, candidate), defaultdict[str, list[Source]](list)
        for source in found if causes else ():
            by_bundle[source.run.plan.bundle_id].append(source)
        for bundle_id, sources in by_bundle.items():
            finder.add(bundle(bundle_id), {source: found[source] for source in sources})
        more = {"changes": finder.impacts, "together": finder.together, "notes": _errors(found)}
        if sample:
            sampler = Sampler(runner, candidate, lambda s: bundle(s.run.plan.bundle_id), sample)
            more |= {"sample": sampler.ask(found), "usage": runner.usage}
            more["notes"] = _errors(found) + sampler.notes
        affected = {s.run.id: list(each.affected) for s, each in found.items() if each.affected}
        return ImpactPlan(_impact(plan_id, live, candidate, items, found, more), affected)

    if all(each.run.plan.bundle_id == candidate.id for each in items.sources):
        return ImpactPlan(_impact(plan_id, live, candidate, items, {}, {}), {})
    return run_experiment("plan", plan_id, live.flow, store, work)


def previews(runner: TrialRunner, bundle: Bundle, items: CurrentItems) -> dict[Source, Preview]:
    found, done = {}, 0
    with progress.meter("Replaying", len(items)) as advance:
        for source in items.sources:
            found[source] = preview(runner, bundle, source)
            advance(done := done + len(source.items))
    return found


def _errors(found: dict[Source, Preview]) -> list[str]:
    failed = [x.error for each in found.values() for x in each.affected.values() if x.error]
    failing = f"a call made again fails for {counted(len(failed), 'item')}, counted as affected"
    return [f"{failing}: {first}" for first in failed[:1]] + [
        f"it cannot run the {counted(len(source.items), 'item')} of run {source.run.id}, which "
        f"count as affected and are not in the cost: {each.error}"
        for source, each in found.items()
        if each.error
    ]


def _impact(
    plan_id: str,
    live: Release,
    candidate: Bundle,
    items: CurrentItems,
    found: dict[Source, Preview],
    more: dict[str, object],
) -> Impact:
    needs = sum((each.needs for each in found.values()), Usage())
    runnable = [
        item for each in found.values() if not each.error for item in each.affected.values()
    ]
    return Impact(
        **evidence.header(plan_id, live.flow, candidate.id) | more,
        channel=live.channel,
        release=live.number,
        live=live.bundle_id,
        since=items.since,
        has_older=items.has_older,
        runs=len(items.sources),
        items=len(items),
        affected=sum(len(each.affected) for each in found.values()),
        known=sum(not (each.stopped or each.error) for each in runnable),
        live_calls=needs.model_calls,
        cost=needs.cost,
    )


def stored_sample(store: Store, live: Release, candidate: str) -> Impact | None:
    """The newest plan that asked the model about this very move."""
    plans = evidence.for_bundle(store, Impact, live.flow, candidate)
    same = (x for x in plans if (x.channel, x.release) == (live.channel, live.number))
    return next((each for each in same if each.sample), None)
