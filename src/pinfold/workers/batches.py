"""What passes between a flow and its workers: a batch in the store, and a reference to it."""

from dataclasses import dataclass

from pinfold.items import Item
from pinfold.records.encoding import Record
from pinfold.store import Address
from pinfold.store.runs import RunFolder


@dataclass(frozen=True)
class BatchReference:
    store: Address | str
    """For another machine only the URL, since that has credentials of its own."""
    run_id: str
    attempt: int
    batch: str

    def key(self, folder: RunFolder) -> str:
        return f"{folder.work}{self.attempt}/batches/{self.batch}.json"


class Batch(Record):
    """Items for one worker. Deleting it cancels it: a worker that finds it gone stops."""

    agent: str
    step: str
    items: list[Item]
    workers: int
    """How many batches run at once. Each has that share of the run's limits."""
