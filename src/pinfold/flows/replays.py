"""Replaying a stored run, and reusing one in place of a live run."""

import os
import sys
import zipfile
from dataclasses import replace

from pinfold import hashes
from pinfold.bundles import transfer
from pinfold.engine import planner
from pinfold.engine.job import AttemptResult, Job
from pinfold.environments import wheels
from pinfold.errors import DamageError, PinfoldError, UsageError
from pinfold.flows import launcher
from pinfold.log import logger
from pinfold.processes import commands
from pinfold.recording import seal
from pinfold.recording.divergence import Diverged, Divergence, difference
from pinfold.records.runs import End
from pinfold.secrets import Secrets
from pinfold.store import runs


def replay(job: Job, wait_for_server: launcher.WaitForServer) -> AttemptResult:
    run = runs.load(job.store, job.plan.run_id, job.replay)
    assert run.end
    recorded = AttemptResult(run.end.model_copy(update={"live_calls": 0}), on_stored_wheel=True)
    try:
        result = launcher.launch(job, wait_for_server, f"Replaying run {run.id}")
    except Diverged as refused:  # As the flow was imported.
        return AttemptResult(recorded.end, refused.divergence)
    except UsageError as error:
        if _replays_on_its_own_wheel(run, job, str(error)):
            return recorded
        raise
    divergence = result.divergence or _compare_endings(run.end, result.end)
    if divergence and not divergence.refused_connection:
        if _replays_on_its_own_wheel(run, job, divergence.reason):
            return recorded
        divergence = seal.refusal_in(job.scratch) or divergence
    return AttemptResult(result.end, divergence)


def _compare_endings(before: End, after: End) -> Divergence | None:
    same_reason = Secrets.from_env().equivalent(before.reason, after.reason)
    if not same_reason and not (before.results and after.results):
        changed = difference(before.reason, after.reason)
        return Divergence(reason="the flow ended differently", difference=changed)
    if before.results != after.results:
        return Divergence(reason="the results file differs")
    return None


def _replays_on_its_own_wheel(run: runs.Run, job: Job, problem: str) -> bool:
    """Try the Pinfold that made the run, whose rules may differ. It needs only the store."""
    wheel, address = run.start.environment.pinfold, job.store.address
    if wheel is None or run.start.attempt != run.folder.attempts():
        return False
    unpacked_here = any(wheel.sha256 in entry for entry in sys.path)
    if unpacked_here or wheel.sha256 == hashes.sha256(wheels.own_wheel()):
        return False
    logger.info(f"On this version of Pinfold, {problem}. Trying the version that made the run")
    transfer.fetch(job.store, wheel, file := job.scratch / "recorded.whl")
    with zipfile.ZipFile(file) as archive:
        archive.extractall(folder := job.scratch / wheel.sha256)
    seal.apply_to_wheel(folder, job.scratch)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    env, options = os.environ | {"PYTHONPATH": path}, {"concurrency": job.settings.concurrency}
    try:
        commands.run("replay", run.id, options=options, store=address, env=env, quiet=True)
    except commands.CommandFailed:
        return False
    if run.end and run.end.results:  # That replay has produced bytes with this very hash.
        run.download_results(job.results)
    return True


def reuse_or_run(
    job: Job, results_md5: str | None, wait_for_server: launcher.WaitForServer, *, wait: bool = True
) -> tuple[Job, AttemptResult]:
    """Replay a run that has done this job already. Only where there is none is it done live."""
    found = _ended_attempts(job)

    def live(why: str) -> tuple[Job, AttemptResult]:
        if waits := _find_waiting(job, found):
            logger.info(f"Run {waits.id} waits with this bundle and input, so it is resumed")
        else:
            logger.info(f"{why}, so this one is live")
        chosen = replace(job, plan=waits.plan) if waits else job
        return chosen, launcher.run_live(chosen, wait_for_server, wait=wait)

    if not (earlier := _find_reusable(job, found, results_md5)):
        return live("No run has this bundle and input yet")
    if earlier.end and earlier.end.unrecorded_connections:
        return live(f"Run {earlier.id} made unrecorded connections")
    reused = planner.replay_job(earlier, job.settings.model_dump(), job.scratch / "reused")
    result = replay(reused, wait_for_server)
    if result.divergence and result.divergence.refused_connection:
        return live(f"Run {earlier.id} cannot be replayed offline")
    if result.divergence:
        raise PinfoldError(
            f"run {earlier.id} no longer replays: {result.divergence.reason}; "
            f"see: pinfold replay {earlier.id}"
        )
    return reused, result


def _ended_attempts(job: Job) -> list[runs.Run]:
    """Of the runs of this bundle on this input."""
    plan, store = job.plan, job.store
    markers = store.keys(runs.ended_prefix(plan.flow, plan.bundle_id, plan.input.sha256))
    found = [runs.load(store, runs.listed_run(key), runs.ended_attempt(key)) for key in markers]
    for run in found:
        if run.end is None:
            raise DamageError(f"the end record of run {run.id} is missing; see: pinfold verify")
    return found


def _find_waiting(job: Job, found: list[runs.Run]) -> runs.Run | None:
    """A run that waits with this very job. A second one would buy and ask for it all again."""
    same = {"purpose", "actions", "dry_run", "channel"}
    for run in found:
        if (
            run.status == "waiting"
            and run.plan.model_dump(include=same) == job.plan.model_dump(include=same)
            and run.start.settings.get("output") == job.settings.output
            and run.start.attempt == run.folder.attempts()
        ):
            return run
    return None


def _find_reusable(job: Job, found: list[runs.Run], results_md5: str | None) -> runs.Run | None:
    """A successful run: the one with those results, or the first."""
    ranked = [
        ((bool(end.unrecorded_connections), end.results.md5 != results_md5, end.ended_at), run)
        for run in found
        if run.status == "succeeded" and (end := run.end) and end.results
        # A run that took no action cannot stand in for one that is meant to.
        if run.plan.purpose == "run" and (run.plan.actions or not job.plan.actions)
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None
