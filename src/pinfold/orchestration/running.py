"""Run, resume, rerun and replay: each makes a job and hands it to the one launcher."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pinfold import handwritten, progress
from pinfold.artifacts.catalog import LOCK
from pinfold.errors import DamageError, UsageError
from pinfold.orchestration import environment, launching, planning
from pinfold.orchestration.job import Finish, Job
from pinfold.progress import counted
from pinfold.recording.archive import Archive
from pinfold.recording.tape import Divergence, difference
from pinfold.store import audit, runs

Ready = Callable[[], None]
"""Waits for the Prefect server."""


def live(job: Job, ready: Ready) -> Finish:
    if (job.bundle.root / LOCK).exists():
        lock = handwritten.read_text(job.bundle.root / LOCK, LOCK)
        if misfits := environment.misfits(lock, absent_too=False):
            progress.warn(f"the packages differ from {LOCK}: {environment.in_brief(misfits)}")
    with launching.inside(job.bundle):
        launching.make_ready(job)
        ready()
        items = counted(job.plan.input.items, "item")
        progress.note(f"Running {job.plan.flow} on {items}, as run {job.plan.run_id}")
        return launching.launch(job)


def resumption(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    if run.status == "running":
        raise UsageError(
            f"run {run.id} is still running on {run.start.started_by.host}; it counts as crashed "
            f"after {runs.SILENCE_OF_A_CRASH.seconds} seconds without a sign of life"
        )
    return planning.past_job(run, overrides, scratch)


def replica(run: runs.Run, scratch: Path) -> Job:
    """The job that replays a run, once every byte of that run has been checked."""
    if problems := audit.of_run(run.folder):
        raise DamageError(
            f"run {run.id} cannot be replayed: {problems[0]}; see: pinfold verify {run.id}"
        )
    if run.status not in ("succeeded", "failed"):
        raise UsageError(
            f"run {run.id} is {run.status}, so it has no ending to replay; finish it first: "
            f"pinfold run --resume {run.id}"
        )
    return dataclasses.replace(planning.past_job(run, {}, scratch), replay=True)


def replay(job: Job, ready: Ready) -> Finish:
    run = runs.load(job.store, job.plan.run_id)
    with launching.inside(job.bundle):
        ready()
        progress.note(f"Replaying run {run.id}")
        finish = launching.launch(job)
    return Finish(finish.end, finish.divergence or _ended_otherwise(run, job, finish))


def _ended_otherwise(run: runs.Run, job: Job, finish: Finish) -> Divergence | None:
    """Each call and outcome that the replay reached has matched. Did it reach them all?"""
    before, after = run.end, finish.end
    assert before
    if after.reason != before.reason and not after.results:
        return Divergence(
            reason="the flow ended otherwise", difference=difference(before.reason, after.reason)
        )
    reached = {step.name: step.counts.total for step in after.steps}
    for step in before.steps:
        if step.counts.total != reached.get(step.name, 0):
            first = next(Archive.of(run).outcomes(step.name), None)
            return Divergence(
                step=step.name,
                item=first.item if first and step.name not in reached else None,
                reason=f"the run took {counted(step.counts.total, 'item')} through this step, and "
                f"the replay {reached.get(step.name, 0):,}",
            )
    if before.results != after.results:
        return Divergence(reason="the results file differs")
    return None


def reusable(job: Job, results_md5: str | None) -> runs.Run | None:
    """A successful run of this bundle on this input: the one with those results, or the first."""
    plan, store = job.plan, job.store
    markers = store.keys(runs.ended_prefix(plan.flow, plan.bundle_id, plan.input.sha256))
    found = []
    for run_id in set(map(runs.listed_run, markers)):
        with suppress(DamageError):
            found.append(runs.load(store, run_id))
    ranked = [
        ((run.end.results.md5 != results_md5, run.end.ended_at), run)
        for run in found
        if run.status == "succeeded" and run.end and run.end.results
        # A run that took no action cannot stand in for one that is meant to.
        if run.plan.purpose == "run" and (run.plan.actions or not plan.actions)
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
