"""The records of a run's batches, under `runs/ID/batches/`. Each is written once, by anyone."""

import gzip
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from pinfold import hashes
from pinfold.records.batches import ANSWERS, Answer, BatchOutcome, Closing, Doubt, Intent, Receipt
from pinfold.records.encoding import R, Record, encode
from pinfold.store.runs import RunFolder, segment_prefix

_SEGMENT_BYTES = 4 << 20


@dataclass
class StoredBatch:
    folder: RunFolder
    number: int
    names: set[str]
    """The records that it is known to have."""
    _segments: list[str] = field(default_factory=list)

    @cached_property
    def intent(self) -> Intent:
        return self._read("intent", Intent)

    @property
    def receipt(self) -> Receipt | None:
        return self._read("receipt", Receipt) if "receipt" in self.names else None

    @property
    def closing(self) -> Closing | None:
        return None if self.is_open else self._read("closing", Closing)

    @property
    def is_open(self) -> bool:
        return "closing" not in self.names

    @property
    def is_cleaned(self) -> bool:
        """Whether the provider has nothing left of it."""
        return "cleaned" in self.names

    def has_now(self, name: str) -> bool:
        if self.folder.store.backend.size(self._key(name)) is not None:
            self.names.add(name)
        return name in self.names

    def accept(self, provider_id: str) -> None:
        self._add("receipt", Receipt(provider_id=provider_id))

    def doubt(self) -> Doubt:
        return self._add("doubt", Doubt(at=self.folder.store.steady_time()))

    def close(self, outcome: BatchOutcome) -> None:
        at = self.folder.store.steady_time()
        self._add("closing", Closing(outcome=outcome, at=at, segments=self._segments))

    def mark_cancelled(self) -> None:
        self._add("cancelled", Record())

    def mark_cleaned(self) -> None:
        self._add("cleaned", Record())

    def add_answers(self, answers: Iterable[Answer]) -> None:
        """As segments of the recording. Of two answers to a question, the first is read."""
        stem = f"{segment_prefix(self.intent.attempt, ANSWERS)}{self.number:06d}"
        lines, size, header = list[bytes](), 0, encode(Record())

        def flush() -> None:
            data = gzip.compress(b"\n".join([header, *lines, b""]), compresslevel=5, mtime=0)
            self.folder.add_segment(stem, data)
            self._segments.append(f"{stem}-{hashes.sha256(data)}.jsonl.gz")
            lines.clear()

        for answer in answers:
            lines.append(answer.model_dump_json().encode())
            if (size := size + len(lines[-1])) >= _SEGMENT_BYTES:
                flush()
                size = 0
        if lines:
            flush()

    def _key(self, name: str) -> str:
        return f"{_prefix(self.folder)}{self.number:06d}-{name}.json"

    def _read(self, name: str, model: type[R]) -> R:
        return self.folder.store.read(self._key(name), model)

    def _add(self, name: str, record: R) -> R:
        stored = self.folder.store.get_or_create(self._key(name), record)
        self.names.add(name)
        return stored


def load(folder: RunFolder) -> list[StoredBatch]:
    found: dict[int, set[str]] = {}
    for key in folder.store.keys(_prefix(folder)):
        number, _, name = key.rpartition("/")[2].removesuffix(".json").partition("-")
        if number.isdigit():
            found.setdefault(int(number), set()).add(name)
    return [StoredBatch(folder, number, names) for number, names in sorted(found.items())]


def begin(folder: RunFolder, known: list[StoredBatch], intent: Intent) -> StoredBatch | None:
    """Add the batch that follows the `known` ones. None if another process has just done so."""
    batch = StoredBatch(folder, known[-1].number + 1 if known else 1, {"intent"})
    if not folder.store.create(batch._key("intent"), intent):
        return None
    known.append(batch)
    return batch


def all_sent(folder: RunFolder, attempt: int) -> bool:
    """Whether that attempt's questions have gone out, which saves reading them at each poll."""
    return folder.store.backend.size(_sent_key(folder, attempt)) is not None


def mark_all_sent(folder: RunFolder, attempt: int) -> None:
    folder.store.create(_sent_key(folder, attempt), Record())


def _sent_key(folder: RunFolder, attempt: int) -> str:
    return f"{_prefix(folder)}sent-{attempt}.json"


def _prefix(folder: RunFolder) -> str:
    return f"{folder.prefix}batches/"
