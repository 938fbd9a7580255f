"""How deep a value may be nested for its record to be read again."""

MAX_DEPTH = 190
"""Pydantic parses 200 levels of JSON, and a record takes a few of them."""


def too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return any(levels == 0 or too_deep(each, levels - 1) for each in inner)
