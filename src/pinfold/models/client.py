"""A run's connections to its models. Every live request goes through here."""

import copy
import threading
from functools import cache, partial
from typing import TYPE_CHECKING

from pinfold.models import pointers
from pinfold.models.messages import History, RequestSetup
from pinfold.models.retries import RetryPolicy
from pinfold.records.recording import Reply
from pinfold.specs import Pointer, RunSettings

if TYPE_CHECKING:
    import httpx2
    from pydantic_ai.models import Model


class ModelClient:
    """Its coroutines must all run on one event loop, which the connections belong to."""

    def __init__(self, settings: RunSettings) -> None:
        self.retries = RetryPolicy(settings)
        self._connected: dict[str, Model] = {}
        self._http_clients: dict[bool, httpx2.AsyncClient] = {}
        self._connecting = threading.Lock()

    def share(self, workers: int) -> "ModelClient":
        """The same connections, with one worker's share of the rate limit."""
        other = copy.copy(self)
        other.retries = self.retries.share(workers)
        return other

    def connect(self, pointer: Pointer, where: str) -> None:
        """Check the key, or load the weights. It blocks, so it comes before the first item."""
        from pinfold.models import providers

        pointers.api_key(pointer, where)
        with self._connecting:
            if (key := pointer.model_dump_json()) not in self._connected:
                self._connected[key] = providers.connect(pointer, where)

    def connected(self, pointer: Pointer) -> "Model":
        return self._connected[pointer.model_dump_json()]

    def http(self, *, use_proxy: bool) -> "httpx2.AsyncClient":
        """A client for relaying the requests of a project's own SDK."""
        import httpx2

        if use_proxy not in self._http_clients:
            limits = httpx2.Limits(max_connections=None)
            self._http_clients[use_proxy] = httpx2.AsyncClient(trust_env=use_proxy, limits=limits)
        return self._http_clients[use_proxy]

    async def send(self, setup: RequestSetup, history: History) -> Reply:
        from pinfold.models import providers

        model = self.connected(setup.pointer)
        return await self.retries.call(partial(providers.request, model, setup, history))


@cache
def client_for(settings: RunSettings) -> ModelClient:
    """Runs with equal settings share a client, so the trials in a process share one rate limit."""
    return ModelClient(settings)
