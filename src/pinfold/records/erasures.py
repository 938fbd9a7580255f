"""The records of an erasure: that it was done, what it took from each run, and its commit."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from pinfold.records.encoding import Part, Record, Sha256
from pinfold.records.runs import Process, Start

ERASED = "(erased)"
"""Stands where an erased id or reason stood."""


class Erasure(Record):
    """What `gc --where` or `gc --run` did. It holds no value, no item's id, and no hash of one."""

    id: str
    at: datetime
    by: str
    field: str | None
    """The field that chose the items. None where whole runs were deleted."""
    items: int | None
    """None for a run that was too damaged to tell."""
    runs: list[str]
    records: list[str] = []
    """The keys of the evals, experiments and releases that were rewritten."""


class RunErasure(Part):
    """What one erasure took from one run."""

    record: str
    """The key of the `Erasure`."""
    at: datetime
    items: int
    groups: int
    actions: int


class StoredStart(Start):
    """A start record as it is read back, since an erasure may have added to it."""

    erasures: Annotated[list[RunErasure], Field(exclude_if=lambda found: not found)] = []


class RewriteLock(Record):
    by: Process
    runs: list[str]
    writer: str


class RewriteCommit(Record):
    """Once this is stored the erasure is decided, and anyone can finish it with no value given."""

    erasure: Erasure
    writes: dict[str, Sha256]
    """For each key, the staged object that replaces it."""
    deletes: list[str]
