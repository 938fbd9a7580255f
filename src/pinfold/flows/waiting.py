"""Taking a run from one attempt to the next while it waits, and cancelling it.

All that is known of a wait is in the store, so any process can go on from any point.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Protocol

from pinfold.engine import approvals, attempts
from pinfold.engine.batches import rounds
from pinfold.engine.incremental import holds
from pinfold.engine.job import AttemptResult, Job
from pinfold.errors import PinfoldError, ServiceError
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.store import liveness, runs
from pinfold.store.runs import Run

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.5, 60.0
_FIRST_PAUSE, _LAST_PAUSE = timedelta(seconds=30), timedelta(minutes=15)
"""Of a deployment's flow run, for which each look costs a worker a new process."""


class Attempt(Protocol):
    def __call__(self, after: int = 0) -> AttemptResult: ...


def stored(job: Job) -> Run | None:
    attempt = runs.RunFolder(job.store, job.plan.run_id).attempts()
    return runs.load(job.store, job.plan.run_id, attempt) if attempt else None


def drive(job: Job, attempt: Attempt, *, wait: bool, follow: bool = False) -> Run:
    """Make attempts for as long as each gets further, and return the run as it then is.

    With `wait`, it sits out the run's batches too. A run that waits for nothing new gets no
    attempt. Nor does one that another process takes over, or with `follow`, has taken over.
    """
    run = stored(job)
    if not (run and (follow or run.status == "waiting")):
        run = _attempt(job, attempt, 0)
    while True:
        run, ready = poll(job, run, wait=wait)
        if not ready:
            return run
        run = _attempt(job, attempt, run.start.attempt)


def _attempt(job: Job, attempt: Attempt, after: int) -> Run:
    try:
        end = attempt(after).end
    except PinfoldError:
        run = stored(job) if after else None
        if run and run.start.attempt > after and not liveness.is_this_process(run.start.started_by):
            return run
        raise
    run = runs.load(job.store, end.run_id, end.attempt)
    # An earlier attempt may have sent batches, though this one asked live.
    if not end.waiting and (job.in_batches or end.attempt > 1):
        try:
            rounds.clean_up(job, run)
        except PinfoldError as error:
            logger.warning(
                f"a provider may still have files: {error}; try: pinfold cancel {run.id}"
            )
    return run


def can_go_on(job: Job, run: Run) -> bool:
    """It sends what the run has still to send, and may be called at any time, and anywhere."""
    if not (run.end and run.end.waiting):
        return False
    needs, overdue = run.end.waiting.needs, is_overdue(run)
    decided = "approval" in needs and (approvals.advance(job, run) or overdue)
    # Past the deadline it cancels them, and is ready once it has what they had finished.
    answered = "batch" in needs and rounds.advance(job, run)
    return answered or (decided and not (overdue and "batch" in needs))


def is_overdue(run: Run) -> bool:
    return bool(run.end and run.end.waiting and now() >= run.end.waiting.deadline)


def _needs_batch(run: Run) -> bool:
    return bool(run.end and run.end.waiting and "batch" in run.end.waiting.needs)


def poll(job: Job, run: Run, *, wait: bool) -> tuple[Run, bool]:
    """The run as it is by the end, and whether it can go on. Nobody waits here for a person."""
    ready, pause = can_go_on(job, run), FIRST_POLL_SECONDS
    while wait and not ready and (_needs_batch(run) or run.status == "running"):
        if pause == FIRST_POLL_SECONDS and run.end:
            logger.info(f"Run {run.id}: {run.end.reason}. Ctrl-C cancels its batches")
        time.sleep(pause)
        pause = min(pause * 1.5, LAST_POLL_SECONDS)
        try:
            run = runs.load(job.store, run.id)
            ready = can_go_on(job, run)
        except ServiceError as error:
            if is_overdue(run):
                raise
            logger.warning(f"run {run.id} goes on waiting: {error}")
    return run, ready


def next_look(run: Run) -> datetime:
    """When a deployment looks again: the longer since the run last moved, the later."""
    moment, moved = now(), run.end.ended_at if run.end else run.start.started_at
    due = moment + min(max((moment - moved) / 4, _FIRST_PAUSE), _LAST_PAUSE)
    deadline = run.end.waiting.deadline if run.end and run.end.waiting else due
    return min(due, deadline) if deadline > moment else due


def cancel(job: Job) -> int:
    """End a wait, and cancel the run's batches. Returns how many were open.

    What they had finished is paid for, and a resume collects it.
    """
    run = runs.load(job.store, job.plan.run_id)
    run.check_stopped()
    if run.status == "waiting":
        reason = f"it was cancelled by {liveness.identity()}"
        attempts.end_unstarted(job, reason, after=run.start.attempt)
        holds.release(job)
    return rounds.cancel(job, run)


def cancel_batches(job: Job) -> None:
    """For a process that is being stopped, and so only warns of a failure."""
    run_id = job.plan.run_id
    try:
        if (run := stored(job)) and (job.in_batches or _needs_batch(run)):
            cancelled = counted(cancel(job), "batch")
            logger.info(f"Cancelled {cancelled}. To go on later: pinfold run --resume {run_id}")
    except PinfoldError as error:
        logger.warning(f"batches may still be open: {error}; try: pinfold cancel {run_id}")


@contextmanager
def cancelling_if_interrupted(job: Job, *, wait: bool) -> Iterator[None]:
    """Whoever did not mean to stay for the batches does not cancel them by leaving."""
    try:
        yield
    except attempts.INTERRUPTIONS:
        if wait:
            cancel_batches(job)
        raise
