"""OpenAI's Batch API, for Responses and Chat Completions."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

import openai

from pinfold.models.batches.api import PATHS, BatchApi, Progress, Search, result_of, split_lines
from pinfold.records.batches import Destination, Result
from pinfold.records.encoding import dumps
from pinfold.specs import Pointer

_ENDED = ("completed", "failed", "expired", "cancelled")


def _file_name(token: str) -> str:
    return f"pinfold-{token}.jsonl"


class OpenAIBatches(BatchApi):
    max_requests, max_bytes = 50_000, 200_000_000
    separator = tail = b"\n"

    def __init__(self, pointer: Pointer, to: Destination) -> None:
        super().__init__(openai, openai.OpenAI, pointer, to)
        self._path = f"/v1{PATHS[to.api]}"

    def entry(self, custom_id: str, body: dict[str, Any]) -> bytes:
        line = {"custom_id": custom_id, "method": "POST", "url": self._path, "body": body}
        return dumps(line).encode()

    def upload(self, file: Path, token: str) -> str:
        with self._errors(), file.open("rb") as content:
            named = (_file_name(token), content)
            return str(self._writer.files.create(file=named, purpose="batch").to_dict()["id"])

    def create(self, file: Path, uploaded: str | None, token: str) -> str:
        with self._errors():
            batch = self._writer.batches.create(
                input_file_id=uploaded,
                endpoint=self._path,
                completion_window="24h",
                metadata={"pinfold": token},
            )
            return str(batch.to_dict()["id"])

    def search(self, token: str, requests: int, since: datetime, others: set[str]) -> Search:
        with self._errors():
            listed = self._reader.batches.list(limit=100)
            recent = takewhile(lambda each: each.created_at >= since.timestamp(), listed)
            ours = (each.id for each in recent if (each.metadata or {}).get("pinfold") == token)
            return Search(next(ours, None))

    def progress(self, batch_id: str) -> Progress:
        with self._errors():
            batch = self._reader.batches.retrieve(batch_id)
            if batch.status == "failed":
                found = (batch.errors.data if batch.errors else None) or []
                return Progress(
                    ended=True,
                    failure=next((f"{each.code}: {each.message}" for each in found), "no reason"),
                    queue_full=any(each.code == "token_limit_exceeded" for each in found),
                )
            counts = batch.request_counts if batch.status == "in_progress" else None
            left = counts.total - counts.completed - counts.failed if counts else None
            return Progress(batch.status in _ENDED, left, batch.status == "cancelling")

    def results(self, batch_id: str) -> Iterator[tuple[str, Result]]:
        with self._errors():
            batch = self._reader.batches.retrieve(batch_id)
            for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
                with self._reader.files.with_streaming_response.content(file_id) as content:
                    for line in map(json.loads, split_lines(content.iter_bytes())):
                        response = line.get("response") or {"body": line.get("error")}
                        result = result_of(response.get("status_code"), response.get("body"))
                        yield line["custom_id"], result

    def cancel(self, batch_id: str) -> None:
        # It refuses where the batch has just ended, or is about to.
        with self._errors(), suppress(openai.ConflictError, openai.BadRequestError):
            self._reader.batches.cancel(batch_id)

    def delete(self, batch_id: str | None, token: str) -> None:
        with self._errors():
            if batch_id:
                batch = self._reader.batches.retrieve(batch_id)
                files = [batch.input_file_id, batch.output_file_id, batch.error_file_id]
            else:
                uploaded = self._reader.files.list(purpose="batch")
                files = [each.id for each in uploaded if each.filename == _file_name(token)]
            for file_id in filter(None, files):
                with suppress(openai.NotFoundError):
                    self._reader.files.delete(file_id)
