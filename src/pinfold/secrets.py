"""Redacting API keys and other secrets from everything that is stored or shown."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from pinfold import credentials, yaml_reader
from pinfold.log import logger
from pinfold.specs import Pointer, SecretVariables

DECLARATION = "artifacts/secrets.yaml"

_SECRET_NAME = re.compile(
    r"((API_?|ACCESS_|PRIVATE_|SECRET_)KEY|SECRET|TOKEN(_BEDROCK)?|PASS(WORD|WD|PHRASE)"
    r"|(_|DB|PG|SSH)PASS|_PWD?|AUTH_STRING)$",
    re.I,
)
_PERHAPS_SECRET_NAME = re.compile(
    r"(^|_)(KEY|SECRET|TOKEN|PASS(WORD|WD)?|CREDENTIALS?)(?!_(ID|PATH|FILE|DIR)$)(_|$)", re.I
)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-][\w+/=.-]*")
"""STRIPE_KEY and SORT_KEY are told apart by their values."""
_MIN_LENGTH = 12
"""A shorter value may be a placeholder such as "none", which also occurs in ordinary text."""
_MIN_PASSWORD_LENGTH = 8
"""For a password that is not just letters, or just digits."""
_MIN_DECLARED_LENGTH = 6
_PASSWORD_NAME = re.compile(r"(PASS(WORD|WD|PHRASE)?|_PWD?)$", re.I)
_WHOLE_URL = re.compile(r"[\w+.-]+://[^:/@]*:(?!\d+[/?])(\S+)@(?!sha\d+:)[^@\s]+")
"""A variable that is one URL, whose password may hold what a URL ought to escape."""

_declared: set[str] = set()


def declare(root: Path) -> None:
    """Treat the variables that this project or bundle names as secret, in all of this process."""
    if not (root / DECLARATION).is_file():
        return
    names = yaml_reader.load(root / DECLARATION, DECLARATION).validate(SecretVariables).variables
    for name in set(names) - _declared:
        if 0 < len(os.environ.get(name, "").strip()) < _MIN_DECLARED_LENGTH:
            logger.warning(
                f"{DECLARATION}: the value of {name} is too short to tell from ordinary text, and "
                f"is not redacted; give it {_MIN_DECLARED_LENGTH} characters or more"
            )
    _declared.update(names)


def _escaped_forms(value: str) -> list[str]:
    """The value itself, and as it is escaped in JSON, in a Python repr and in a URL."""
    in_url = [escape(os.fsencode(value), safe="") for escape in (quote, quote_plus)]
    return [value, json.dumps(value)[1:-1], repr(value)[1:-1], *in_url]


def _is_distinctive(name: str, value: str, *, password: bool) -> bool:
    """Whether the value can be replaced wherever it occurs, with no harm to ordinary text."""
    if name in _declared:
        return len(value) >= _MIN_DECLARED_LENGTH
    mixed = password and not re.fullmatch(r"[A-Za-z_-]+|[\d.]+", value)
    return len(value) >= (_MIN_PASSWORD_LENGTH if mixed else _MIN_LENGTH)


def _passwords_in(value: str) -> list[str]:
    """Those of a URL or a connection string, as they are written and as a driver quotes them."""
    written = [each.value for each in credentials.find(value)]
    if url := _WHOLE_URL.fullmatch(value):
        written.append(url[1])
    return [form for each in written for form in (each, unquote(each))]


class Secrets:
    """`values` are secret as a whole. Of `urls`, only the credentials inside are."""

    def __init__(self, values: Mapping[str, str], urls: Mapping[str, str] | None = None) -> None:
        whole = [(name, value.strip()) for name, value in values.items()]
        inside = [
            (name, password)
            for name, value in {**(urls or {}), **values}.items()
            for password in _passwords_in(value.strip())
        ]
        known = [
            *(p for p in whole if _is_distinctive(*p, password=bool(_PASSWORD_NAME.search(p[0])))),
            *(
                (name, value)
                for name, value in inside
                if _is_distinctive("", value, password=True)
                and not credentials.is_placeholder(value)
            ),
        ]
        self._names = {
            spelling: name
            for name, value in sorted(known, key=lambda pair: (-len(pair[1]), pair in whole))
            for spelling in _escaped_forms(value)
        }
        # In its own place in a URL, even a password like "password" is known to be one.
        self._logins = {f":{value}@": f":{credentials.REDACTED}@" for _, value in inside}

    @classmethod
    def from_env(cls, pointers: Iterable[Pointer] = ()) -> "Secrets":
        """The variables that the project or its pointers name, or that are named like a secret."""
        named = {pointer.api_key_env for pointer in pointers} | _declared
        values = {
            name: value
            for name, value in os.environ.items()
            if name in named
            or (_SECRET_NAME.search(name) and not (value.startswith("/") and os.path.isdir(value)))  # noqa: PTH112
            or (_PERHAPS_SECRET_NAME.search(name) and _LOOKS_RANDOM.fullmatch(value))
        }
        return cls(values, os.environ)

    def found_in(self, text: str) -> str | None:
        found = self.locate(text)
        return found[0] if found else None

    def locate(self, text: str) -> tuple[str, int] | None:
        """The name of a variable whose value is in the text, and where."""
        found = (pair for pair in self._names.items() if pair[0] in text)
        return next(((name, text.index(value)) for value, name in found), None)

    def hide_variables(self, text: str) -> str:
        """Only the values of secret variables. What else looks like a credential stays."""
        for value, name in self._names.items():
            text = text.replace(value, f"[{name}]")
        return text

    def scrub(self, text: str) -> str:
        text = self.hide_variables(text)
        for login, redacted in self._logins.items():
            text = text.replace(login, redacted)
        return credentials.redact(text)

    def clean(self, value: Any) -> Any:
        """Redact secrets in a JSON value, and replace lone surrogates, which UTF-8 cannot hold."""
        return map_strings(value, lambda text: self.scrub(text.encode(errors="replace").decode()))

    def equivalent(self, one: Any, other: Any) -> bool:
        """Whether two JSON values differ at most in how their secrets were redacted.

        An earlier Pinfold redacted less, and another machine has other variables.
        """

        def plain(value: Any) -> Any:
            return map_strings(self.clean(value), credentials.redact_marks)

        return bool(one == other or plain(one) == plain(other))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each string changed. Keys that become equal are numbered, not lost."""
    match value:
        case str():
            return change(value)
        case dict():
            changed, repeats = {}, 1
            for key, each in value.items():
                if (name := map_strings(key, change)) in changed:
                    name = f"{name} ({(repeats := repeats + 1)})"
                changed[name] = map_strings(each, change)
            return changed
        case list():
            return [map_strings(each, change) for each in value]
    return value
