"""The numbered slots in which a run stores its requests of an action, which hold it to its cap."""

import threading

from pinfold import hashes
from pinfold.records.ledger import ActionRequest
from pinfold.store import Store
from pinfold.store.objects import in_parallel


class RequestSlots:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix
        names = list(store.keys(prefix))
        stored = in_parallel(lambda name: _identity(store.read(name, ActionRequest)), names)
        self._known = dict(zip(stored, names, strict=True))
        self._taken, self._next, self._lock = set(names), 0, threading.Lock()

    def take(self, request: ActionRequest, cap: int) -> str | None:
        """The request's key in the store, or None at the cap.

        A request that an earlier attempt stored keeps its slot, so a crash costs none.
        """
        identity = _identity(request)
        while identity not in self._known:
            with self._lock:
                while (name := f"{self._prefix}{self._next:08d}.json") in self._taken:
                    self._next += 1
                if self._next >= cap:
                    return None
                self._next += 1
            # Another worker may have the slot, perhaps for this very request before it died.
            self._known[_identity(self._store.get_or_create(name, request))] = name
        return self._known[identity]


def _identity(request: ActionRequest) -> str:
    return hashes.digest(request.model_dump(include={"key", "item", "arguments"}))
