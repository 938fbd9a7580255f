"""The terms that a text is found by, in any language.

Stored indexes hold these terms, so a change here needs a new index format.
"""

import functools
import re
import unicodedata
from itertools import pairwise

# Marks that people leave out as they type: accents, Hebrew and Arabic vowels, emoji variants.
_OPTIONAL = re.compile("[\u0300-\u036f\u05b0-\u05bc\u064b-\u0652\ufe00-\ufe0f]")
# Scripts whose words spaces do not set apart.
_UNSPACED = re.compile(
    "(["
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3040-\u30ff\uac00-\ud7a3"  # Kana, Hangul
    "\u3400-\u9fff\U00020000-\U0003ffff"  # Han
    "]+)"
)


def terms(text: str) -> list[str]:
    """Words without case or accents. Where words run together: each character, and each pair."""
    if text.isascii():
        return re.findall("[a-z0-9]+", text.lower())
    plain = _OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold())
    spaced = "".join(map(_letter_or_space, unicodedata.normalize("NFC", plain)))
    pieces = _UNSPACED.split(spaced)
    found = " ".join(pieces[::2]).split()
    for run in pieces[1::2]:
        found += [*run, *map("".join, pairwise(run))]
    return found


@functools.cache
def _letter_or_space(character: str) -> str:
    # Not \w, which leaves out marks and so breaks a Hindi or Tamil word at every vowel.
    return character if unicodedata.category(character)[0] in "LMN" else " "
