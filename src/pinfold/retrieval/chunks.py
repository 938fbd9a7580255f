"""Splitting a long text into chunks."""

import re
from collections.abc import Iterator

from pinfold.specs import Chunking

# Each matches the empty place where such a unit ends.
_PARAGRAPH = re.compile(r"(?<=\S)(?=[^\S\n]*\n[^\S\n]*\n)")
_SENTENCE = re.compile(
    r"(?:(?<=[.!?…।؟])|(?<=[.!?][\"')”]))(?=\s)"
    r"|(?<=[\u3002\uff01\uff1f])"  # Chinese and Japanese put no space after a full stop.
)
_LINE = re.compile(r"(?<=\S)(?=[^\S\n]*\n)")
_WORD = re.compile(r"(?<=\S)(?=\s)")
_LOOKAHEAD = 16
_VISIBLE = re.compile(r"\S")


def spans(text: str, chunking: Chunking) -> Iterator[tuple[int, int]]:
    """The start and end of each chunk. Only white space falls between them."""
    stop = len(text.rstrip())
    start = unseen = _skip_space(text, 0)
    while unseen < stop:
        end = stop if stop - start <= chunking.size else _cut(text, start, unseen, chunking.size)
        yield start, end
        unseen = _skip_space(text, end)
        # The overlap must move on from this chunk, and leave the next one room for something new.
        earliest = max(end - chunking.overlap, start + 1, unseen - chunking.size // 2)
        edge = _SENTENCE.search(text, earliest, end) or _WORD.search(text, earliest, end)
        start = _skip_space(text, edge.start()) if edge else unseen


def _cut(text: str, start: int, unseen: int, size: int) -> int:
    """Where a chunk ends: after the last paragraph that fits, or else sentence, line or word."""
    limit = start + size
    # A cut in the first quarter would part a heading from the text below it.
    roomy = max(unseen + 1, start + size // 4)
    for unit, first in (_PARAGRAPH, roomy), (_SENTENCE, roomy), (_LINE, roomy), (_WORD, unseen + 1):
        ends = [match.start() for match in unit.finditer(text, first, limit + _LOOKAHEAD)]
        if fitting := [end for end in ends if end <= limit]:
            return fitting[-1]
    return limit


def _skip_space(text: str, position: int) -> int:
    match = _VISIBLE.search(text, position)
    return match.start() if match else len(text)
