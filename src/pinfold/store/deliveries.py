"""Where deliveries and undos are logged. Both hold only run ids, times and digests."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from pathlib import PurePosixPath

from pinfold import hashes
from pinfold.errors import PinfoldError
from pinfold.records.deliveries import Delivery, Undo
from pinfold.records.encoding import Record, seal
from pinfold.records.runs import Plan
from pinfold.store.objects import Store
from pinfold.store.runs import newest_first


@dataclass(frozen=True)
class DeliveryScope:
    """The runs that can finish an item for each other."""

    flow: str
    channel: str | None
    table: str | None
    """The output, where that is a database's table."""
    actions: bool

    @property
    def path(self) -> str:
        return f"{self.flow}/{hashes.digest([self.channel, self.table, self.actions])}/"

    @property
    def deliveries(self) -> str:
        return f"deliveries/{self.path}"

    @property
    def undos(self) -> str:
        return _undos(self.flow)


def _undos(flow: str) -> str:
    """One log for all scopes, since channels share the keys of their actions."""
    return f"deliveries/{flow}/undone/"


def _name(store: Store, run_id: str) -> str:
    return f"{newest_first(store.steady_time())}-{run_id}.json"


def probe(store: Store) -> None:
    """Raise if these credentials could not write the log."""
    store.backend.create("deliveries/probe.json", seal(Record()))


def record_delivery(store: Store, scope: DeliveryScope, delivery: Delivery) -> None:
    store.create(scope.deliveries + _name(store, delivery.run_id), delivery)


def record_reuse(store: Store, flow: str, delivery: Delivery) -> None:
    store.create(f"deliveries/{flow}/reused/{_name(store, delivery.run_id)}", delivery)


def reuses(store: Store, flow: str) -> Iterator[Delivery]:
    """Each time that `--reuse` made an earlier run the flow's latest again. Newest first."""
    return (store.read(key, Delivery) for key in store.keys(f"deliveries/{flow}/reused/"))


def since(store: Store, flow: str, moment: datetime, but: Container[str]) -> Iterator[Delivery]:
    """The flow's deliveries and reuses from that moment on, less those of the runs in `but`."""
    for key in store.keys(f"deliveries/{flow}/"):
        time, _, run_id = PurePosixPath(key).stem.partition("-")
        if time <= newest_first(moment) and run_id not in but and not key.startswith(_undos(flow)):
            yield store.read(key, Delivery)


def delivered_runs(store: Store, flow: str) -> set[str]:
    """The ids of the flow's runs whose results are known to have reached their destination."""
    keys = (key for key in store.keys(f"deliveries/{flow}/") if not key.startswith(_undos(flow)))
    return {PurePosixPath(key).stem.partition("-")[2] for key in keys}


def record_undo(store: Store, plan: Plan, items: Iterable[str]) -> None:
    # An action for the part `a/1` was taken for the input item `a`.
    ids = {each for item in items for each in accumulate(item.split("/"), "{}/{}".format)}
    undo = Undo(run_id=plan.run_id, at=store.steady_time(), items=sorted(map(hashes.digest, ids)))
    try:
        store.create(_undos(plan.flow) + _name(store, plan.run_id), undo)
    except PinfoldError:
        # An access policy for an earlier Pinfold refuses it, and then there is nothing to void.
        if any(store.keys(f"deliveries/{plan.flow}/", page=1)):
            raise
