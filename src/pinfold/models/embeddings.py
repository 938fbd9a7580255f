"""Requests to a hosted embedder. Each is a model call, whose reply holds vectors and no text."""

import base64
from collections.abc import Sequence
from typing import Any, Literal, cast

from pinfold.models.client import Connections, LiveRequest
from pinfold.models.messages import Response
from pinfold.records.recording import Reply
from pinfold.specs import Pointer


def live_request(
    pointer: Pointer, texts: Sequence[str], kind: Literal["query", "document"]
) -> LiveRequest:
    # JSON can carry half a surrogate pair, which UTF-8 cannot.
    texts = [text.encode(errors="replace").decode() for text in texts]

    async def send(connections: Connections, target: Pointer, timeout: float) -> Response:
        from pinfold.models.providers import embedding

        model = connections.embedder(target, f"the embedder {target.name}")
        return await embedding.request(model, target, texts, kind, timeout)

    # Another model's vectors could not be compared with the index's.
    return LiveRequest(pointer, send, can_use=lambda fallback: False, always_live=True)


def vectors_of(reply: Reply) -> list[bytes]:
    """A unit vector for each text, as little-endian 32-bit floats."""
    return [base64.b64decode(each) for each in cast(Any, reply.native)["vectors"]]
