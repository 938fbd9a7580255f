"""Erasing a run's receipts from the ledger, which outlives the run."""

from collections.abc import Iterable

from pinfold.errors import DamageError
from pinfold.records.encoding import seal
from pinfold.records.ledger import ActionRequest, LedgerEntry, ledger_prefix, requests_prefix
from pinfold.store.objects import Store, in_parallel


def erase(store: Store, doomed: Iterable[str]) -> None:
    """Blank the receipts of the action requests among these keys, before they are deleted.

    An action may return any of its item's text, and only an undo, which needs the run, reads it.
    """

    def erase_one(name: str) -> None:
        try:
            request = store.read(name, ActionRequest)
            prefix = ledger_prefix(request.action, request.key)
        except DamageError:  # Its key is unknown, so every key of the action is looked at.
            prefix = f"ledger/{name.split('/')[3]}/"
        for key in store.keys(prefix):
            entry = store.read(key, LedgerEntry)
            if entry.request == name and entry.receipt is not None:
                store.backend.overwrite(key, seal(entry.model_copy(update={"receipt": None})))

    requests = (key for key in doomed if key.startswith(requests_prefix(key.split("/")[1])))
    in_parallel(erase_one, requests)
