"""`db:VARIABLE/NAME`: a table, named without its database's URL, which is never stored."""

import re
from dataclasses import dataclass
from typing import Self

from pinfold import credentials
from pinfold.errors import UsageError

PREFIX = "db:"
NO_CHANNEL = "local"
"""What `{channel}` stands for in a run of the working tree or of a commit."""

_ADDRESS = re.compile(r"db:([A-Za-z_]\w*)/([^\0]+)", re.ASCII)


def is_table(place: str | None) -> bool:
    return bool(place and place.startswith(PREFIX))


def fill_channel(place: str, channel: str | None) -> str:
    return place.replace("{channel}", channel or NO_CHANNEL) if is_table(place) else place


@dataclass(frozen=True)
class TableAddress:
    variable: str
    """The environment variable that holds a SQLAlchemy URL."""
    name: str
    """`TABLE`, `SCHEMA.TABLE`, or the path of a `.sql` file in the bundle."""

    @classmethod
    def parse(cls, place: str) -> Self:
        if not (found := _ADDRESS.fullmatch(place)):
            # It is not quoted, since the likeliest mistake is a URL with its password.
            raise UsageError(
                "a table is written db:VARIABLE/TABLE, such as db:WAREHOUSE/tickets; "
                "put the database's URL in that environment variable"
            )
        if hole := re.search(r"\{(?!channel\}|scheduled[:}])[^{}]*\}", place):
            raise UsageError(f"{place}: {hole[0]} is unknown; use {{channel}} or {{scheduled}}")
        return cls(found[1], found[2])

    @property
    def is_query(self) -> bool:
        return self.name.lower().endswith(".sql")

    @property
    def schema(self) -> str | None:
        return self.name.rpartition(".")[0] or None

    @property
    def table(self) -> str:
        return self.name.rpartition(".")[2]

    def check_output(self) -> None:
        if self.is_query:
            raise UsageError(f"{self} is a query; results go to a table: db:{self.variable}/TABLE")

    def __str__(self) -> str:
        return f"{PREFIX}{self.variable}/{self.name}"


def check_place(place: str) -> None:
    """Refuse a database's URL as an input or output, before it is stored or quoted."""
    if is_table(place):
        TableAddress.parse(place)
    elif not place.startswith("s3://") and "://" in place and credentials.find(place):
        raise UsageError(
            "an input or output holds credentials; for a database, put its URL in an environment "
            "variable, and write db:VARIABLE/TABLE"
        )
