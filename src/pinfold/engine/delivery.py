"""Delivering a run's results to where its user wants them."""

from datetime import datetime

from pinfold.engine import outputs
from pinfold.engine.job import Job
from pinfold.records.runs import End


def check(job: Job, destination: str | None) -> None:
    """Refuse, before any call is paid for, a destination that could not take the results."""
    if destination:
        outputs.check_writable(destination, job.scratch)


def deliver(job: Job, end: End, destination: str | None, read_at: datetime | None = None) -> None:
    """`read_at` is for a reused run, whose input has been read again since and found the same."""
    if destination and end.results:
        outputs.write_results(job.results, destination, job.store)
