"""The run that restates some of another run's items: its input, its lenders and its output."""

from collections.abc import Collection, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from pinfold.databases.address import is_table
from pinfold.engine import inputs, planner
from pinfold.engine.job import INPUT, Job
from pinfold.engine.planner import PinnedBundle
from pinfold.history.current_items import Source
from pinfold.history.run_filter import began_at
from pinfold.records.restatements import Restatement
from pinfold.records.runs import End, Plan
from pinfold.specs import RunSettings
from pinfold.store import Store, runs
from pinfold.store.runs import Run

_RESOURCES = {"task_runner", "workers", "scheduler"}
_PACE = {"concurrency", "rate_limit", "token_limit", "patience", "timeout", "retries"}


class OutputFiles:
    """A file is written whole, so it belongs to the last run that wrote it, on any channel."""

    def __init__(self, store: Store, recent: Sequence[Run]) -> None:
        self._last: dict[str, Run] = {}
        writers = [run for run in recent if self._file(run)]
        since = min((run.began_at for run in writers), default=None)
        markers = store.keys("listings/runs/") if since else ()
        for marker in takewhile(lambda each: since and began_at(each) >= since, markers):
            run = runs.load_unless_damaged(store, runs.listed_run(marker))
            if run and (file := self._file(run)) and (run.end and run.end.results):
                last = self._last.get(file, run)
                self._last[file] = max(last, run, key=lambda each: each.start.started_at)

    @staticmethod
    def _file(run: Run) -> str | None:
        return None if is_table(output := inputs.output_of(run)) else output

    def of(self, run: Run) -> str | None:
        """The file that holds the run's results, or was to."""
        file = self._file(run)
        last = self._last.get(file or "", run)
        return file if last.start.started_at <= run.start.started_at else None


def settings_for(run: Run, pinned: PinnedBundle, overrides: dict[str, Any]) -> RunSettings:
    """What is written is as the run had it. Its pace is the project's of today, if there is one."""
    today = pinned.project.section(run.plan.flow).run if pinned.project else RunSettings()
    own = today.model_dump(include=_RESOURCES | (_PACE & today.model_fields_set))
    # The rehearsal has made its calls, and a trial asks live.
    return planner.merge_settings(run.start.settings | own | {"batch": False}, overrides)


def restating_job(
    source: Source,
    items: Collection[str],
    pinned: PinnedBundle,
    settings: RunSettings,
    rehearsal: Run | None,
    scratch: Path,
) -> Job:
    """It has its source's `as_of`, so wherever a later version of an item is, that one stays."""
    run, before = source.run, source.run.plan.input
    taken = inputs.snapshot(before.source, source.rows(items), scratch / INPUT)
    all_items = before.items + (run.plan.restates.unaffected if run.plan.restates else 0)
    partial = bool(before.partial or before.skipped or taken.items < before.items)
    lineage = before.model_dump(include={"from_run", "earlier_runs"})
    plan = Plan(
        run_id=runs.new_id(),
        flow=run.plan.flow,
        bundle_id=pinned.bundle.id,
        commit=pinned.origin.commit,
        dirty=pinned.origin.dirty,
        input=taken.model_copy(update=lineage | {"as_of": run.as_of, "partial": partial}),
        actions=run.plan.actions,
        skips_output=run.plan.skips_output,
        channel=run.plan.channel,
        scheduled_for=run.plan.scheduled_for,
        restates=Restatement(
            run_id=run.id,
            lenders=[*([rehearsal.id] if rehearsal else []), *source.lenders],
            after_actions=_after_actions((rehearsal or run).end) if run.plan.actions else [],
            unaffected=all_items - taken.items,
        ),
    )
    return Job(run.folder.store, plan, pinned.bundle, settings, scratch)


def _after_actions(end: End | None) -> list[str]:
    later = list(dropwhile(lambda step: not step.actions, end.steps if end else ()))
    return [step.name for step in later[1:]]
