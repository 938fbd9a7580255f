"""An input file inside a request's body: stored by its hash, and put back to be sent."""

import base64
import binascii
from collections.abc import Callable, Collection
from typing import Any

from pinfold import hashes
from pinfold.secrets import map_strings

_DATA_URL = ";base64,"
_MIN_CHARACTERS = 80


def _mark(sha256: str) -> str:
    return f"<file sha256:{sha256}>"


def take_out(body: Any, known: Collection[str]) -> tuple[Any, list[str]]:
    """The body without the `known` files' bytes, and the hashes of those that it had."""
    found: dict[str, None] = {}

    def replaced(text: str) -> str:
        start, kind, digits = text.rpartition(_DATA_URL)
        if len(digits) < _MIN_CHARACTERS:
            return text
        try:
            sha256 = hashes.sha256(base64.b64decode(digits, validate=True))
        except (binascii.Error, ValueError):
            return text
        if sha256 not in known:
            return text
        found[sha256] = None
        return start + kind + _mark(sha256)

    return map_strings(body, replaced) if known else body, list(found)


def put_back(body: Any, files: Collection[str], read: Callable[[str], bytes]) -> Any:
    contents = {_mark(each): base64.b64encode(read(each)).decode() for each in files}

    def restored(text: str) -> str:
        start, kind, mark = text.rpartition(_DATA_URL)
        return start + kind + contents.get(mark, mark)

    return map_strings(body, restored) if files else body
