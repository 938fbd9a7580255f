"""Redacting API keys and other secrets from everything that is stored or shown."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from pinfold.specs import Pointer

_SECRET_NAME = re.compile(
    r"((API_?|ACCESS_|PRIVATE_|SECRET_)KEY|SECRET|TOKEN(_BEDROCK)?|PASSWORD|AUTH_STRING)$", re.I
)
_PERHAPS_SECRET_NAME = re.compile(
    r"(^|_)(KEY|SECRET|TOKEN|PASSWORD)(?!_(ID|PATH|FILE|DIR)$)(_|$)", re.I
)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-][\w+/=.-]*")
"""STRIPE_KEY and SORT_KEY are told apart by their values."""
_MIN_LENGTH = 12
"""A shorter value is a placeholder such as "none", which also occurs in ordinary text."""


def _escaped_forms(value: str) -> list[str]:
    """The value itself, and as it is escaped in JSON, in a Python repr and in a URL."""
    return [value, json.dumps(value)[1:-1], repr(value)[1:-1], quote(os.fsencode(value), safe="")]


class Secrets:
    def __init__(self, values: Mapping[str, str]) -> None:
        self._names = {
            spelling: name
            for name, value in sorted(values.items(), key=lambda pair: -len(pair[1]))
            if len(value.strip()) >= _MIN_LENGTH
            for spelling in _escaped_forms(value.strip())
        }

    @classmethod
    def from_env(cls, pointers: Iterable[Pointer] = ()) -> "Secrets":
        """The environment variables that the pointers name, or that are named like a secret."""
        named = {pointer.api_key_env for pointer in pointers}
        return cls(
            {
                name: value
                for name, value in os.environ.items()
                if name in named
                or _SECRET_NAME.search(name)
                or (_PERHAPS_SECRET_NAME.search(name) and _LOOKS_RANDOM.fullmatch(value))
            }
        )

    def found_in(self, text: str) -> str | None:
        return next((name for value, name in self._names.items() if value in text), None)

    def scrub(self, text: str) -> str:
        for value, name in self._names.items():
            text = text.replace(value, f"[{name}]")
        return text

    def clean(self, value: Any) -> Any:
        """Redact secrets in a JSON value, and replace lone surrogates, which UTF-8 cannot hold."""
        match value:
            case str():
                return self.scrub(value.encode(errors="replace").decode())
            case dict():
                return {self.clean(key): self.clean(each) for key, each in value.items()}
            case list():
                return [self.clean(each) for each in value]
        return value
