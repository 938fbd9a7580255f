"""What the plan of a run has on record, where that run restates the items of another."""

from pinfold.records.encoding import Part

REHEARSAL = "restate-"
"""Begins the `parent` of a trial in which `restate` got new answers before it undid anything."""


class Restatement(Part):
    run_id: str
    """The run whose items it brings in line with the channel's bundle."""
    lenders: list[str] = []
    """Further runs whose calls it reuses. Where two have a call, the first counts."""
    after_actions: list[str] = []
    """The steps whose tools are called again, since they may read what an action wrote."""
    unaffected: int = 0
    """How many more items that run had. They count in a policy's `max_not_accepted`."""
