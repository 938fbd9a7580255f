"""What Pinfold needs of a provider's batch API."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import httpx2

from pinfold.models import errors, pointers, wire_formats
from pinfold.records.batches import Api, Destination, Result
from pinfold.records.encoding import dumps
from pinfold.specs import Pointer

PATHS: dict[Api, str] = {
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "/v1/messages",
}
"""Each follows the provider's base URL."""
PROVIDERS = ("openai", "openai-chat", "openai-responses", "anthropic")
_READ_RETRIES = 2
_TIMEOUT = httpx2.Timeout(600, connect=10)


class Progress(NamedTuple):
    ended: bool
    unfinished: int | None = None
    """How many requests are left, where the provider tells."""
    cancelling: bool = False
    failure: str | None = None
    """Why the batch as a whole was not run."""
    queue_full: bool = False


class Search(NamedTuple):
    """What a provider shows of a batch whose creation was not confirmed."""

    found: str | None = None
    maybe: tuple[str, ...] = ()
    """Batches that may be it. That will be known when they end."""


def api_of(url: httpx2.URL) -> Api | None:
    return next((api for api, path in PATHS.items() if url.path.endswith(path)), None)


def result_of(status: int | None, body: Any, text: str | None = None) -> Result:
    """`text` is the body as it is to be stored, where plain JSON would lose something."""
    if status != 200:
        return Result(kind="failed", status=status, response=dumps(body))
    if error := wire_formats.reported_error(body):
        return Result(kind="failed", response=dumps(error))
    return Result(kind="answered", response=text or dumps(body))


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """At line feeds alone, since JSON may hold Unicode's other line breaks unescaped."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from filter(bytes.strip, whole)
    if rest.strip():
        yield rest


class BatchApi(ABC):
    """Its methods raise `ProviderError`. Nothing that creates something is ever retried."""

    max_requests: int
    max_bytes: int
    head = separator = tail = b""
    """What a batch's file has before, between and after its entries."""

    def __init__(self, sdk: Any, client: Any, pointer: Pointer, to: Destination) -> None:
        self.to, self._sdk, self._url = to, sdk, pointers.endpoint(pointer)
        key = pointers.api_key(pointer, f"the model pointer {to.pointer}")
        extra: Any = pointer.settings.get("extra_headers") or {}
        self._reader = client(
            # With no key at all, the SDK would send the one in its usual variable.
            api_key=key or ("none" if pointer.base_url else None),
            base_url=self._url,
            default_headers=extra | dict(to.headers),
            default_query=pointer.settings.get("extra_query"),
            max_retries=_READ_RETRIES,
            timeout=_TIMEOUT,
        )
        self._writer = self._reader.with_options(max_retries=0)

    def close(self) -> None:
        self._reader.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        name = f"the batch API for {self.to.model}"
        try:
            yield
        except self._sdk.APIStatusError as error:
            headers = dict(error.response.headers)
            raise errors.classify(name, error.status_code, error.body, headers) from None
        except (self._sdk.APIConnectionError, httpx2.RequestError) as error:
            unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise errors.connection_failed(
                name, self._url, connected=not unsent, timed_out=False
            ) from None
        except (AttributeError, LookupError, TypeError, ValueError):  # Such as a proxy's page.
            raise errors.TransientError(f"{name} gave a reply that cannot be read") from None

    def ask_live(self, body: dict[str, Any]) -> Result:
        with self._errors():
            try:
                response = self._writer.post(PATHS[self.to.api], cast_to=httpx2.Response, body=body)
            except self._sdk.APIStatusError as error:
                return result_of(error.status_code, error.body)
            return result_of(200, response.json(), response.text)

    @abstractmethod
    def entry(self, custom_id: str, body: dict[str, Any]) -> bytes:
        """One request, as a batch's file has it."""

    def upload(self, file: Path, token: str) -> str | None:
        """Whatever must come before `create`, and costs nothing."""
        return None

    @abstractmethod
    def create(self, file: Path, uploaded: str | None, token: str) -> str:
        """Returns the batch's id."""

    @abstractmethod
    def search(self, token: str, requests: int, since: datetime, others: set[str]) -> Search:
        """Look among those made after `since`, less the `others`. Custom ids end in `token`."""

    @abstractmethod
    def progress(self, batch_id: str) -> Progress: ...

    @abstractmethod
    def results(self, batch_id: str) -> Iterator[tuple[str, Result]]:
        """By custom id, in any order."""

    @abstractmethod
    def cancel(self, batch_id: str) -> None: ...

    @abstractmethod
    def delete(self, batch_id: str | None, token: str) -> None:
        """Delete its requests and results. With no id, whatever was uploaded for it."""
