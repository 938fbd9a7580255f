"""Run, resume, rerun and replay: each makes a job and hands it to the one launcher."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pinfold.bundles.bundle import activated
from pinfold.engine import planner
from pinfold.engine.job import AttemptResult, Job
from pinfold.environments import lockfile
from pinfold.errors import DamageError, PinfoldError, UsageError
from pinfold.flows import launching
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.recording.tape import Divergence, difference
from pinfold.store import audit, runs

Ready = Callable[[], None]
"""Waits for the Prefect server."""


def run_live(job: Job, ready: Ready) -> AttemptResult:
    lockfile.warn_of_mismatches(job.bundle.root)
    with activated(job.bundle):
        launching.make_ready(job)
        ready()
        items = counted(job.plan.input.items, "item")
        logger.info(f"Running {job.plan.flow} on {items}, as run {job.plan.run_id}")
        return launching.launch(job)


def resume_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    run.check_stopped()
    return planner.stored_job(run, overrides, scratch)


def rerun_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path, *, actions: bool) -> Job:
    job = planner.stored_job(run, overrides, scratch)
    return planner.child_job(job, purpose="rerun", actions=actions)


def replay_job(run: runs.Run, overrides: Mapping[str, Any], scratch: Path) -> Job:
    audit.replayable(run)
    if run.end and run.end.cut_short:
        raise UsageError(
            f"run {run.id} was cut short, so it has no ending to replay; finish it first: "
            f"pinfold run --resume {run.id}"
        )
    return dataclasses.replace(
        planner.stored_job(run, overrides, scratch), replay=run.start.attempt
    )


def replay(job: Job, ready: Ready) -> AttemptResult:
    run = runs.load(job.store, job.plan.run_id, job.replay)
    with activated(job.bundle):
        ready()
        logger.info(f"Replaying run {run.id}")
        finish = launching.launch(job)
    return AttemptResult(finish.end, finish.divergence or _ended_otherwise(run, finish))


def reuse_or_run(job: Job, results_md5: str | None, ready: Ready) -> tuple[Job, AttemptResult]:
    """Replay a run that has done this job already. Only where there is none is it done live."""
    if not (earlier := _reusable(job, results_md5)):
        logger.info("No run has this bundle and input yet, so this one is live")
        return job, run_live(job, ready)
    job = replay_job(earlier, job.settings.model_dump(), job.scratch / "reused")
    if (finish := replay(job, ready)).divergence:
        raise PinfoldError(
            f"run {earlier.id} no longer replays: {finish.divergence.reason}; "
            f"see: pinfold replay {earlier.id}"
        )
    return job, finish


def _ended_otherwise(run: runs.Run, finish: AttemptResult) -> Divergence | None:
    before, after = run.end, finish.end
    assert before
    if after.reason != before.reason and not (before.results and after.results):
        return Divergence(
            reason="the flow ended otherwise", difference=difference(before.reason, after.reason)
        )
    if before.results != after.results:
        return Divergence(reason="the results file differs")
    return None


def _reusable(job: Job, results_md5: str | None) -> runs.Run | None:
    """A successful run of this bundle on this input: the one with those results, or the first."""
    plan, store = job.plan, job.store
    markers = store.keys(runs.ended_prefix(plan.flow, plan.bundle_id, plan.input.sha256))
    found = [runs.load(store, runs.listed_run(key), runs.ended_attempt(key)) for key in markers]
    for run in found:
        if run.end is None:
            raise DamageError(f"the end record of run {run.id} is missing; see: pinfold verify")
    ranked = [
        ((run.end.results.md5 != results_md5, run.end.ended_at), run)
        for run in found
        if run.status == "succeeded" and run.end and run.end.results
        # A run that took no action cannot stand in for one that is meant to.
        if run.plan.purpose == "run" and (run.plan.actions or not plan.actions)
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
