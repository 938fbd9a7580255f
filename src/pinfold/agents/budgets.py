"""Budgets: what a run has spent over all its attempts, in this process and on its workers."""

import asyncio
import secrets
import threading
from typing import NamedTuple

from pinfold.records.recording import Usage
from pinfold.specs import Budget
from pinfold.store import Store
from pinfold.threads import to_thread

_UNREPORTED = 0.01
"""The share of a budget that all the workers together may spend before they tell each other."""


class _Amount(NamedTuple):
    tokens: int = 0
    usd: float = 0

    def plus(self, tokens: int, usd: float) -> "_Amount":
        return _Amount(self.tokens + tokens, self.usd + usd)

    def reaches(self, budget: Budget, share: float = 1) -> str | None:
        if budget.tokens and self.tokens >= budget.tokens * share:
            return f"{budget.tokens:,} tokens"
        return f"${budget.usd:g}" if budget.usd and self.usd >= budget.usd * share else None


class Spending:
    """The spending of a run in one process. Only its event loop adds to it."""

    def __init__(self) -> None:
        self._own = self._earlier = _Amount()

    def carry_over(self, earlier: Usage) -> None:
        self._earlier = _Amount(earlier.tokens, earlier.cost or 0)

    def add(self, usage: Usage) -> None:
        self._own = self._own.plus(usage.tokens, usage.cost or 0)

    async def exhausted(self, budget: Budget) -> str | None:
        """The part of the budget that is used up, in words."""
        return self._own.plus(*self._earlier).reaches(budget)


class SharedSpending(Spending):
    """A run's spending on several workers. Each keeps its total in the name of an empty object.

    One listing then gives everybody's, and the requests grow with neither calls nor time.
    """

    def __init__(self, store: Store, prefix: str) -> None:
        super().__init__()
        self.workers = 1
        self._store, self._prefix = store, prefix
        self._name = secrets.token_hex(4)
        self._reported = _Amount()
        self._others: dict[str, _Amount] = {}
        self._due, self._syncing = asyncio.Lock(), threading.Lock()

    async def exhausted(self, budget: Budget) -> str | None:
        async with self._due:
            unreported = self._own.plus(-self._reported.tokens, -self._reported.usd)
            if unreported.reaches(budget, _UNREPORTED / self.workers):
                await to_thread(self.sync)
        total = self._own.plus(*self._earlier)
        for other in self._others.copy().values():
            total = total.plus(*other)
        return total.reaches(budget)

    def sync(self) -> None:
        """Publish this worker's total, and read those of the others."""
        with self._syncing:
            if (own := self._own) != self._reported:
                self._store.backend.create(self._key(own), b"")
                self._store.backend.delete(self._key(self._reported))
                self._reported = own
            for key in self._store.keys(self._prefix):
                name, tokens, usd = key.removeprefix(self._prefix).split("_")
                if name != self._name:
                    theirs = _Amount(int(tokens), float(usd))
                    self._others[name] = max(theirs, self._others.get(name, theirs))

    def _key(self, amount: _Amount) -> str:
        return f"{self._prefix}{self._name}_{amount.tokens}_{amount.usd!r}"
