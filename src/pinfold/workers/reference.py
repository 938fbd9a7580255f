"""The ids that a worker's Prefect task carries."""

from dataclasses import dataclass

from pinfold.store import Address


@dataclass(frozen=True)
class TaskReference:
    """All that a task carries. The rest is in the store."""

    store: Address | str
    """For another machine only the URL, since that has credentials of its own."""
    run_id: str
    attempt: int
    queue_id: str
    task_id: str
    """Names its claims and its journal, so a task that is run again finds its predecessor's."""
    position: int
    """Which of the step's tasks this is, from 0."""
