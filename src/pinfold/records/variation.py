"""The changes in a varied bundle that no edit of an artifact could express."""

from pydantic import JsonValue

from pinfold.records.bundles import FROZEN
from pinfold.records.encoding import Record

VARIATION = f"{FROZEN}/variation.json"


class Variation(Record):
    skipped: dict[str, JsonValue] = {}
    """Agents that are not asked, each with the output that stands in for its own, or None."""
    hidden: dict[str, list[str] | None] = {}
    """By index, the documents that are never found. None is all of them."""
    results: dict[str, JsonValue] = {}
    """Tools that are not called, each with the result that stands in."""
    tools: dict[str, str] = {}
    """Tools whose work another function does."""
    unrepaired: dict[str, list[str]] = {}
    """By policy, the rules that still judge, but no longer tell the model what to mend."""
