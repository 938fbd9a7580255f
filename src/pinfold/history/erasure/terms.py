"""Finding an erased item's values in text that does not belong to that item."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pinfold.records.erasures import ERASED

_WORD = re.compile(r"[^\W_]+")
_SHORTEST_TERM = 4
_SHORTEST_NUMBER = 6


def values_in(value: Any, *, keys: bool = False) -> Iterator[str]:
    """The strings and numbers in a JSON value, as text."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        yield from (text for each in inner for text in values_in(each, keys=keys))
        yield from value if keys and isinstance(value, dict) else ()
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def words_in(value: Any, *, keys: bool = False) -> set[str]:
    return {word for text in values_in(value, keys=keys) for word in _WORD.findall(text.casefold())}


def is_searchable(text: str) -> bool:
    """Whether finding it means anything. "1" and "DE" are everywhere."""
    is_number = not any(map(str.isalpha, text))
    return len(text) >= (_SHORTEST_NUMBER if is_number else _SHORTEST_TERM)


def is_distinctive(text: str) -> bool:
    """As opposed to a label such as `billing`, which every prompt may have."""
    return is_searchable(text) and not re.fullmatch("[a-z_]+", text)


def is_identifying(text: str) -> bool:
    """As opposed to one word, a number or a date, which may well be about somebody else."""
    return any(map(str.isalpha, text)) and not text.isalpha()


class Terms:
    """Texts to look for as whole words, in any case. Their number does not slow the search."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._by_word = defaultdict[str, list[str]](list)
        for text in sorted(texts, key=len, reverse=True):
            if words := words_in(text):
                self._by_word[max(sorted(words), key=len)].append(text)

    def found_in(self, value: Any) -> bool:
        texts = values_in(value, keys=True) if self._by_word else ()
        return any(each.search(text) for text in texts for each in self._candidates(text))

    def replace_in(self, text: str) -> str:
        for pattern in self._candidates(text):
            text = pattern.sub(ERASED, text)
        return text

    def _candidates(self, text: str) -> list[re.Pattern[str]]:
        found = (term for word in words_in(text) for term in self._by_word.get(word, ()))
        present = sorted((t for t in found if t.casefold() in text.casefold()), key=len)
        return [re.compile(rf"(?<![^\W_]){re.escape(t)}(?![^\W_])", re.I) for t in present[::-1]]
