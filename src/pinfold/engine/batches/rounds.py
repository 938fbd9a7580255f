"""Between a run's attempts: sending its open questions in batches, and collecting the answers.

A round is the questions of one attempt. The next attempt begins once all its batches have ended.
"""

import time
from datetime import timedelta

from pinfold.engine.batches import collecting
from pinfold.engine.batches.attempt import sends_batches
from pinfold.engine.batches.run_batches import RunBatches
from pinfold.engine.batches.sending import Sender
from pinfold.engine.job import Job
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.store import batches
from pinfold.store.runs import Run

CANCEL_SECONDS = 10.0
"""How long `cancel` waits for a provider to stop, so as to collect what was finished."""
_OVERTIME = timedelta(hours=1)
"""How long past its deadline a run waits for that."""


def advance(job: Job, run: Run) -> bool:
    """Send and collect what there is, and say whether another attempt would get further."""
    assert run.end
    assert run.end.waiting
    waits, attempt = run.end.waiting, run.start.attempt
    with RunBatches(job) as stored:
        stored.check_answers_present()
        if now() >= waits.deadline:
            running = collecting.follow(stored, cancel=True)
            return not running or now() >= waits.deadline + _OVERTIME
        if not sends_batches(job, waits):
            collecting.follow(stored, cancel=True)
            return not stored.open
        running = collecting.follow(stored)
        if stored.open and batches.all_sent(stored.folder, attempt):
            left = [each.unfinished for each in running if each.unfinished]
            if len(left) == len(stored.open) and sum(left) <= job.settings.batch_stragglers:
                collecting.follow(stored, cancel=True)
            return False
        if finished := Sender(stored, attempt).send():
            batches.mark_all_sent(stored.folder, attempt)
        if not stored.open:
            collecting.follow(stored)  # To delete what a refused batch had uploaded.
        return finished and not stored.open


def cancel(job: Job, run: Run) -> int:
    """Cancel the run's open batches, and count them. It collects and deletes what has ended."""
    with RunBatches(job) as stored:
        were_open, until = stored.open, time.monotonic() + CANCEL_SECONDS
        while collecting.follow(stored, cancel=True) and time.monotonic() < until:
            time.sleep(0.5)
        if stored.open:
            logger.warning(
                f"run {run.id} has {counted(len(stored.open), 'batch')} not yet stopped, whose "
                "cost is not counted and whose files are not deleted; to finish that later: "
                f"pinfold cancel {run.id}"
            )
        return sum(each.receipt is not None for each in were_open)


def clean_up(job: Job, run: Run) -> None:
    """After an attempt that does not wait: leave nothing of the run with a provider."""
    cancel(job, run)
