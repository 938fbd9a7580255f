"""A divergence: the first place where a replay does not do what the run did."""

import difflib
import json

from pydantic import JsonValue

from pinfold.errors import PinfoldError
from pinfold.records.encoding import Part


class Divergence(Part):
    step: str | None = None
    item: str | None = None
    reason: str
    difference: str = ""
    refused_connection: bool = False


class Diverged(PinfoldError):
    def __init__(self, divergence: Divergence) -> None:
        super().__init__(divergence.reason)
        self.divergence = divergence

    def __reduce__(self) -> tuple[object, ...]:
        return Diverged, (self.divergence,)


def difference(recorded: JsonValue, replayed: JsonValue) -> str:
    """A unified diff of two JSON values."""

    def lines(value: JsonValue) -> list[str]:
        text = "" if value is None else json.dumps(value, indent=1, ensure_ascii=False)
        return text.replace("\\n", "\n").splitlines()

    old, new = lines(recorded), lines(replayed)
    return "\n".join(difflib.unified_diff(old, new, "recorded", "replayed", lineterm=""))
