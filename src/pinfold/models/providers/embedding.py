"""One request to a real embedder, and how it ended."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic_ai.embeddings import EmbeddingModel

from pinfold.models import errors, prices
from pinfold.models.messages import Response
from pinfold.models.providers import sending
from pinfold.models.providers.sdk_hooks import HttpExchange, http_exchange
from pinfold.records.recording import Reply
from pinfold.specs import Pointer


async def request(
    model: EmbeddingModel,
    pointer: Pointer,
    texts: Sequence[str],
    kind: Literal["query", "document"],
    timeout: float,
) -> Response:
    settings: Any = dict(pointer.settings)
    http = HttpExchange(query=settings.pop("extra_query", None))
    token = http_exchange.set(http)
    try:
        async with asyncio.timeout(timeout):  # Pydantic AI has no such setting for embeddings.
            result = await model.embed(texts, input_type=kind, settings=settings)
        vectors = _unit_vectors(pointer, result.embeddings, len(texts))
    except TimeoutError:
        raise errors.TransientError(f"{pointer.name} did not answer in time") from None
    except Exception as error:
        if isinstance(failure := sending.classify(pointer, error, http), errors.Declined):
            return Response(failure.reply, failure.headers)
        raise failure from None
    finally:
        http_exchange.reset(token)
    usage = prices.usage_of_embedding(pointer, result.usage, result.model_name)
    native: Any = {"vectors": [base64.b64encode(each).decode() for each in vectors]}
    return Response(Reply(model=result.model_name, native=native, **usage), http.headers)


def _unit_vectors(pointer: Pointer, given: Sequence[Sequence[float]], count: int) -> list[bytes]:
    rows = np.array(given, np.float64)
    if rows.ndim != 2 or len(rows) != count or not rows.size or not np.isfinite(rows).all():
        raise errors.TransientError(f"{pointer.name}: the reply lacks a vector for each text")
    return [np.asarray(row / (np.linalg.norm(row) or 1), "<f4").tobytes() for row in rows]
