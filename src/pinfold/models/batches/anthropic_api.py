"""Anthropic's Message Batches API."""

from collections.abc import Generator
from contextlib import closing, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

import anthropic

from pinfold.models import unwrapping
from pinfold.models.batches.api import BatchApi, Progress, Search, result_of, split_lines
from pinfold.models.errors import ProviderError
from pinfold.records.batches import Destination, Result
from pinfold.records.encoding import dumps
from pinfold.specs import Pointer

_COUNTS = ("processing", "succeeded", "errored", "canceled", "expired")


class AnthropicBatches(BatchApi):
    max_requests, max_bytes = 100_000, 256_000_000
    head, separator, tail = b'{"requests":[', b",", b"]}"

    def __init__(self, pointer: Pointer, to: Destination) -> None:
        super().__init__(anthropic, anthropic.Anthropic, pointer, to)
        self._batches = self._reader.messages.batches

    def entry(self, custom_id: str, body: dict[str, Any]) -> bytes:
        return dumps({"custom_id": custom_id, "params": body}).encode()

    def create(self, file: Path, uploaded: str | None, token: str) -> str:
        # The SDK's own `create` would hold all the requests in memory, several times over.
        with self._errors(), file.open("rb") as content:
            batch = self._writer.post("/v1/messages/batches", content=content, cast_to=object)
            return str(batch["id"])

    def search(self, token: str, requests: int, since: datetime, others: set[str]) -> Search:
        """A batch has no label. Its size may rule it out, and once it has ended, its ids tell."""
        maybe = []
        with self._errors():
            listed = self._batches.list(limit=100)
            for batch in takewhile(lambda each: each.created_at >= since, listed):
                size = sum(getattr(batch.request_counts, name) for name in _COUNTS)
                if size != requests or batch.id in others:
                    continue
                if batch.processing_status != "ended" or not batch.results_url:
                    maybe.append(batch.id)
                elif self._first_id(batch.id).endswith(token):
                    return Search(batch.id)
        return Search(maybe=tuple(maybe))

    def _first_id(self, batch_id: str) -> str:
        try:
            with closing(self.results(batch_id)) as results:
                return next((custom_id for custom_id, _ in results), "")
        except ProviderError as error:
            if error.status == 404:  # Whoever made it has just deleted it.
                return ""
            raise

    def progress(self, batch_id: str) -> Progress:
        with self._errors():
            status = self._batches.retrieve(batch_id).processing_status
            return Progress(status == "ended", cancelling=status == "canceling")

    def results(self, batch_id: str) -> Generator[tuple[str, Result]]:
        with self._errors(), self._batches.with_streaming_response.results(batch_id) as content:
            for data in split_lines(content.iter_bytes()):
                # A tool's arguments are part of this JSON, and their numbers keep every digit.
                line = unwrapping.exact_loads(data.decode())
                yield line["custom_id"], _result(line["result"])

    def cancel(self, batch_id: str) -> None:
        # It refuses where the batch has just ended.
        with self._errors(), suppress(anthropic.ConflictError, anthropic.BadRequestError):
            self._batches.cancel(batch_id)

    def delete(self, batch_id: str | None, token: str) -> None:
        with self._errors(), suppress(anthropic.NotFoundError):
            if batch_id:
                self._batches.delete(batch_id)


def _result(result: dict[str, Any]) -> Result:
    if result["type"] == "succeeded":
        return result_of(200, result["message"], unwrapping.exact_dumps(result["message"]))
    return result_of(None, result.get("error") or {"message": f"the request {result['type']}"})
