"""Restating a channel's items: plan, get the new answers, undo what is stale, and run.

Nothing in the world changes until the new answers are there. Each stage finds from the store what
is left to do, so after a kill the same command goes on, and pays for no call twice.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from pinfold import cache, hashes
from pinfold.actions import undo
from pinfold.actions.context import ActionContext
from pinfold.actions.undo import UndoResult
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.databases.address import is_table
from pinfold.engine import attempts, delivery, inputs
from pinfold.engine.job import AttemptResult, BorrowedRecording, Job
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.impact import planning
from pinfold.experiments.impact.preview import ActionRequests, Preview, groups
from pinfold.experiments.trials import TrialRunner, run_experiment
from pinfold.history import cases
from pinfold.history.current_items import CurrentItems, Source
from pinfold.progress import counted
from pinfold.recording import journal
from pinfold.recording.reader import Recording
from pinfold.records.recording import Usage
from pinfold.records.releases import Release
from pinfold.records.restatements import REHEARSAL
from pinfold.releases.lineage import ReleaseLineage
from pinfold.releases.restate import jobs
from pinfold.releases.restate.effects import Asked, Effects, ItemAction
from pinfold.releases.restate.report import ListedAction, RestatedRun, RestateReport
from pinfold.store import Address, Store, channels, runs
from pinfold.store.file_cache import FileCache
from pinfold.store.runs import Run

T = TypeVar("T")


@dataclass
class _Work:
    """What there is to do about one run."""

    source: Source
    preview: Preview
    grouped: bool
    file: str | None
    """The output file that is rewritten."""
    affected: set[str]
    held_back: set[str] = field(default_factory=set)
    """The items that stay as they are for now, for want of an answer or of an undo."""
    rehearsal: Run | None = None
    answers: dict[str, ActionRequests | None] = field(default_factory=dict)
    """What the rehearsal's items ask for."""

    @property
    def items(self) -> set[str]:
        """Those to run."""
        source, affected = self.source, self.affected & self.source.items
        if self.preview.error or (self.grouped and (self.held_back or not source.is_whole)):
            return set()
        return source.items if affected and self.output_needs_all else affected - self.held_back

    @property
    def output_needs_all(self) -> bool:
        return self.grouped or bool(self.file and self.source.is_whole and not self.held_back)

    @property
    def output(self) -> str | None:
        written = inputs.output_of(self.source.run)
        return written if is_table(written) else self.file if self.output_needs_all else None


class Restater:
    """Making one works out the plan, which calls no model and changes nothing."""

    def __init__(
        self,
        store: Store,
        releases: list[Release],
        pinned: PinnedBundle,
        items: CurrentItems,
        overrides: dict[str, Any],
        *,
        undoes: bool,
    ) -> None:
        self._store, self._releases, self._live = store, releases, releases[-1]
        self._pinned, self._items, self._overrides = pinned, items, overrides
        self._undoes, self._spent, self._live_calls = undoes, Usage(), 0
        for run in (each for each in items.runs if each.status == "crashed" and not each.erasures):
            journal.upload_leftovers(run.folder)
        found = self._in_experiment(partial(planning.previews, bundle=pinned.bundle, items=items))
        self._files = jobs.OutputFiles(store, items.sources)
        self._work = {source: self._new_work(source, found[source]) for source in items.sources}
        self._effects = Effects(store, self._live, items)
        self._add_items_with_stale_actions()
        self.report = self._plan()

    def _in_experiment(self, work: Callable[[TrialRunner], T]) -> T:
        """Its id follows from the release, so that a second try finds the first one's trials."""
        live = self._live
        experiment = REHEARSAL + hashes.digest([live.flow, live.channel, live.number])[:16]
        return run_experiment("restate", experiment, live.flow, self._store, work)

    def _new_work(self, source: Source, preview: Preview) -> _Work:
        run, bundle, file = source.run, self._pinned.bundle, self._files.of(source.run)
        if file and run.end and run.end.results and "://" not in file and not Path(file).exists():
            file = None  # It was moved, or is on another machine.
        # What `pinfold undo` has reversed counts as done nowhere, until another run has it.
        undone = run.plan.bundle_id != bundle.id and run.folder.undo_begun()
        affected = set(source.items if undone else preview.affected)
        return _Work(source, preview, groups(source, bundle), file, affected)

    def _wanted(self, source: Source, item: str) -> ActionRequests | None:
        work = self._work[source]
        if work.preview.error or (work.grouped and not source.is_whole):
            return None
        if item in work.answers:
            return work.answers[item]
        if work.grouped and work.preview.affected:
            return None
        if changed := work.preview.affected.get(item):
            return None if changed.stopped else changed.actions
        return self._effects.before(source, item)

    def _to_undo(self) -> list[ItemAction]:
        stale = self._effects.stale(self._wanted) if self._undoes else []
        return [each for each in stale if each.taken.request.reversible]

    def _add_items_with_stale_actions(self) -> None:
        """Their results may be right already. And another item may rely on the same key."""
        stale = self._to_undo()
        lacking = self._effects.missing({each.key for each in stale})
        for source, item in [*((each.source, each.item) for each in stale), *lacking]:
            self._work[source].affected.add(item)

    def _plan(self) -> RestateReport:
        items, live, work = self._items, self._live, self._work.values()
        needs = sum((each.preview.needs for each in work if each.items), Usage())
        affected = self._affected()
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
            runs=[self._listed(each) for each in work if each.items],
            notes=[note for each in work for note in self._notes(each)],
            **self._listed_actions(),
        )
        for run in (each for each in items.running if each.plan.bundle_id != live.bundle_id):
            report.notes.append(f"run {run.id} is still running; restate again once it has ended")
        for each in (each for each in work if each.preview.error):
            reason = each.preview.error
            report.add_error(f"the bundle cannot run the items of {each.source.run.id}: {reason}")
        return report

    def _affected(self) -> list[str]:
        still = ((each, each.affected & each.source.items) for each in self._work.values())
        return [row.id for each, items in still if items for row in each.source.rows(items)]

    def _notes(self, work: _Work) -> Iterable[str]:
        run = work.source.run
        if not work.affected or work.preview.error:
            return
        if not work.items:
            yield (
                f"run {run.id} is left as it is: its groups need all its items, and later runs "
                f"have some of them; run the flow again on today's input"
            )
        elif (file := self._files.of(run)) and not work.output:
            why = "later runs have some of its items" if work.file else "it is not here"
            yield f"{file} is not rewritten, since {why}"

    def _listed(self, work: _Work) -> RestatedRun:
        return RestatedRun(restates=work.source.run.id, items=len(work.items), output=work.output)

    def _listed_actions(self) -> dict[str, list[ListedAction]]:
        """An action is in doubt here while its item's new answer is not known."""
        stale = self._effects.stale(self._wanted)
        pending = [
            each
            for each in self._effects.in_effect
            if each.item in self._work[each.source].items
            and self._wanted(each.source, each.item) is None
        ]
        every = [*((each, "") for each in stale), *((x, "if its answer changes") for x in pending)]
        lists: dict[str, list[ListedAction]] = {"to_undo": [], "may_undo": [], "irreversible": []}
        rolled_back = ReleaseLineage.from_history(self._releases).rolled_back
        lists["left"] = [
            ListedAction(action=action, key=key, item=item, detail=why)
            for (action, key), item, why in self._effects.out_of_reach(self._wanted, rolled_back)
        ]
        for effect, condition in every:
            if not effect.taken.request.reversible:
                lists["irreversible"].append(_action(effect, condition))
            elif not self._undoes:
                lists["left"].append(_action(effect, f"--no-undo {condition}".strip()))
            else:
                lists["may_undo" if condition else "to_undo"].append(_action(effect))
        return lists

    def apply(self, launch: Callable[[Job], AttemptResult]) -> RestateReport:
        """Carry the plan out. What fails for one run is reported, and does not stop the others."""
        report = self.report
        self._check_ready()
        if any(map(self._to_rehearse, self._work.values())) or self._to_undo():
            self._in_experiment(self._rehearse_and_undo)
        report.runs, report.applied = [], True
        for work in self._work.values():
            if work.items:
                self._check_still_current()
            if work.items:
                report.runs.append(self._run(work, launch))
        self._list_what_is_left()
        report.affected_items = self._affected()
        report.affected = len(report.affected_items)
        report.live_calls, report.cost = self._live_calls, self._spent.cost
        return report

    def _check_ready(self) -> None:
        """A missing key or table must not be found between an undo and the run that follows it."""
        for work in {each.output: each for each in self._work.values() if each.items}.values():
            with cache.scratch() as scratch:
                delivery.check(job := self._job(work, scratch), work.output)
                with attempts.prepare(job):
                    pass

    def _check_still_current(self) -> None:
        live = self._live
        if (now := channels.current(self._store, live.flow, live.channel)).number != live.number:
            raise UsageError(
                f"{live.channel} has moved to release {now.number} since the plan, so restate "
                "stopped; run it again"
            )
        self._items.drop_overtaken(each.run_id for each in self.report.runs if each.run_id)

    def _job(self, work: _Work, scratch: Path) -> Job:
        settings = jobs.settings_for(work.source.run, self._pinned, self._overrides)
        settings = settings.model_copy(update={"output": work.output})
        arguments = self._pinned, settings, work.rehearsal, scratch
        return jobs.restating_job(work.source, work.items, *arguments)

    def _to_rehearse(self, work: _Work) -> set[str]:
        """Only a new answer tells whether the action that followed the old one has to go."""
        unknown = {item for item in work.items if self._wanted(work.source, item) is None}
        acted = {each.item for each in self._effects.in_effect if each.source is work.source}
        acted |= {item for item in unknown if self._effects.before(work.source, item)}
        return work.items if work.grouped and unknown & acted else unknown & acted

    def _rehearse_and_undo(self, runner: TrialRunner) -> None:
        for work in self._work.values():
            if items := self._to_rehearse(work):
                self._rehearse(runner, work, items)
        self._check_still_current()
        self._add_items_with_stale_actions()
        stale = [x for x in self._to_undo() if x.item in self._work[x.source].items]
        for _, effects in groupby(stale, lambda each: each.run.id):
            self._undo(runner, list(effects))

    def _rehearse(self, runner: TrialRunner, work: _Work, items: set[str]) -> None:
        """Get the new answers in a trial, which takes no action. The run then borrows them."""
        source, pinned = work.source, self._pinned
        trial = runner.trial(
            f"{source.run.id} {hashes.digest(sorted(items))}",
            pinned.bundle,
            pinned.origin,
            list(source.rows(items)),
            jobs.settings_for(source.run, pinned, self._overrides),
            borrows=BorrowedRecording(source.run.id, others=source.lenders),
            retry=True,
        )
        unanswered, error = items, trial.fatal
        if not error:
            self._count(rehearsal := runs.load(self._store, trial.run_id))
            asked, work.rehearsal = Asked.of(rehearsal), rehearsal
            unanswered = asked.unanswered & items
            work.answers = {item: asked.by_item.get(item, {}) for item in items - unanswered}
            error = ServiceError(next((x.message for x in trial.failures.values()), "no answer"))
        if unanswered:
            work.held_back |= unanswered
            left = counted(len(unanswered), "item")
            message = f"{left} of run {source.run.id} got no new answer, and stay: {error}"
            self.report.add_error(message, error.exit_status)

    def _undo(self, runner: TrialRunner, effects: Sequence[ItemAction]) -> None:
        """With the code that took the actions."""
        plan = effects[0].run.plan
        if not (folder := runner.scratch / plan.bundle_id).exists():
            transfer.materialise(self._store, plan.bundle_id, folder)
        names, context = [each.taken.name for each in effects], ActionContext.of(plan)
        arguments = self._store.address, context, names
        results = runner._call(Bundle.open(folder), _undo_in_child, *arguments)
        for effect, result in zip(effects, results, strict=True):
            if result.settled:
                self.report.undone = [*self.report.undone, _action(effect)]
                self._effects.in_effect.remove(effect)
            else:  # Under another key, its new action would take effect beside the old one.
                self._work[effect.source].held_back.add(effect.item)
                self.report.add_error(
                    f'{result.action} "{result.key}" could not be undone, so the item '
                    f"{effect.item} stays as it is: {result.detail or result.result}"
                )

    def _run(self, work: _Work, launch: Callable[[Job], AttemptResult]) -> RestatedRun:
        listed = self._listed(work)
        with cache.scratch() as scratch:
            job = self._job(work, scratch)
            try:
                end = launch(job).end
                self._count(run := runs.load(self._store, end.run_id))
                delivery.deliver(job, end, work.output)
                self.report.changed_items = [
                    *self.report.changed_items,
                    *_changed(work, run, scratch),
                ]
            except PinfoldError as error:
                self.report.add_error(f"run {job.plan.run_id}: {error}", error.exit_status)
                return listed.model_copy(update={"run_id": job.plan.run_id, "reason": str(error)})
        if end.exit_status:
            kept = "" if end.results else ", and its results replace none"
            self.report.add_error(f"run {run.id} failed{kept}: {end.reason}", end.exit_status)
        elif end.counts.errored:
            errored = counted(end.counts.errored, "errored item")
            again = f"run {run.id} has {errored}; to try again: pinfold run --resume {run.id}"
            if end.counts.errored > _errored(work):
                self.report.add_error(again)
            else:
                self.report.notes.append(again)
        if end.exit_status == ServiceError.exit_status:
            self._overrides |= {"patience": 0}  # It waits for a provider once, not once a run.
        if end.results and run.plan.actions:
            asked = Asked.of(run)
            work.answers |= {x: asked.by_item.get(x, {}) for x in work.items - asked.unanswered}
        return listed.model_copy(update=end.model_dump(include={"run_id", "status", "reason"}))

    def _count(self, run: Run) -> None:
        self._live_calls += run.end.live_calls if run.end else 0
        self._spent += Recording.of(run).usage()

    def _list_what_is_left(self) -> None:
        """A tool that reads what an action wrote may have led to other answers than rehearsed."""
        listed = self._listed_actions()
        self.report.irreversible, self.report.left = listed["irreversible"], listed["left"]
        self.report.to_undo, self.report.may_undo = listed["to_undo"], listed["may_undo"]
        if self.report.to_undo and not self.report.errors:
            stale = counted(len(self.report.to_undo), "action")
            self.report.add_error(f"{stale} turned out stale only in the run; restate again")


def _changed(work: _Work, run: Run, scratch: Path) -> list[str]:
    before = {hashes.digest(line) for line in cases.stored_lines(work.source.run, scratch)}
    new = (each for each in cases.stored_lines(run, scratch) if hashes.digest(each) not in before)
    return list(dict.fromkeys(x for line in new for x in cases.rows_of(line) if x in work.affected))


def _errored(work: _Work) -> int:
    """How many results of its items were errors already."""
    with cache.scratch() as scratch:
        lines = (
            x for x in cases.stored_lines(work.source.run, scratch) if x["status"] == "errored"
        )
        items = work.items
        return sum(not items.isdisjoint(cases.rows_of(line)) for line in lines)


def _action(effect: ItemAction, detail: str = "") -> ListedAction:
    action, key = effect.key
    return ListedAction(
        action=action, key=key, item=effect.item, run_id=effect.run.id, detail=detail
    )


def _undo_in_child(address: Address, context: ActionContext, names: list[str]) -> list[UndoResult]:
    FileCache(store := Store(address)).serve()
    with context.entered():
        return list(undo.undo(undo.look_up(store, names)))
