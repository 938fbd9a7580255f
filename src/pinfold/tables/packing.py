"""Compressed files, unpacked within bounds."""

import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pinfold.errors import UsageError
from pinfold.tables import limits


@contextmanager
def unpacked(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """The file's content, gzipped or not, in a form that can be read more than once."""
    # The first bytes decide: browsers unpack a download and leave it its ending.
    gzipped = file.read(2) == b"\x1f\x8b"
    packed = size(file)
    if not gzipped:
        yield file
        return
    with tempfile.TemporaryFile() as plain:
        try:
            with gzip.open(file) as source:
                while chunk := source.read(1 << 20):
                    plain.write(chunk)
                    check_expansion(packed, plain.tell(), name)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(
                f"{name}: the gzip data is damaged or cut short; copy or compress the file again"
            ) from error
        plain.seek(0)
        yield plain


def check_expansion(packed: int, expanded: int, name: str) -> None:
    if expanded > max(limits.FREE_EXPANSION, packed * limits.MAX_EXPANSION):
        raise UsageError(
            f"{name}: unpacks to over {limits.MAX_EXPANSION} times its size, as a compression "
            "bomb does; if you trust it, save it as uncompressed CSV or JSON Lines"
        )


def size(file: IO[bytes]) -> int:
    """The file's length in bytes. Leaves it at its start."""
    length = file.seek(0, io.SEEK_END)
    file.seek(0)
    return length
