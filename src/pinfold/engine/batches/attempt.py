"""How an attempt uses batches, from its job and what the run has stored."""

from typing import TYPE_CHECKING

from pinfold.engine.job import Job
from pinfold.recording.reader import Recording
from pinfold.records.encoding import now
from pinfold.records.waiting import Waiting
from pinfold.secrets import Secrets
from pinfold.store import batches, runs

if TYPE_CHECKING:
    from pinfold.agents.batching import Batching


def sends_batches(job: Job, waits: Waiting | None) -> bool:
    """Whether a run that has waited for so long still puts new requests in batches."""
    most = job.settings.batch_live_after
    is_late = waits and most and (now() - waits.since).total_seconds() >= most
    return job.in_batches and not is_late


def open_questions(job: Job) -> frozenset[str]:
    stored = batches.load(runs.RunFolder(job.store, job.plan.run_id))
    return frozenset(key for each in stored if each.is_open for key in each.intent.questions)


def for_attempt(
    job: Job, attempt: int, waits: Waiting | None, earlier: Recording | None, secrets: Secrets
) -> "Batching | None":
    """A run that is resumed live still takes what its batches have answered, or will."""
    used = bool(earlier and earlier.used_batches)
    if job.replay or not (job.in_batches or used):
        return None
    from pinfold.agents.batching import Batching

    in_flight = open_questions(job) if used else frozenset()
    if used and earlier:  # After that, or a batch that closed in between would be in neither.
        earlier.add_new_answers()
    return Batching(
        pointers=job.bundle.catalog.pointers,
        secrets=secrets,
        retries=job.settings.retries,
        recording=earlier,
        in_flight=in_flight,
        first_attempt=waits.first_attempt if waits else attempt,
        sends=sends_batches(job, waits),
    )
