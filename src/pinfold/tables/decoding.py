"""Decoding a file as text. charset-normalizer names the encoding, unless the user has."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from typing import IO, TextIO

import charset_normalizer

from pinfold.errors import UsageError
from pinfold.tables import limits

_BLOCK = 4096
# The longest start of a block that splits no character of UTF-8, UTF-16 or UTF-32.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(.{4})*(?<![\xd8-\xdb])(?<![\xd8-\xdb].)(?![\x80-\xbf])")
# Nearly any bytes are valid Windows-1252, and the library scores "päällä" as it does garbled text.
_MOJIBAKE = re.compile(
    r"""
      [ÂÃ][^\x00-\x7fÀ-ÿ] | â[€‚] | ðŸ | ï»¿   # UTF-8
    | [À-ÿ]{4}                                 # Cyrillic, Greek, Hebrew or Arabic
    | [^\x00-\x7f]{2} [À-ÿ] [^\x00-\x7f]{3}    # Chinese or Korean
    | ƒ.ƒ | ‚[^\x00-\x7f]‚                     # Japanese kana
    """,  # noqa: RUF001
    re.VERBOSE,
)


def open_text(file: IO[bytes], name: str, encoding: str | None = None) -> TextIO:
    """The file as text, with no byte-order mark, and a line feed for every line end."""
    detected, guessed = _detect(_sample(file)), encoding is None
    # A byte-order mark is certain, so it outranks the setting.
    if encoding is None or detected in ("utf_8_sig", "utf_16", "utf_32"):
        encoding = detected
    # The whole file is checked before any row is used: its only bad byte may be on the last line.
    if line := _first_bad_line(file, encoding, guessed=guessed):
        raise UsageError(
            f"{name}:{line}: this line holds a NUL, or does not look like "
            f"{codecs.lookup(encoding).name} text; save the file as plain text in UTF-8 or, "
            'for a table or an index source, set "encoding"'
        )
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def lines(text: TextIO, name: str) -> Iterator[str]:
    """Every line from the start. One that is too long is an error, and is never read whole."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW + 1), ""), 1):
        if len(line) > limits.MAX_ROW:
            raise UsageError(
                f"{name}:{number}: the line has over {limits.MAX_ROW:,} characters; shorten it"
            )
        # Concatenated files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        if line != "\x1a":
            yield line.removeprefix("\ufeff")


def _sample(file: IO[bytes]) -> bytes:
    """The first two blocks from where the file stops being plain ASCII."""
    blocks = iter(lambda: file.read(_BLOCK), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    sample += file.read(_BLOCK + 1)
    whole = len(sample) > 2 * _BLOCK and _WHOLE_CHARACTERS.match(sample)
    return whole[0] if whole else sample


def _detect(sample: bytes) -> str:
    # The library's own ranking reads a short "Café" as UTF-16, and "£5" in UTF-8 as Windows-1252.
    # So UTF-16 needs a byte-order mark or its zero bytes, and the shortest reading wins.
    wide = sample.count(0) > len(sample) / 8
    usual = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if wide else ["utf_8", "cp1252"])]
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=usual, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: len(str(match).encode()), default=None)
    if match is None:
        return "utf_8"
    return "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding


def _first_bad_line(file: IO[bytes], encoding: str, *, guessed: bool) -> int | None:
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        data = file.read(1 << 20)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
        except UnicodeError:  # "utf-16" was named, and there is no byte-order mark.
            return line
        if "\0" in text:
            return line + text.count("\n", 0, text.index("\0"))
        if guessed and encoding == "cp1252" and (garbled := _MOJIBAKE.search(text)):
            return line + text.count("\n", 0, garbled.start())
        if not data:
            return None
        line += text.count("\n")
