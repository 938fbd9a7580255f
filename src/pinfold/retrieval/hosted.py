"""Embedding an index's chunks with the hosted model that a pointer names."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from pinfold import hashes, threads
from pinfold.errors import UsageError
from pinfold.models import embeddings, pointers
from pinfold.models.client import Connections, ModelClient
from pinfold.records.recording import Usage
from pinfold.specs import Pointer, RunSettings


class _NoTimeLimit:
    seconds: float | None = None
    expired = False

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def refund(self, seconds: float) -> None:
        pass


class HostedEmbedder:
    """It has a run's default throttle, retries and patience. `where` is the pointer's file."""

    def __init__(self, pointer: Pointer, where: str) -> None:
        if pointer.provider == "local":
            raise UsageError(
                f'{where}: the provider local does not embed; give the index an "embedder" in '
                'place of its "model"'
            )
        if pointer.fallback:
            raise UsageError(f'{where}: no other model has the same vectors; remove "fallback"')
        self._pointer, self._where, self._connections = pointer, where, Connections()
        self._client = ModelClient(RunSettings(), {}, self._connections)
        self.identity = hashes.digest([pointers.identity(pointer), pointers.endpoint(pointer)])
        self.usage = Usage()

    def embed_batch(
        self, texts: Sequence[str], kind: Literal["query", "document"] = "document"
    ) -> list[bytes]:
        # Not before now, so that a build which finds every vector in the cache needs no key.
        self._connections.embedder(self._pointer, self._where)
        request = embeddings.live_request(self._pointer, texts, kind)
        call = self._client.call(request, sum(map(len, texts)), _NoTimeLimit())
        reply = asyncio.run_coroutine_threadsafe(call, threads.event_loop()).result()
        self.usage += Usage.of(reply)
        if reply.rejection:
            raise UsageError(
                f"{self._where}: {self._pointer.name} refused a text ({reply.rejection.message}); "
                'shorten it, as with a lower "chunk.size" in the index'
            )
        return embeddings.vectors_of(reply)
