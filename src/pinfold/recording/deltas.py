"""An SDK or framework sends its whole conversation each time. Only what is new is stored."""

from typing import Any, NamedTuple

from pydantic import JsonValue

_TURNS = ("messages", "input")


class _Request(NamedTuple):
    key: str
    turns: list[Any]
    fields: dict[str, Any]


class DeltaEncoder:
    """Shortens one item's model requests for storage. They are still matched in full."""

    def __init__(self) -> None:
        self._earlier: list[_Request] = []

    def encode(self, key: str, request: Any) -> JsonValue:
        whole: JsonValue = request
        fields = request.get("body", request) if isinstance(request, dict) else None
        if not isinstance(fields, dict) or "after" in fields:
            return whole
        name = next((each for each in _TURNS if isinstance(fields.get(each), list)), None)
        if name is None:
            return whole
        turns = fields[name]
        begun = (each for each in reversed(self._earlier) if _extends(turns, each.turns))
        before = next(begun, None)
        self._earlier.append(_Request(key, turns, fields))
        if before is None:
            return whole
        changed = {k: value for k, value in fields.items() if before.fields.get(k) != value}
        dropped = dict.fromkeys(sorted(before.fields.keys() - fields.keys()))
        return {"after": before.key, **changed, **dropped, name: turns[len(before.turns) :]}


def _extends(turns: list[Any], start: list[Any]) -> bool:
    return 0 < len(start) < len(turns) and turns[: len(start)] == start
