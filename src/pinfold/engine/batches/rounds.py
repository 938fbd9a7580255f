"""Between a run's attempts: sending its open questions in batches, and collecting the answers."""

from pinfold.engine.job import Job
from pinfold.store.runs import Run


def advance(job: Job, run: Run) -> bool:
    """Send and collect what there is, and say whether another attempt would get further."""
    raise NotImplementedError


def cancel(job: Job, run: Run) -> int:
    """Cancel the run's open batches, and count them."""
    return 0


def clean_up(job: Job, run: Run) -> None:
    """After an attempt that does not wait: leave nothing of the run with a provider."""
