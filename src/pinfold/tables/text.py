"""Bytes as text, in whichever of the usual encodings they were saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from pinfold.errors import UsageError
from pinfold.tables import limits

_CHUNK = 1 << 20
# UTF-32 comes first, because its mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Nearly any bytes decode as Windows-1252, so it is believed only where the result looks Western.
_NOT_WESTERN = re.compile(
    r"""
      [ÂÃ][^\x00-\x7fÀ-ÿ] | â[€‚] | ðŸ   # accents, punctuation and emoji that are really UTF-8
    | [À-ÿ]{4}                           # Cyrillic, Greek, Hebrew or Arabic words
    | [^\x00-\x7f]{2} [À-ÿ] [^\x00-\x7f]{3}   # Chinese or Korean
    | ƒ.ƒ | ‚[^\x00-\x7f]‚               # Japanese kana
    """,  # noqa: RUF001
    re.VERBOSE,
)


@contextmanager
def decoded(file: IO[bytes], name: str) -> Iterator[TextIO]:
    """The file as text with no byte-order mark, in which every line ends in a line feed."""
    encoding = _encoding(file, name)
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        yield text


def lines(text: TextIO, name: str) -> Iterator[str]:
    """Every line from the start, without ever holding one that is too long."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW + 1), ""), 1):
        if len(line) > limits.MAX_ROW:
            raise UsageError(
                f"{name}:{number}: the line has over {limits.MAX_ROW:,} characters; shorten it"
            )
        # Files that were joined end to end keep their marks, and DOS ends a file with Ctrl-Z.
        if line != "\x1a":
            yield line.removeprefix("\ufeff")


def _encoding(file: IO[bytes], name: str) -> str:
    # The whole file is tried before any is used: its only accent may be on the last line.
    faults = []
    for encoding in _candidates(file.read(4096)):
        line = _first_fault(file, encoding)
        if line is None:
            return encoding
        faults.append(line)
    raise UsageError(
        f"{name}:{max(faults)}: this line holds a NUL, or is not in the UTF-8, UTF-16 or "
        "Windows-1252 that the file seems to use; save the file as plain text in UTF-8"
    )


def _candidates(start: bytes) -> list[str]:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return [encoding]
    # UTF-16 with no mark shows in the zero half of each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(odd - even) > len(start) / 8:
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return ["utf-8", "cp1252"]


def _first_fault(file: IO[bytes], encoding: str) -> int | None:
    """The first line that is not text in this encoding."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        data = file.read(_CHUNK)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
        if "\0" in text:
            return line + text.count("\n", 0, text.index("\0"))
        if encoding == "cp1252" and (foreign := _NOT_WESTERN.search(text)):
            return line + text.count("\n", 0, foreign.start())
        if not data:
            return None
        line += text.count("\n")
