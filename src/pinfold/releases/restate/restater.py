"""Carrying a restatement out: get the new answers, undo what is stale, and run.

Nothing in the world changes until the new answers are there. Each stage finds from the store what
is left to do, so after a kill the same command goes on, and pays for no call twice.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

from pinfold import cache, hashes
from pinfold.actions import undo
from pinfold.actions.context import ActionContext
from pinfold.actions.undo import UndoResult
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.engine import attempts, delivery
from pinfold.engine.job import AttemptResult, BorrowedRecording, Job
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.trials import TrialRunner
from pinfold.history import cases
from pinfold.progress import counted
from pinfold.recording.reader import Recording
from pinfold.records.recording import Usage
from pinfold.records.runs import action_counts
from pinfold.releases.restate import jobs
from pinfold.releases.restate.effects import ItemAction, RequestedActions
from pinfold.releases.restate.planning import RestatePlan
from pinfold.releases.restate.report import RestatedRun, RestateReport
from pinfold.releases.restate.work import SourceWork
from pinfold.store import Address, Store, channels, runs
from pinfold.store.file_cache import FileCache
from pinfold.store.runs import Run

Launch = Callable[[Job], AttemptResult]


class Restater:
    """`overrides` are run settings. What fails for one run is reported, and stops no other."""

    def __init__(self, plan: RestatePlan, overrides: dict[str, Any]) -> None:
        self._plan, self._overrides, self._store = plan, overrides, plan.store
        self._report, self._spent = plan.report.model_copy(deep=True), Usage()

    def apply(self, launch: Launch) -> RestateReport:
        plan, report = self._plan, self._report
        self._check_ready()
        report.runs, report.applied, report.live_calls = [], True, 0
        if any(each.to_rehearse for each in plan.work.values()) or plan.to_undo():
            plan.in_experiment(self._rehearse_and_undo)
        for work in plan.work.values():
            if work.items:
                self._check_still_current()
            if work.items:
                report.runs.append(self._run(work, launch))
        self._sum_up()
        return report

    def _check_ready(self) -> None:
        """A missing key or table must not be found between an undo and the run that follows it."""
        for work in {each.output: each for each in self._plan.work.values() if each.items}.values():
            with cache.scratch() as scratch:
                delivery.check(job := self._job(work, scratch), work.output)
                with attempts.prepare(job):
                    pass

    def _check_still_current(self) -> None:
        live, ours = self._plan.live, (each.run_id for each in self._report.runs if each.run_id)
        if (now := channels.current(self._store, live.flow, live.channel)).number != live.number:
            raise UsageError(
                f"{live.channel} has moved to release {now.number} since the plan, so restate "
                "stopped; run it again"
            )
        self._plan.items.drop_overtaken(ours)

    def _job(self, work: SourceWork, scratch: Path) -> Job:
        pinned = self._plan.pinned
        settings = jobs.settings_for(work.source.run, pinned, self._overrides)
        settings = settings.model_copy(update={"output": work.output})
        return jobs.restating_job(
            work.source, work.items, pinned, settings, work.rehearsal, scratch
        )

    def _rehearse_and_undo(self, runner: TrialRunner) -> None:
        plan = self._plan
        for work in (each for each in plan.work.values() if each.to_rehearse):
            self._rehearse(runner, work)
        self._check_still_current()
        plan.add_items_with_stale_actions()
        while True:
            running = {source: work.items for source, work in plan.work.items()}
            if not (stale := [x for x in plan.to_undo() if x.item in running[x.source]]):
                return
            _, of_one_run = next(groupby(stale, lambda each: each.run.id))
            self._undo(runner, list(of_one_run))

    def _rehearse(self, runner: TrialRunner, work: SourceWork) -> None:
        """Get the new answers in a trial, which takes no action. The run then borrows them."""
        source, pinned, items = work.source, self._plan.pinned, work.to_rehearse
        trial = runner.trial(
            self._plan.rehearsal_name(source),
            pinned.bundle,
            pinned.origin,
            list(source.rows(items)),
            jobs.settings_for(source.run, pinned, self._overrides),
            borrows=BorrowedRecording(source.run.id, others=source.lenders),
            from_run=source.run.plan.input.from_run,
        )
        errors, lost, status = dict.fromkeys(items, str(trial.fatal)), items, 1
        if trial.fatal:
            status = trial.fatal.exit_status
        else:
            self._count(rehearsal := runs.load(self._store, trial.run_id))
            asked, work.rehearsal = RequestedActions.of(rehearsal), rehearsal
            failures = asked.failures | trial.failures
            errors = {item: failures[item].message for item in items.intersection(failures)}
            work.answers = {x: None if x in errors else asked.by_item.get(x, {}) for x in items}
            # An item that was an error already has no answer to lose.
            lost = errors.keys() - _errored_items(source.run)
            if any(failures[item].kind in ("service", "timeout") for item in lost):
                status = ServiceError.exit_status
        if lost:
            work.held_back |= lost
            which = f"{counted(len(lost), 'item')} of run {source.run.id}"
            message = f"{which} got no new answer, and so kept the old: {errors[min(lost)]}"
            self._report.add_error(message, status)

    def _undo(self, runner: TrialRunner, actions: Sequence[ItemAction]) -> None:
        """With the code that took them, and up to the first that fails."""
        taken_by = actions[0].run.plan
        if not (folder := runner.scratch / taken_by.bundle_id).exists():
            transfer.materialise(self._store, taken_by.bundle_id, folder)
        names, context = [each.taken.name for each in actions], ActionContext.of(taken_by)
        arguments = self._store.address, context, names
        results = runner.call(Bundle.open(folder), _undo_in_child, *arguments)
        done = [each for each, result in zip(actions, results, strict=False) if result.settled]
        self._plan.effects.forget(done)
        self._report.undone += [each.listed() for each in done]
        if not (last := results[-1]).settled:
            # Under another key, its new action would take effect beside the old one.
            failed = actions[len(results) - 1]
            self._plan.work[failed.source].held_back.add(failed.item)
            self._report.add_error(
                f'{last.action} "{last.key}" could not be undone, so the item {failed.item} is not '
                f"restated: {last.detail or last.result}"
            )

    def _run(self, work: SourceWork, launch: Launch) -> RestatedRun:
        listed, report = RestatedRun.of(work), self._report
        with cache.scratch() as scratch:
            job = self._job(work, scratch)
            try:
                end = launch(job).end
                self._count(run := runs.load(self._store, end.run_id))
                delivery.deliver(job, end, work.output)
            except PinfoldError as error:
                report.add_error(f"run {job.plan.run_id}: {error}", error.exit_status)
                return listed.model_copy(update={"run_id": job.plan.run_id, "reason": str(error)})
            report.changed_items += _changed_items(work, run, scratch)
        for name, counts in action_counts(end.steps).items():
            report.taken[name] = report.taken.get(name, 0) + counts.taken
        if end.waiting:
            report.add_error(
                f"run {run.id} has not ended, so an undone action may lack its replacement: "
                f"{end.reason}; then: pinfold run --resume {run.id}",
                end.exit_status,
            )
        elif end.exit_status:
            kept = "" if end.results else ", and its results replace none"
            report.add_error(f"run {run.id} {end.status}{kept}: {end.reason}", end.exit_status)
        elif new := _errored_items(run) - _errored_items(work.source.run):
            report.add_error(f"run {run.id} has {counted(len(new), 'item')} that errored only now")
        if end.results and run.plan.actions:
            asked = RequestedActions.of(run)
            work.answers |= {
                x: asked.by_item.get(x, {}) for x in work.items - asked.failures.keys()
            }
        return listed.model_copy(update=end.model_dump(include={"run_id", "status", "reason"}))

    def _count(self, run: Run) -> None:
        self._report.live_calls += run.end.live_calls if run.end else 0
        self._spent += Recording.of(run).usage()

    def _sum_up(self) -> None:
        plan, report = self._plan, self._report
        report.cost, report.affected_items = self._spent.cost, plan.affected()
        report.affected, report.stale_files = len(report.affected_items), plan.stale_files()
        for name, actions in plan.actions():
            setattr(report, name, actions)
        not_run = [x for each in plan.work.values() if not each.items for x in each.affected]
        held = {*not_run, *(x for each in plan.work.values() for x in each.held_back)}
        report.to_take += [each for each in report.undone if each.item in held]
        if overtaken := plan.items.overtaken & {each.item for each in report.left}:
            report.add_error(
                f"another run has {counted(len(overtaken), 'item')} whose actions may be wrong; "
                "restate again once it has ended"
            )
        if report.to_undo and not report.errors:
            # A tool that reads what an action wrote may have led to other answers than rehearsed.
            stale = counted(len(report.to_undo), "action")
            report.add_error(f"{stale} turned out stale only in the run; restate again")


def _changed_items(work: SourceWork, run: Run, scratch: Path) -> list[str]:
    before = {hashes.digest(line) for line in cases.stored_lines(work.source.run, scratch)}
    new = (each for each in cases.stored_lines(run, scratch) if hashes.digest(each) not in before)
    return list(dict.fromkeys(x for line in new for x in cases.rows_of(line) if x in work.affected))


def _errored_items(run: Run) -> set[str]:
    with cache.scratch() as scratch:
        lines = cases.stored_lines(run, scratch) if run.end and run.end.counts.errored else ()
        return {x for line in lines if line["status"] == "errored" for x in cases.rows_of(line)}


def _undo_in_child(address: Address, context: ActionContext, names: list[str]) -> list[UndoResult]:
    FileCache(store := Store(address)).serve()
    results = []
    with context.entered(), closing(undo.undo(undo.look_up(store, names))) as undoing:
        for result in undoing:
            results.append(result)
            if not result.settled:
                break
    return results
