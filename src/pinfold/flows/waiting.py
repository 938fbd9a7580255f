"""Taking a run from one attempt to the next while it waits, and cancelling it.

All that is known of a wait is in the store, so any process can go on from any point.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from pinfold.engine import approvals, attempts
from pinfold.engine.batches import rounds
from pinfold.engine.job import AttemptResult, Job
from pinfold.errors import PinfoldError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.store import liveness, runs
from pinfold.store.fencing import Superseded
from pinfold.store.runs import Run

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 60.0


def drive(job: Job, attempt: Callable[[], AttemptResult], *, wait: bool) -> AttemptResult:
    """Make attempts for as long as each gets further. With `wait`, sit out the run's batches too.

    A run that waits for nothing new gets no attempt, and the result is that of its last.
    """
    folder = runs.RunFolder(job.store, job.plan.run_id)
    run = runs.load(job.store, folder.run_id) if not job.replay and folder.attempts() else None
    while True:
        if run and run.end and run.end.waiting:
            run, ready = _wait(job, run) if wait else (run, can_go_on(job, run))
            if not ready:
                return _result_of(job, run)
        result = attempt()
        if job.replay or not (result.end.waiting or job.in_batches):
            return result
        run = runs.load(job.store, folder.run_id, result.end.attempt)
        if not result.end.waiting:
            rounds.clean_up(job, run)
            return result


def can_go_on(job: Job, run: Run) -> bool:
    """It sends what the run has still to send, and may be called at any time, and anywhere."""
    assert run.end
    assert run.end.waiting
    needs, overdue = run.end.waiting.needs, now() >= run.end.waiting.deadline
    decided = "approval" in needs and (approvals.advance(job, run) or overdue)
    # Past the deadline it cancels them, and is ready once it has what they had finished.
    answered = "batch" in needs and rounds.advance(job, run)
    return answered or (decided and not (overdue and "batch" in needs))


def _wait(job: Job, run: Run) -> tuple[Run, bool]:
    """The run as it is by the end, and whether it can go on. Nobody waits here for a person."""
    pause, told = FIRST_POLL_SECONDS, False
    try:
        while run.end and run.end.waiting:
            if (ready := can_go_on(job, run)) or "batch" not in run.end.waiting.needs:
                return run, ready
            if not told:
                logger.info(
                    f"Run {run.id} is waiting: {run.end.reason}. Ctrl-C cancels its batches"
                )
            time.sleep(pause)
            pause, told = min(pause * 1.5, LAST_POLL_SECONDS), True
            run = runs.load(job.store, run.id)
    except attempts.INTERRUPTIONS:
        with suppress(PinfoldError):
            cancelled = counted(cancel(job), "batch")
            logger.info(f"Cancelled {cancelled}. To go on later: pinfold run --resume {run.id}")
        raise
    return run, False


def _result_of(job: Job, run: Run) -> AttemptResult:
    if run.end is None:
        raise Superseded(f"run {run.id} was resumed elsewhere; see: pinfold show {run.id}")
    if run.end.results:
        run.download_results(job.results)
    return AttemptResult(run.end)


def cancel(job: Job) -> int:
    """End a wait, and cancel the run's batches. Returns how many were open.

    What they had finished is paid for, and a resume collects it.
    """
    run = runs.load(job.store, job.plan.run_id)
    run.check_stopped()
    if run.status == "waiting":
        attempts.end_unstarted(job, f"it was cancelled by {liveness.identity()}")
    return rounds.cancel(job, run)
