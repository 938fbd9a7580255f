"""Reading a recording of any size: its segments, checked and indexed in a scratch database."""

import gzip
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pinfold.records.batches import ANSWERS, Answer
from pinfold.records.encoding import check_format
from pinfold.records.recording import FLOW, Call, Outcome, Reply, Usage
from pinfold.records.waiting import Question, WaitKind
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run, RunFolder

_SCHEMA = """
CREATE TABLE calls (step, item, attempt, line, id, UNIQUE (step, item, id) ON CONFLICT REPLACE);
CREATE TABLE outcomes (step, item, attempt, line, UNIQUE (step, item) ON CONFLICT REPLACE);
CREATE TABLE questions (id PRIMARY KEY ON CONFLICT REPLACE, waits_for, attempt, line);
CREATE TABLE answers (id, batch, step, item, paid, attempt, line, UNIQUE (id, batch));
CREATE INDEX answers_by_item ON answers (step, item);
"""
# Where a process was taken for dead and was not, what it paid for wins over its supposed loss.
_ADD_ANSWER = """
INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id, batch)
DO UPDATE SET paid = 1, line = excluded.line WHERE excluded.paid AND NOT paid
"""
_CALLS_AFTER_OUTCOME = """
SELECT 1 FROM outcomes JOIN calls USING (step, item)
WHERE step = ? AND item = ? AND calls.attempt > outcomes.attempt
"""


class Recording:
    """A run's calls and outcomes. Where attempts disagree about an item, the later one wins."""

    def __init__(
        self, folder: RunFolder, segments: Iterable[str], *, questions: bool = False
    ) -> None:
        self._keeps_questions = questions
        self.used_batches = False
        # With no name, SQLite keeps a small cache in memory and the rest in a temporary file.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._lock = threading.Lock()
        self._steps: dict[str, dict[str, None]] = {"outcome": {}, "call": {}}
        self._folder, self._names = folder, set[str]()
        self._read(segments)

    def add_new_answers(self) -> None:
        """Those that have been collected since this was read."""
        self._read(set(filter(_has_answers, segment_names(self._folder))) - self._names)

    def _read(self, segments: Iterable[str]) -> None:
        names = iter(sorted(segments))
        while some := list(islice(names, 8)):
            for name, data in zip(some, in_parallel(self._folder.segment, some), strict=True):
                self._names.add(name)
                self._add(name, data)

    @classmethod
    def so_far(cls, folder: RunFolder, start: str = "") -> "Recording":
        """The segments that are in the store now, whose names begin with `start`."""
        return cls(folder, segment_names(folder, start))

    @classmethod
    def before(cls, folder: RunFolder, attempt: int) -> "Recording":
        """The segments of earlier attempts alone, however far this one has come."""
        return cls(folder, [name for name in segment_names(folder) if _attempt_of(name) < attempt])

    @classmethod
    def of(cls, run: Run) -> "Recording":
        if not (end := run.end):
            return cls.so_far(run.folder)
        # A batch's answers are stored after the end of the attempt that asked.
        later = segment_names(run.folder) if end.waiting or end.attempt > 1 else ()
        return cls(run.folder, {*end.segments, *filter(_has_answers, later)})

    @classmethod
    def of_last_attempt(cls, run: Run) -> "Recording":
        """What that attempt added, with the `questions` that it left open."""
        names = run.end.segments if run.end else segment_names(run.folder)
        own = [name for name in names if _attempt_of(name) == run.start.attempt]
        return cls(run.folder, own, questions=True)

    def _add(self, name: str, data: bytes) -> None:
        header, *lines = gzip.decompress(data).splitlines()
        check_format(json.loads(header)["format"], name)
        attempt = _attempt_of(name)
        for line in lines:
            entry = json.loads(line)
            if (kind := entry["entry"]) in ("call", "outcome"):
                self._steps[kind][entry["step"]] = None
                row = [entry["step"], entry["item"], attempt, line]
                row += [entry["id"]] if kind == "call" else []
                places = ", ".join("?" * len(row))
                self._database.execute(f"INSERT INTO {kind}s VALUES ({places})", row)
            elif kind == "answer":
                row = [entry["id"], entry["batch"], entry["step"], entry["item"]]
                self._database.execute(_ADD_ANSWER, [*row, bool(entry["paid"]), attempt, line])
            elif kind == "question":
                self.used_batches |= entry["waits_for"] == "batch"
                if self._keeps_questions:
                    row = [entry["id"], entry["waits_for"], attempt, line]
                    self._database.execute("INSERT INTO questions VALUES (?, ?, ?, ?)", row)

    @property
    def steps(self) -> list[str]:
        """In the order that they first ran."""
        return list(self._steps["outcome"] | self._steps["call"])

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, parameters).fetchall()

    def outcome(self, step: str, item: str, attempt: int | None = None) -> Outcome | None:
        query = "SELECT attempt, line FROM outcomes WHERE step = ? AND item = ?"
        for its_attempt, line in self._rows(query, step, item):
            if attempt in (None, its_attempt):
                return Outcome.model_validate_json(line)
        return None

    def outcomes(self, step: str | None = None) -> Iterator[Outcome]:
        """The outcomes step by step, and in input order within a step."""
        last = 0
        query = """SELECT rowid, line FROM outcomes WHERE rowid > ? AND coalesce(?, step) = step
                   ORDER BY rowid LIMIT 200"""
        while rows := self._rows(query, last, step):
            last = rows[-1][0]
            yield from (Outcome.model_validate_json(line) for _, line in rows)

    def questions(self, waits_for: WaitKind) -> Iterator[Question]:
        last = 0
        query = """SELECT rowid, line FROM questions WHERE rowid > ? AND waits_for = ?
                   ORDER BY rowid LIMIT 200"""
        while rows := self._rows(query, last, waits_for):
            last = rows[-1][0]
            yield from (Question.model_validate_json(line) for _, line in rows)

    def question(self, question_id: str) -> Question:
        [(line,)] = self._rows("SELECT line FROM questions WHERE id = ?", question_id)
        return Question.model_validate_json(line)

    def place_of(self, question_id: str) -> tuple[str, str]:
        """Its step and item, which are empty where it has been erased."""
        query = "SELECT line FROM questions WHERE id = ?"
        entries = (json.loads(line) for (line,) in self._rows(query, question_id))
        return next(((each["step"], each["item"]) for each in entries), ("", ""))

    def answers(self, question_id: str) -> list[tuple[int, Answer]]:
        """Each with the attempt that asked: first any that was paid for, then oldest first."""
        query = "SELECT attempt, line FROM answers WHERE id = ? ORDER BY paid DESC, batch"
        return [(n, Answer.model_validate_json(line)) for n, line in self._rows(query, question_id)]

    def paid_rounds(self, step: str, item: str) -> int:
        """In how many attempts the item asked something that was then answered and paid for."""
        query = "SELECT count(DISTINCT attempt) FROM answers WHERE step = ? AND item = ? AND paid"
        return int(self._rows(query, step, item)[0][0])

    def replies(self) -> Iterator[tuple[str, Reply]]:
        """Every reply that the run paid for, with its step, whether or not it led to an outcome."""
        last = 0
        query = "SELECT rowid, line FROM calls WHERE rowid > ? ORDER BY rowid LIMIT 200"
        while rows := self._rows(query, last):
            last = rows[-1][0]
            for call in (Call.model_validate_json(line) for _, line in rows):
                if call.kind == "model" and not (call.failure or call.borrowed):
                    reply = Reply.model_validate(call.response)
                    if not reply.via:  # Else it is counted with its answer.
                        yield call.step, reply
        last = 0
        query = "SELECT rowid, line FROM answers WHERE rowid > ? AND paid ORDER BY rowid LIMIT 200"
        while rows := self._rows(query, last):
            last = rows[-1][0]
            answers = (Answer.model_validate_json(line) for _, line in rows)
            yield from ((each.step, each.paid) for each in answers if each.paid)

    def usage(self) -> Usage:
        """The usage of all the `replies`."""
        return sum((Usage.of(reply) for _, reply in self.replies()), Usage())

    def mark_replayed(self, outcome: Outcome) -> None:
        self._rows("DELETE FROM outcomes WHERE step = ? AND item = ?", outcome.step, outcome.item)

    def first_not_replayed(self, attempt: int) -> Outcome | None:
        query = "SELECT line FROM outcomes WHERE attempt = ? ORDER BY rowid LIMIT 1"
        rows = self._rows(query, attempt)
        return Outcome.model_validate_json(rows[0][0]) if rows else None

    def calls_of(self, outcome: Outcome) -> list[Call]:
        """Exactly the calls that led to an outcome, failures included."""
        by_id = {call.id: call for call in self.calls(outcome.step, outcome.item)}
        return [by_id[call_id] for call_id in outcome.calls if call_id in by_id]

    def reusable(
        self, step: str, item: str, failures_from: int | None = None
    ) -> tuple[list[Call], Outcome | None]:
        """The calls that need not be made again, and the outcome. Of equal calls, the last wins.

        A call that failed is made again, unless it did so in the attempt `failures_from` or later.
        """
        calls, outcome = self.calls(step, item), self.outcome(step, item)
        if outcome and self._rows(_CALLS_AFTER_OUTCOME, step, item):
            # It came late, from an attempt that was taken for dead. The next may have acted since.
            outcome = None
        if outcome and outcome.status != "errored" and step != FLOW:
            # It may have been acted on, so even a failure that it got past stays as it was.
            return self.calls_of(outcome), outcome
        used = set(outcome.calls) if outcome else set()
        answered = (each for each in calls if not each.failure)
        recent = self.calls(step, item, failures_from) if failures_from else ()
        failed = (each for each in recent if each.failure and not each.failure.stops_the_run)
        return sorted([*failed, *answered], key=lambda each: each.id in used), outcome

    def calls(self, step: str, item: str, from_attempt: int = 0) -> list[Call]:
        query = "SELECT line FROM calls WHERE step = ? AND item = ? AND attempt >= ? ORDER BY rowid"
        rows = self._rows(query, step, item, from_attempt)
        return [Call.model_validate_json(line) for (line,) in rows]


def _has_answers(segment_name: str) -> bool:
    return segment_name.partition("-")[2].startswith(ANSWERS)


def _attempt_of(segment_name: str) -> int:
    return int(segment_name.partition("-")[0])


def segment_names(folder: RunFolder, start: str = "") -> list[str]:
    return [listed.key.rpartition("/")[2] for listed in folder.segments(start)]
