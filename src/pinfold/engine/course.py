"""The flow's side of an attempt: the steps taken so far, and the files that hold their items."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from pinfold.engine.session import Done, Session
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.workers.pools import Pool

_current = ContextVar["Course | None"]("course", default=None)


class Course:
    def __init__(self, session: Session, live_calls: int) -> None:
        self.session = session
        self.tallies: list[StepTally] = []
        self.live_calls = live_calls
        self._pool: Pool | None = None
        self._uses = Counter[str]()
        self._files = itertools.count(1)

    @staticmethod
    def current(what: str) -> "Course":
        if course := _current.get():
            return course
        raise UsageError(f"{what} works only inside a @pinfold.flow; start one with: pinfold run")

    @contextmanager
    def under_way(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if self._pool:
                self._pool.close()

    @property
    def pool(self) -> Pool:
        """The workers are started by the first step that needs them."""
        self._pool = self._pool or Pool(self.session)
        return self._pool

    def step_name(self, name: str) -> str:
        """`classify`, and `classify#2` where the flow uses it again."""
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"

    def new_file(self) -> Path:
        return self.session.job.scratch / f"step-{self.session.attempt}-{next(self._files)}.jsonl"

    def note(self, done: Done) -> None:
        """Only the flow writes outcomes, so of a task that ran twice, the one it used is kept."""
        self.live_calls += done.live_calls
        if self.session.journal:
            self.session.journal.append(done.outcome)
        elif self.session.archive:
            self.session.archive.tick_off(done.outcome)
