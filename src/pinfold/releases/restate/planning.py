"""The plan of a restatement: its items, and what becomes of their actions. It changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TypeVar

from pinfold import hashes
from pinfold.engine.planner import PinnedBundle
from pinfold.experiments.impact import planning
from pinfold.experiments.impact.preview import ActionRequests, Preview, has_groups, preview
from pinfold.experiments.trials import TrialRunner, run_experiment
from pinfold.history.current_items import CurrentItems, Source
from pinfold.recording import journal
from pinfold.records.recording import Usage
from pinfold.records.releases import Release
from pinfold.records.restatements import REHEARSAL
from pinfold.releases.lineage import ReleaseLineage
from pinfold.releases.restate import jobs
from pinfold.releases.restate.effects import Effects, ItemAction
from pinfold.releases.restate.report import ActionLists, ListedAction, RestatedRun, RestateReport
from pinfold.releases.restate.work import SourceWork
from pinfold.store import Store, runs
from pinfold.store.runs import Run

T = TypeVar("T")


class RestatePlan:
    """With `undoes` off, stale actions are only listed."""

    def __init__(
        self,
        store: Store,
        releases: list[Release],
        pinned: PinnedBundle,
        items: CurrentItems,
        *,
        undoes: bool,
    ) -> None:
        self.store, self.live, self.pinned, self.items = store, releases[-1], pinned, items
        self._undoes, self._rolled_back = undoes, ReleaseLineage.from_history(releases).rolled_back
        self._files, self._rehearsals = jobs.OutputFiles(store, items.runs), dict[Source, int]()
        # Unless its bundle was bad, a run was undone for a reason that no release removes.
        self._withdrawn = [
            each
            for each in items.sources
            if each.run.plan.bundle_id not in self._rolled_back and each.run.folder.undo_begun()
        ]
        items.sources = [each for each in items.sources if each not in self._withdrawn]
        for run in items.runs:
            _recover_calls(run)
        self.effects = Effects(store, self.live, items)
        found = self.in_experiment(self._replay)
        self.work = {source: self._new_work(source, found[source]) for source in items.sources}
        self.add_items_with_stale_actions()
        self.report = self._report()

    def in_experiment(self, work: Callable[[TrialRunner], T]) -> T:
        """Its id follows from the release, so that a second try finds the first one's trials."""
        live = self.live
        experiment = REHEARSAL + hashes.digest([live.flow, live.channel, live.number])[:16]
        return run_experiment("restate", experiment, live.flow, self.store, work)

    def rehearsal_name(self, source: Source, number: int | None = None) -> str:
        return f"{source.run.id} {self._rehearsals[source] if number is None else number}"

    def _replay(self, runner: TrialRunner) -> dict[Source, Preview]:
        bundle = self.pinned.bundle
        for source in self.items.sources:
            for self._rehearsals[source] in count():
                trial = runner.trial_id(self.rehearsal_name(source), bundle)
                if not runs.RunFolder(self.store, trial).attempts():
                    break
                _recover_calls(runs.load(self.store, trial))
                source.lenders.insert(0, trial)
        takers = defaultdict[str, list[ItemAction]](list)
        for each in self.effects.overtaken():
            takers[each.run.id].append(each)
        for actions in takers.values():
            taker = Source(actions[0].run, {each.item for each in actions})
            changed = preview(runner, bundle, taker).affected
            self.effects.outdated.update(each.key for each in actions if each.item in changed)
        return planning.previews(runner, bundle, self.items)

    def _new_work(self, source: Source, found: Preview) -> SourceWork:
        run, file = source.run, self._files.of(source.run)
        if file and run.end and run.end.results and "://" not in file and not Path(file).exists():
            file = None  # It was moved, or is on another machine.
        # What `pinfold undo` has reversed counts as done nowhere, until another run has it.
        affected = set(source.items if run.folder.undo_begun() else found.affected)
        return SourceWork(source, found, has_groups(source, self.pinned.bundle), file, affected)

    def wanted(self, source: Source, item: str) -> ActionRequests | None:
        """What the item asks for under the channel's bundle. None while that is not known."""
        work = self.work[source]
        if item in work.answers:
            return work.answers[item]
        if not work.can_run or (work.grouped and work.preview.affected):
            return None
        if changed := work.preview.affected.get(item):
            return None if changed.stopped or changed.error else changed.actions
        return self.effects.before(source, item)

    def to_undo(self) -> list[ItemAction]:
        stale = self.effects.stale(self.wanted) if self._undoes else []
        return [each for each in stale if each.taken.request.reversible]

    def add_items_with_stale_actions(self) -> None:
        """Their results may be right already. And another item may rely on the same key."""
        stale = self.to_undo()
        lacking = self.effects.missing({each.key for each in stale})
        for source, item in [*((each.source, each.item) for each in stale), *lacking]:
            self.work[source].affected.add(item)

    def affected(self) -> list[str]:
        still = ((each, each.affected & each.source.items) for each in self.work.values())
        return [row.id for each, items in still if items for row in each.source.rows(items)]

    def _report(self) -> RestateReport:
        items, live, affected = self.items, self.live, self.affected()
        runnable = [each for each in self.work.values() if each.items]
        needs = sum((each.preview.needs for each in runnable), Usage())
        may_act = any(each.actions for each in self.pinned.bundle.catalog.policies.values())
        report = RestateReport(
            flow=live.flow,
            channel=live.channel,
            bundle_id=live.bundle_id,
            since=items.since,
            has_older=items.has_older,
            items=len(items),
            affected=len(affected),
            affected_items=affected,
            live_calls=needs.model_calls,
            cost=needs.cost,
            runs=list(map(RestatedRun.of, runnable)),
            stale_files=self.stale_files(),
            notes=list(self._notes()),
            takes_actions=may_act and any(each.source.run.plan.actions for each in runnable),
            **dict(self.actions()),
        )
        for each in (each for each in self.work.values() if each.preview.error):
            reason = each.preview.error
            report.add_error(f"the bundle cannot run the items of {each.source.run.id}: {reason}")
        return report

    def stale_files(self) -> dict[str, str]:
        """By run, an output file that may be wrong, and that is not rewritten."""
        work = {source.run.id: each for source, each in self.work.items()}
        found = {}
        for run in (each for each in self.items.runs if self._files.of(each)):
            own = work.get(run.id)
            unchecked = run.plan.bundle_id in self._rolled_back and not (
                own and own.source.is_whole
            )
            if (unchecked or (own and own.affected)) and not (own and own.items and own.output):
                found[run.id] = str(self._files.of(run))
        return found

    def _notes(self) -> Iterator[str]:
        for source in self._withdrawn:
            yield f"run {source.run.id} has been undone, so its items are left out"
        for run in self.items.running:
            yield f"run {run.id} is {run.status}, and its items are left out; restate again later"
        for work in self.work.values():
            if work.affected and not (work.can_run or work.preview.error):
                yield (
                    f"run {work.source.run.id} is left as it is: its groups need all its items, "
                    "and later runs have some of them; run the flow again on today's input"
                )

    def actions(self) -> ActionLists:
        lists, stale = ActionLists(), self.effects.stale(self.wanted)
        lists.left = [
            ListedAction(action=action, key=key, item=item, detail=why)
            for (action, key), item, why in self.effects.out_of_reach(
                self.wanted, self._rolled_back
            )
        ]
        running = {source: each.items for source, each in self.work.items()}
        unknown = [
            each
            for each in self.effects.in_effect
            if each.item in running[each.source] and self.wanted(each.source, each.item) is None
        ]
        for actions, condition in (stale, ""), (unknown, "if its answer changes"):
            for each in actions:
                if not each.taken.request.reversible:
                    lists.irreversible.append(each.listed(condition))
                elif not self._undoes:
                    lists.left.append(each.listed(f"--no-undo {condition}".strip()))
                else:
                    (lists.may_undo if condition else lists.to_undo).append(each.listed())
        lists.to_take = list(self._to_take({(x.action, x.key) for x in lists.to_undo}))
        return lists

    def _to_take(self, undone: set[tuple[str, str]]) -> Iterable[ListedAction]:
        """Those of the items whose new answer is known."""
        asked: dict[tuple[str, str], str] = {}
        for source, work in self.work.items():
            for item in sorted(work.items) if source.run.plan.actions else ():
                asked = dict.fromkeys(self.wanted(source, item) or (), item) | asked
        for action, key in sorted(self.effects.free(asked) | (undone & asked.keys())):
            yield ListedAction(action=action, key=key, item=asked[action, key])


def _recover_calls(run: Run) -> None:
    """A killed run's last calls are paid for, and may be only on this machine's disk."""
    if run.status == "crashed" and not run.erasures:
        journal.upload_leftovers(run.folder)
