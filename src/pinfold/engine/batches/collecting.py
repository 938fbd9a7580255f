"""Following a batch from its intent to its answers, from wherever a process left it."""

from datetime import timedelta
from functools import cache

from pinfold.engine.batches.run_batches import RunBatches
from pinfold.errors import ServiceError
from pinfold.log import logger
from pinfold.models.batches.api import Progress
from pinfold.models.errors import ProviderError, Throttled, TransientError
from pinfold.progress import counted
from pinfold.records.batches import Result
from pinfold.store import liveness
from pinfold.store.batches import StoredBatch

SEND_LEASE = timedelta(minutes=30)
"""How long a sender that cannot be seen from here is taken to be still sending."""
SETTLE = timedelta(seconds=60)
"""How long after its sender has stopped a batch may yet appear in the provider's list."""
_CLOCK_SKEW = timedelta(hours=1)

LOST_PROBE = Result(
    kind="refused",
    response="this request was tried live before its batch, and the reply was lost, so it may have "
    "been paid for; to send it again, resume the run once it has ended",
)


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def follow(run: RunBatches, *, cancel: bool = False) -> list[Progress]:
    """Take each batch as far as it will go. Gives the progress of those that still run."""
    running = []
    for batch in run.all:
        try:
            if batch.is_open and (progress := _follow(run, batch, cancel=cancel)):
                running.append(progress)
        except (TransientError, Throttled) as error:
            warn_once(f"{error}; batch {batch.number} will be looked at again")
            running.append(Progress(ended=False))
        except ProviderError as error:
            if not batch.has_now("closing"):  # Else another process has collected and deleted it.
                _cannot_read(run, batch, error, giving_up=cancel)
        if not (batch.is_open or batch.is_cleaned):
            _clean(run, batch)
    return running


def _follow(run: RunBatches, batch: StoredBatch, *, cancel: bool) -> Progress | None:
    intent = batch.intent
    if intent.instead:
        run.answer_all(batch, intent.instead)
    elif intent.probe is not None:
        if _is_abandoned(run, batch):
            run.answer_all(batch, LOST_PROBE)
    elif not batch.receipt:
        _search(run, batch)
    if not (batch.is_open and (receipt := batch.receipt)):
        return None
    api, provider_id = run.api(intent.to), receipt.provider_id
    progress = api.progress(provider_id)
    if cancel and not (progress.ended or progress.cancelling):
        batch.mark_cancelled()
        api.cancel(provider_id)
        progress = api.progress(provider_id)
    if not progress.ended:
        return progress
    if progress.queue_full:
        warn_once(f"the batch queue for {intent.to.model} is full; sending less at a time")
        batch.close("queue full")
    elif progress.failure:
        reason = f"the batch {provider_id} for {intent.to.model} failed: {progress.failure}"
        run.answer_all(batch, Result(kind="refused", response=reason))
    else:
        lines = api.results(provider_id)
        paid = run.store_answers(batch, ((name.partition("-")[0], each) for name, each in lines))
        batch.close("ended")
        requests = counted(len(intent.questions), "request")
        logger.info(f"Batch {batch.number} has ended, with {paid:,} of {requests} answered")
    return None


def _is_abandoned(run: RunBatches, batch: StoredBatch) -> bool:
    expired = run.job.store.steady_time() - batch.intent.at > SEND_LEASE
    return "doubt" in batch.names or expired or liveness.probe(batch.intent.by) == "gone"


def _search(run: RunBatches, batch: StoredBatch) -> None:
    """Find a batch that has no receipt, or make sure that there is none."""
    intent, settled = batch.intent, False
    if abandoned := _is_abandoned(run, batch):
        doubted_at = batch.doubt().at
        settled = run.job.store.steady_time() - doubted_at >= SETTLE
    others = {receipt.provider_id for each in run.all if (receipt := each.receipt)}
    since = intent.at - _CLOCK_SKEW
    search = run.api(intent.to).search(intent.token, len(intent.questions), since, others)
    if search.found:
        batch.accept(search.found)
    elif search.maybe and abandoned:
        run_id = run.folder.run_id
        warn_once(
            f"whether batch {batch.number} of run {run_id} was created cannot be known until "
            f"{' and '.join(search.maybe)} of the same size has ended, so it is neither sent again "
            "nor cancelled. To go on sooner, and perhaps pay twice: "
            f"pinfold run {run.job.plan.flow} --input run:{run_id}"
        )
    elif settled and not batch.has_now("receipt"):
        batch.close("not created")


def _cannot_read(
    run: RunBatches, batch: StoredBatch, error: ProviderError, *, giving_up: bool
) -> None:
    message = (
        f"cannot follow batch {batch.number} of run {run.folder.run_id}: {error}; use the key and "
        "endpoint that it was sent with"
    )
    if not giving_up:
        raise ServiceError(message)
    warn_once(message)


def _clean(run: RunBatches, batch: StoredBatch) -> None:
    intent, receipt = batch.intent, batch.receipt
    try:
        if not intent.instead and intent.probe is None:
            run.api(intent.to).delete(receipt.provider_id if receipt else None, intent.token)
    except ProviderError as error:
        if error.status != 404:
            warn_once(
                f"the provider may still have the files of batch {batch.number} ({error}); to "
                f"delete them once the run has ended: pinfold cancel {run.folder.run_id}"
            )
            return
    batch.mark_cleaned()
