"""The log from which incremental runs learn which items are finished."""

from datetime import datetime

from pinfold.records.encoding import Record


class Delivery(Record):
    """An attempt's results have reached their destination."""

    run_id: str
    attempt: int
    channel: str | None
    as_of: datetime
    """That of its input, or for a run that is reused, of the input that it now stands for."""


class Undo(Record):
    """A run's actions are being reversed, so what it did no longer counts as done."""

    run_id: str
    at: datetime
    items: list[str]
    """Digests of the ids that it acted for. A later run may have relied on those actions."""
