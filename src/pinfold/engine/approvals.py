"""Between a run's attempts: announcing the actions that wait, and looking for decisions."""

from pinfold.engine.job import Job
from pinfold.store.runs import Run


def advance(job: Job, run: Run) -> bool:
    """Whether a person has decided anything that the run's last attempt waits for."""
    return False
