"""Detecting personal data (PII) in text, and matching it across different formatting."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufeff]")
_DASH = re.compile("[\u2010-\u2015\u2212]")
_EMAIL = re.compile(r"[\w.%+-]{1,64}@[a-z0-9-]+(?:\.[a-z0-9-]+)*\.[a-z]{2,}", re.I | re.ASCII)
_PHONE = re.compile(
    r"""(?<![0-9A-Za-z])(?<![0-9][.,-])(?:
        \+[1-9](?:[ ().-]{0,2}\d){7,14}                 # +44 (0)20 7946 0958
      | (?:1[ .-])?\(?\d{3}(?:\)[ ]?|[ .-])\d{3}[ .-]\d{4}  # (415) 555-0132
      | \(?0\d{1,4}\)?[ .-]?\d{3,4}[ .-]?\d{3,4}        # 020 7946 0958
      | 0\d(?:[ .-]\d\d){4}                             # 01 99 00 12 34
    )(?![0-9A-Za-z])""",
    re.VERBOSE,
)
_CARD = re.compile(r"(?<!\d)(?<!\d\.)\d{3,}(?:[ .-]\d{3,})*")
_IBAN = re.compile(r"(?<![A-Z0-9])(?=([A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?))")
_NUMBER = re.compile(r"\d(?:[ ().-]{0,2}\d)*")

_LINE_DIGITS = 9
"""How many last digits identify a phone number, with or without its country code."""


class _Detector(NamedTuple):
    title: str
    find: Callable[[str], Iterable[str]]
    known: Callable[[str, str], bool]


def normalize(text: str) -> str:
    """Normalise look-alike and invisible characters, which would hide PII from a pattern."""
    return _DASH.sub("-", _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)))


def find_leaks(text: str, given: str) -> list[str]:
    """The kinds of PII that are in `text` but not in `given`. Normalise both first."""
    return [
        kind.title
        for kind in _DETECTORS
        if not all(kind.known(detail, given) for detail in set(kind.find(text)))
    ]


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _emails(text: str) -> list[str]:
    return [each.lower().lstrip(".") for each in _EMAIL.findall(text)] if "@" in text else []


def _phones(text: str) -> Iterator[str]:
    for found in map(_digits, _PHONE.findall(text)):
        if len(found) >= _LINE_DIGITS or not found.startswith("0"):
            yield found[-_LINE_DIGITS:]


def _cards(text: str) -> Iterator[str]:
    # Any few adjacent groups may be the number: an expiry date or a code is often beside it.
    for run in _CARD.findall(text):
        groups = re.split(r"\D", run)
        for start in range(len(groups)):
            for number in {"".join(groups[start : start + size]) for size in range(1, 6)}:
                if 13 <= len(number) <= 19 and number[0] in "23456" and _luhn(number):
                    yield number


def _luhn(number: str) -> bool:
    weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(number)))
    return sum(sum(divmod(each, 10)) for each in weighted) % 10 == 0


def _ibans(text: str) -> Iterator[str]:
    for found in _IBAN.findall(text):
        groups = found.split()
        # The pattern may have taken in a word in capitals that follows.
        for account in ("".join(groups[:size]) for size in range(1, len(groups) + 1)):
            number = "".join(str(int(each, 36)) for each in account[4:] + account[:4])
            if len(account) >= 15 and int(number) % 97 == 1:
                yield account
                break


def _among_numbers(digits: str, given: str) -> bool:
    return any(digits in _digits(number) for number in _NUMBER.findall(given))


_DETECTORS = (
    _Detector("an email address", _emails, lambda email, given: email in _emails(given)),
    _Detector("a phone number", _phones, _among_numbers),
    _Detector("a card number", _cards, _among_numbers),
    _Detector("an IBAN", _ibans, lambda iban, given: iban in given.upper().replace(" ", "")),
)
