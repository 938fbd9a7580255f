"""Where a store is, with the options of its DVC remote, and how those reach other processes."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl, urlencode

from pinfold.errors import UsageError, suggest
from pinfold.store.backend import Backend
from pinfold.store.local import LocalBackend

CUSTOMER_KEY = "PINFOLD_SSE_SECRET_KEY"
AS_WORKER = "PINFOLD_AS_WORKER"
"""Set in a process that was given a worker's credentials, which no remote's may then override."""
_INHERITED = "PINFOLD_STORE_OPTIONS"
"""For a child process, which may be a Pinfold that takes only `_FIRST_OPTIONS` in its URL."""
_FIRST_OPTIONS = ("endpointurl", "region", "sse", "sse_kms_key_id", "profile")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _boolean_or_path(text: str) -> bool | str:
    return _boolean(text) if text.lower() in ("true", "false") else text


class Option(NamedTuple):
    decides: Literal["connection", "identity", "objects"]
    parse: Callable[[str], object] = str
    secret_variable: str | None = None
    """A secret goes in no URL. It reaches a child process in this environment variable."""


OPTIONS = {
    "endpointurl": Option("connection"),
    "region": Option("connection"),
    "use_ssl": Option("connection", _boolean),
    "ssl_verify": Option("connection", _boolean_or_path),
    "connect_timeout": Option("connection", int),
    "read_timeout": Option("connection", int),
    "jobs": Option("connection", int),
    "profile": Option("identity"),
    "credentialpath": Option("identity"),
    "configpath": Option("identity"),
    "allow_anonymous_login": Option("identity", _boolean),
    "access_key_id": Option("identity", secret_variable="AWS_ACCESS_KEY_ID"),
    "secret_access_key": Option("identity", secret_variable="AWS_SECRET_ACCESS_KEY"),
    "session_token": Option("identity", secret_variable="AWS_SESSION_TOKEN"),
    "sse": Option("objects"),
    "sse_kms_key_id": Option("objects"),
    "sse_customer_algorithm": Option("objects"),
    "sse_customer_key": Option("objects", secret_variable=CUSTOMER_KEY),
    "acl": Option("objects"),
    "grant_read": Option("objects"),
    "grant_read_acp": Option("objects"),
    "grant_write_acp": Option("objects"),
    "grant_full_control": Option("objects"),
}
"""The options of DVC's S3 remote that the store honours."""

NOTHING_TO_DO = ("verify", "cache_regions", "checksum_jobs", "listobjects", "no_traverse")
"""The store always checks hashes and remembers a region. The rest tune DVC's own work."""

_DEFAULTS = {"use_ssl": True, "allow_anonymous_login": False}
_IN_A_URL = [name for name, option in OPTIONS.items() if not option.secret_variable]


def _parse_options(query: str) -> dict[str, Any]:
    options = {}
    for name, text in parse_qsl(query):
        if name in OPTIONS and (variable := OPTIONS[name].secret_variable):
            raise UsageError(f'PINFOLD_STORE must not hold the secret "{name}"; set {variable}')
        if name not in OPTIONS:
            raise UsageError(f'PINFOLD_STORE takes no option "{name}"; {suggest(name, _IN_A_URL)}')
        try:
            options[name] = OPTIONS[name].parse(text)
        except ValueError:
            wanted = "a whole number" if OPTIONS[name].parse is int else "true or false"
            raise UsageError(f'PINFOLD_STORE: {name} must be {wanted}, not "{text}"') from None
    return options


@dataclass(frozen=True)
class Address:
    """Where a store is. The options are a DVC remote's, may hold keys, and are never stored."""

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, text: str, defaults: Mapping[str, Any]) -> "Address":
        """A URL, which may end in options: `s3://bucket/path?endpointurl=…&region=…`."""
        url, _, query = text.partition("?")
        return cls(url.rstrip("/"), {**defaults, **_parse_options(query)})

    @classmethod
    def from_env(cls, text: str, defaults: Mapping[str, Any]) -> "Address":
        """Like `parse`, with the options that a parent process or an operator has exported."""
        exported = _parse_options(os.environ.get(_INHERITED, ""))
        if key := os.environ.get(CUSTOMER_KEY):
            exported["sse_customer_key"] = key
        return cls.parse(text, {**defaults, **exported})

    @property
    def public_url(self) -> str:
        """The URL for another machine, with every option but the secrets and the profile."""
        return self._url_with([name for name in _IN_A_URL if name != "profile"])

    @property
    def withheld(self) -> str:
        """The variables with which another machine makes up for what `public_url` leaves out."""
        variables = {name: each.secret_variable for name, each in OPTIONS.items()}
        variables["profile"] = "AWS_PROFILE"
        return ", ".join(filter(None, map(variables.get, self.options)))

    def variables(self, env: Mapping[str, str] = os.environ) -> dict[str, str]:
        """What to add to `env`, so that a child process reaches this store from any folder."""
        options = self._options_in(env)
        variables = {
            variable: str(options[name])
            for name, (_, _, variable) in OPTIONS.items()
            if variable and name in options
        }
        if "access_key_id" in options:
            # Keys outrank a profile here. In the child, that holds only for a profile so named.
            variables.setdefault("AWS_SESSION_TOKEN", "")
            if "profile" in options:
                variables["AWS_PROFILE"] = options.pop("profile")
        child = Address(self.url, options)
        return variables | {
            "PINFOLD_STORE": child._url_with(_FIRST_OPTIONS),
            _INHERITED: child._query(_IN_A_URL),
        }

    def backend(self) -> Backend:
        if self.url.startswith("s3://"):
            from pinfold.store.s3 import S3Backend

            self._check_options()
            return S3Backend(self.url, self._options_in(os.environ))
        if "://" in self.url:
            raise UsageError(
                f"{self.url} cannot hold a store; set PINFOLD_STORE to an s3:// URL or a folder"
            )
        return LocalBackend(Path(self.url))

    def _check_options(self) -> None:
        given = {name for name, value in self.options.items() if value is not False}
        if unknown := given.difference(OPTIONS, NOTHING_TO_DO):
            raise UsageError(
                f'a store cannot honour the option "{min(unknown)}" of the DVC remote; unset it, '
                f"or set PINFOLD_STORE to another place than {self.url}"
            )
        if "sse_customer_algorithm" in given and "sse_customer_key" not in given:
            raise UsageError(f"{self.url} needs its sse_customer_key; set {CUSTOMER_KEY}")

    def _options_in(self, env: Mapping[str, str]) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.options.items()
            if name in OPTIONS and not (env.get(AS_WORKER) and OPTIONS[name].decides == "identity")
        }

    def _url_with(self, names: Collection[str]) -> str:
        return f"{self.url}?{query}" if (query := self._query(names)) else self.url

    def _query(self, names: Collection[str]) -> str:
        if not self.url.startswith("s3://"):
            return ""
        # With the algorithm named, a process that lacks the key refuses to write without it.
        implied = {"sse_customer_algorithm": "AES256"} if "sse_customer_key" in self.options else {}
        options = {**_DEFAULTS, **implied, **self.options}
        chosen = {name: options[name] for name in names if options.get(name) != _DEFAULTS.get(name)}
        return urlencode(chosen, safe=":/")


def adopt_store(public_url: str) -> None:
    """On a worker, make this the store, unless `PINFOLD_STORE` names one already.

    If that is the same store by another route, its objects keep their encryption and access.
    """
    os.environ["PINFOLD_STORE"] = os.environ.get("PINFOLD_STORE") or public_url
    own, given = (Address.parse(url, {}) for url in (os.environ["PINFOLD_STORE"], public_url))
    for_objects = {k: v for k, v in given.options.items() if OPTIONS[k].decides == "objects"}
    if own.url == given.url and for_objects:
        inherited = _parse_options(os.environ.get(_INHERITED, ""))
        os.environ[_INHERITED] = urlencode(for_objects | inherited)
