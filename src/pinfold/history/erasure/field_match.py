"""`FIELD=VALUE`, and which rows of an input it matches."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pinfold.errors import UsageError
from pinfold.records.encoding import dumps
from pinfold.tables.rows import column_name

InputLine = dict[str, Any]


@dataclass(frozen=True)
class FieldMatch:
    field: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        field, _, value = text.partition("=")
        if not (field.strip() and value.strip()):
            raise UsageError("--where takes FIELD=VALUE with neither empty, as in customer_id=C-17")
        return cls(field.strip(), _as_text(value))

    def values(self, row: InputLine) -> list[str]:
        """What the row has in the field. There are several in a list, and none without it."""
        name = column_name(self.field)
        found = _at(row["fields"], name)
        return list(map(_as_text, [row["id"], *found] if name == "id" else found))

    def matches(self, row: InputLine) -> bool:
        return self.value in self.values(row)


def _at(value: Any, path: str) -> Iterator[Any]:
    """Names match as a table's headers do, and a dot leads into an object."""
    if isinstance(value, list):
        yield from (found for each in value for found in _at(each, path))
    elif not path:
        yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if (name := column_name(key)) == path or path.startswith(f"{name}."):
                yield from _at(inner, path[len(name) + 1 :])


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # A gap turns a column of ids into floats.
        value = int(value)
    return unicodedata.normalize("NFC", value).strip() if isinstance(value, str) else dumps(value)
