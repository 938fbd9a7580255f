"""A run's client for its models. Every live request goes through here."""

import os
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pinfold.models import pointers, throttle
from pinfold.models.attachments import Attachments
from pinfold.models.messages import History, RequestSetup, Response
from pinfold.models.retries import Clock, ModelCall, ModelState, Route
from pinfold.models.throttle import Pace, RequestSize, UserLimits
from pinfold.records.recording import Reply
from pinfold.specs import Pointer, RunSettings

if TYPE_CHECKING:
    import httpx2
    from pydantic_ai.embeddings import EmbeddingModel
    from pydantic_ai.models import Model

Endpoint = tuple[str, str | None]
"""A host, or a provider's name for its usual host, and the key."""
DOWN_FOR = ", down for "
"""What follows a model's name in `waiting_for` during an outage."""


class Connections:
    """What runs in one process share. Its coroutines must all run on one event loop."""

    can_stream = True

    def __init__(self) -> None:
        self.states = defaultdict[tuple[Endpoint, str], ModelState](ModelState)
        self.limits: dict[Endpoint, UserLimits] = {}
        self._models: dict[str, Model] = {}
        self._embedders: dict[str, EmbeddingModel] = {}
        self._http_clients: dict[bool, httpx2.AsyncClient] = {}
        self._connecting = threading.Lock()

    def connect(self, pointer: Pointer, where: str) -> None:
        """Check the key, or load the weights. It blocks, so it comes before the first item."""
        from pinfold.models.providers import connecting

        pointers.api_key(pointer, where)
        with self._connecting:
            if (key := pointer.model_dump_json()) not in self._models:
                self._models[key] = connecting.connect(pointer, where)

    def model(self, pointer: Pointer) -> "Model":
        return self._models[pointer.model_dump_json()]

    def embedder(self, pointer: Pointer, where: str) -> "EmbeddingModel":
        """Opened at its first use, since a function may compute the name of an index."""
        from pinfold.models.providers import connecting

        if (key := pointer.model_dump_json()) not in self._embedders:
            self._embedders[key] = connecting.connect_embedder(pointer, where)
        return self._embedders[key]

    def http(self, *, use_proxy: bool) -> "httpx2.AsyncClient":
        """A client for relaying the requests of a project's own SDK."""
        import httpx2

        if use_proxy not in self._http_clients:
            limits = httpx2.Limits(max_connections=None)
            self._http_clients[use_proxy] = httpx2.AsyncClient(trust_env=use_proxy, limits=limits)
        return self._http_clients[use_proxy]


@cache
def connections_for(settings: RunSettings) -> Connections:
    """Runs with equal settings share these, so the trials in a process share their throttles."""
    return Connections()


@dataclass(frozen=True)
class LiveRequest:
    """A model request that no recording has."""

    pointer: Pointer
    send: Callable[[Connections, Pointer, float], Awaitable[Response]]
    """Sends it once, to the pointer or to a fallback, within a timeout in seconds."""
    can_use: Callable[[Pointer], bool] = lambda fallback: True
    max_tokens: int = 0
    attachments: Attachments | None = None
    """They must be loaded before it is sent."""
    always_live: bool = False
    """It asks for no completion, so even a run that uses batches sends it at once."""
    not_in_batches: str = ""
    """Why a run that uses batches must refuse it, and the fix."""

    @classmethod
    def of(cls, setup: RequestSetup, history: History) -> "LiveRequest":
        """A spec agent's request."""

        async def send(connections: Connections, pointer: Pointer, timeout: float) -> Response:
            from pinfold.models.providers import sending

            model = connections.model(pointer)
            if pointer.stream and not connections.can_stream:
                pointer = pointer.model_copy(update={"stream": False})
            return await sending.request(model, pointer, setup, history, timeout)

        return cls(setup.pointer, send, attachments=setup.attachments)


class ModelClient:
    """`fallbacks` are the pointers, by name, that may stand in. An experiment allows none."""

    def __init__(
        self,
        settings: RunSettings,
        fallbacks: Mapping[str, Pointer],
        connections: Connections,
        workers: int = 1,
    ) -> None:
        self._settings, self._fallbacks = settings, fallbacks
        self._connections, self._workers = connections, workers
        self._limits = connections.limits if workers == 1 else {}
        self._routes: dict[str, Route] = {}
        self._shares: dict[int, ModelClient] = {}
        self._answered_elsewhere = False

    def share(self, workers: int) -> "ModelClient":
        """A client with one worker's share of the limits. It lasts from one step to the next."""
        client = ModelClient(self._settings, self._fallbacks, self._connections, workers)
        return self._shares.setdefault(workers, client)

    def assume_answered(self) -> None:
        """Another worker has had a reply, so a provider that fails here is down, and no mistake."""
        self._answered_elsewhere = True

    async def call(self, request: LiveRequest, characters: int, clock: Clock) -> Reply:
        routes: list[tuple[str | None, Route]] = [(None, self._route(request.pointer))]
        routes[0][1].state.breaker.answered |= self._answered_elsewhere
        for name in request.pointer.fallback:
            if (pointer := self._fallbacks.get(name)) and request.can_use(pointer):
                routes.append((name, self._route(pointer)))
        configured = request.pointer.settings.get("max_tokens")
        max_tokens = request.max_tokens or (configured if isinstance(configured, int) else 0)
        call = ModelCall(routes, RequestSize(characters, max_tokens), self._settings, clock)
        return await call.run(partial(request.send, self._connections))

    def waiting_for(self) -> str:
        """What holds requests back now, for the progress line. Any thread may ask."""
        for route in list(self._routes.values()):
            name, state = route.pointer.name, route.state
            if state.breaker.outage and not route.given_up:
                return f"{name}{DOWN_FOR}{throttle.now() - state.breaker.down_since:,.0f} s"
            if reason := state.throttle.waiting_for:
                return f"{name}, by {reason}"
        return ""

    def _route(self, pointer: Pointer) -> Route:
        if (key := pointer.model_dump_json()) not in self._routes:
            host = urlsplit(pointer.base_url).netloc if pointer.base_url else pointer.provider
            endpoint = host, os.environ.get(pointers.key_variable(pointer) or "")
            # Providers keep a quota for each model, and one model can be down while another is up.
            state = self._connections.states[endpoint, pointer.name]
            state.throttle.workers = self._workers
            rates = self._settings.rate_limit, self._settings.token_limit
            limits = UserLimits(*(Pace(rate, self._workers) for rate in rates))
            self._routes[key] = Route(pointer, state, self._limits.setdefault(endpoint, limits))
        return self._routes[key]
