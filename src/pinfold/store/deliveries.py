"""Where deliveries and undos are logged. Both hold only run ids, times and digests."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from pinfold import hashes
from pinfold.records.deliveries import Delivery, Undo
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


def record_delivery(store: Store, scope: DeliveryScope, delivery: Delivery) -> None:
    name = f"{newest_first(store.steady_time())}-{delivery.run_id}.json"
    store.create(scope.deliveries + name, delivery)


def record_undo(store: Store, plan: Plan, items: Iterable[str]) -> None:
    # An action for the part `a/1` was taken for the input item `a`.
    ids = {each for item in items for each in accumulate(item.split("/"), "{}/{}".format)}
    at = store.steady_time()
    undo = Undo(run_id=plan.run_id, at=at, items=sorted(map(hashes.digest, ids)))
    store.create(f"{_undos(plan.flow)}{newest_first(at)}-{plan.run_id}.json", undo)
