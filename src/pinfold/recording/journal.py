"""Writing a recording: each line to this machine's disk at once, and to the store in segments."""

import gzip
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from pinfold import cache
from pinfold.errors import ServiceError
from pinfold.records.encoding import Record, encode
from pinfold.records.recording import Call, Outcome
from pinfold.records.waiting import Question
from pinfold.store import liveness
from pinfold.store.runs import RunFolder, segment_prefix

UPLOAD_SECONDS = 2.0
"""At most this much of a recording is lost with the machine that made it."""
_SEGMENT_BYTES = 4 << 20


def spooled(run_id: str, start: str = "") -> list[Path]:
    """The local files of a run's recording that have not been uploaded."""
    return sorted(cache.folder("journals").glob(f"{run_id}.{start}*.jsonl"))


def upload_leftovers(folder: RunFolder, start: str = "") -> None:
    """Upload what a killed process on this machine had recorded and not yet sent."""
    if (files := spooled(folder.run_id, start)) and not start:
        folder.check_not_erased()
    for file in files:
        _upload(folder, file)


def erase(run_id: str) -> None:
    for file in spooled(run_id):
        file.unlink(missing_ok=True)


def _upload(folder: RunFolder, file: Path) -> None:
    try:
        written = file.read_bytes()
    except FileNotFoundError:  # A process that took this one for dead has uploaded it.
        return
    whole_lines = written[: written.rfind(b"\n") + 1]
    header = encode(Record()) + b"\n"
    name = file.stem.partition(".")[2]
    folder.add_segment(name, gzip.compress(header + whole_lines, compresslevel=5, mtime=0))
    file.unlink(missing_ok=True)


class Journal:
    def __init__(self, folder: RunFolder, attempt: int, task_id: str = "") -> None:
        self.name = segment_prefix(attempt, task_id) + secrets.token_hex(4)
        self._folder = folder
        self._spool = cache.folder("journals")
        self._number = 0
        self._written = 0
        self._answers = self._answers_uploaded = 0
        self._full: list[Path] = []
        self._writing = threading.Lock()
        self._uploading = threading.RLock()
        self._closed = threading.Event()
        self._uploaded_at = time.monotonic()
        threading.Thread(target=self._upload_periodically, daemon=True).start()

    def append(self, entry: Call | Outcome | Question) -> None:
        line = entry.model_dump_json().encode() + b"\n"
        with self._writing:
            if self._closed.is_set():
                raise ServiceError(f"run {self._folder.run_id} has ended")
            self._write(line)
            self._answers += isinstance(entry, Call) and entry.kind != "action"
            if self._written >= _SEGMENT_BYTES:
                self._rotate()

    def flush_answers(self) -> None:
        """Get the answers that led to an effect into the store, before the effect takes place.

        Else they could be lost with this machine, and be asked for again and come out otherwise.
        """
        answers = self._answers
        with self._uploading:
            if self._answers_uploaded < answers:
                self.flush()

    def flush(self) -> None:
        with self._uploading:
            with self._writing:
                silent = time.monotonic() - self._uploaded_at > liveness.heartbeat_seconds()
                if self._written or (silent and not self._full and not self._closed.is_set()):
                    self._write(b"")
                    self._rotate()
                answers = self._answers
            while self._full:
                _upload(self._folder, self._full[0])
                del self._full[0]
                self._uploaded_at = time.monotonic()
            self._answers_uploaded = answers

    def close(self) -> None:
        with self._writing:
            self._closed.set()
        self.flush()

    def abandon(self) -> None:
        """Stop, and upload no more: the run is another attempt's now, or has been deleted."""
        with self._uploading, self._writing:
            self._closed.set()
            for page in [*self._full, self._page()]:
                page.unlink(missing_ok=True)
            self._full, self._written = [], 0

    def _page(self) -> Path:
        return self._spool / f"{self._folder.run_id}.{self.name}-{self._number:06d}.jsonl"

    def _write(self, line: bytes) -> None:
        try:
            if not self._written:
                self._spool = cache.folder("journals")  # The cache is safe to delete.
            with self._page().open("ab") as file:
                file.write(line)
        except OSError as error:
            if self._page().exists():
                # Half a line may be there, so nothing more can follow it in this file.
                self._rotate()
            message = f"cannot write the recording to {self._spool}: {error.strerror}"
            raise ServiceError(message) from error
        self._written += len(line)

    def _rotate(self) -> None:
        self._full.append(self._page())
        self._number += 1
        self._written = 0

    def _upload_periodically(self) -> None:
        while not self._closed.wait(UPLOAD_SECONDS):
            # The files wait on disk for a store that is down; `close` reports it if it stays so.
            with suppress(ServiceError, OSError):
                self.flush()
