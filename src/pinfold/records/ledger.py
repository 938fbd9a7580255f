"""The stored requests of actions, and the entries of their ledger."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from pinfold import hashes
from pinfold.records.encoding import Record
from pinfold.records.runs import Process

State = Literal["intended", "done", "released", "undoing", "undone"]


def requests_prefix(run_id: str) -> str:
    return f"runs/{run_id}/actions/"


def ledger_prefix(action: str, key: str) -> str:
    return f"ledger/{action}/{hashes.digest(key)}/"


class ActionRequest(Record):
    """What a run asked of an action. It lies with the run, so erasing the run erases it."""

    action: str
    reference: str
    key: str
    item: str
    arguments: dict[str, JsonValue]
    mapped: bool
    """The one argument is a whole item."""
    reversible: bool
    files: Annotated[list[str], Field(exclude_if=lambda hashes: not hashes)] = []
    """The hashes of the files that the item refers to."""


class LedgerEntry(Record):
    """One change in the state of a business key. The key's entries are numbered from 1."""

    state: State
    run_id: str
    request: str
    """The store key of the request that the effect answers."""
    receipt: JsonValue = None
    at: datetime
    began: datetime
    """When the effect was first intended, which is the order that `undo` reverses."""
    by: Process | None
    """Who is working on an `intended` or `undoing` entry. None once they have given up."""
    during: tuple[str, int] | None
    """The run and attempt that they work for."""
    journal: str | None = None
    """Only commit 2816551 wrote it, and it is kept so that an entry encodes as it was."""
    writer: str
