"""Naming a file's media type. `mimetypes` would answer differently from machine to machine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from pinfold.documents.errors import UnreadableDocument

PDF = "application/pdf"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
HTML = "text/html"
MARKDOWN = "text/markdown"
PLAIN = "text/plain"
UNKNOWN = "application/octet-stream"

_SIGNATURES = {
    PDF: rb"%PDF-\d",
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
_ENDINGS = {
    ".pdf": PDF,
    ".docx": DOCX,
    ".html": HTML,
    ".htm": HTML,
    ".md": MARKDOWN,
    ".markdown": MARKDOWN,
    ".txt": PLAIN,
}


def media_type(path: Path, name: str) -> str:
    """From the first bytes of a PDF or an image, and otherwise from the ending of `name`."""
    with opened(path, name) as file:
        return by_content(file.read(16), name)


def by_content(start: bytes, name: str) -> str:
    return by_signature(start) or by_ending(name)


def by_signature(start: bytes) -> str | None:
    found = (kind for kind, first in _SIGNATURES.items() if re.match(first, start, re.DOTALL))
    return next(found, None)


def by_ending(name: str) -> str:
    return _ENDINGS.get(PurePosixPath(name).suffix.lower(), UNKNOWN)


@contextmanager
def opened(path: Path, name: str) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():  # Opening a pipe would wait for a writer.
            raise UnreadableDocument(f"{name}: no such file; check the path")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UnreadableDocument(
            f"{name}: cannot be read ({error.strerror}); check the path"
        ) from error
