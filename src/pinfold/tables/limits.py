"""Size limits for tables, far above real use, so that a broken or hostile file does no harm."""

import io
from typing import IO

from pinfold.errors import UsageError

MAX_ROW = 16_000_000
"""The most characters in a row, and so in a cell."""
MAX_DEPTH = 64
"""The deepest nesting of lists and objects."""
HEADER_ROWS = 50
"""How many non-empty rows are searched for the header."""
MAX_EXPANSION = 200
"""How many times its own size a compressed file may unpack to, once past `FREE_EXPANSION`."""
FREE_EXPANSION = 100_000_000
"""The bytes that any file may unpack to."""


def check_expansion(packed: int, expanded: int, name: str) -> None:
    if expanded > max(FREE_EXPANSION, packed * MAX_EXPANSION):
        raise UsageError(
            f"{name}: unpacks to over {MAX_EXPANSION} times its size, as a compression "
            "bomb does; if you trust it, save it as uncompressed CSV or JSON Lines"
        )


def file_size(file: IO[bytes]) -> int:
    """The file's length in bytes. Leaves it at its start."""
    length = file.seek(0, io.SEEK_END)
    file.seek(0)
    return length
