"""An SDK sends a file as base64 inside its request. What is stored has the file's hash instead.

The request's key is taken before this, so it depends on the file's content.
"""

import base64
import re
from collections.abc import Collection
from functools import partial
from typing import Any

from pinfold import hashes
from pinfold.documents import media_types
from pinfold.secrets import map_strings

_DIGIT = "[A-Za-z0-9+/_-]"
_BASE64 = re.compile(rf"(?<!{_DIGIT})(?={_DIGIT}{{16}})(?:{_DIGIT}{{76}}\r?\n)*+{_DIGIT}*+=?=?")
_REFERENCE = re.compile(r"<file sha256:[0-9a-f]{64}, (\d+) bytes(?:, ([\w/]+))?>")
_BYTES_PER_PAGE = 50_000


def by_hash(value: Any, known: Collection[str]) -> Any:
    """Replace a data URL's content, any image or PDF, and a file with one of the `known` hashes."""
    return map_strings(value, partial(_BASE64.sub, partial(_reference, known)))


def _reference(known: Collection[str], found: re.Match[str]) -> str:
    digits = "".join(found[0].split()).rstrip("=")
    if len(digits) % 4 == 1:  # An error message may quote a file up to any character.
        digits = digits[:-1]
    data = base64.urlsafe_b64decode(digits + "==")  # It reads both alphabets.
    sha256, kind = hashes.sha256(data), media_types.by_signature(data)
    if kind or sha256 in known or found.string.endswith(";base64,", 0, found.start()):
        return f"<file sha256:{sha256}, {len(data)} bytes{f', {kind}' if kind else ''}>"
    return found[0]


def pages_in(text: str) -> int:
    """A guess at how many images and pages the files that `by_hash` replaced amount to."""
    return sum(
        1 if kind.startswith("image/") else 1 + int(size) // _BYTES_PER_PAGE
        for size, kind in _REFERENCE.findall(text)
    )
