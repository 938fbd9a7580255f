"""Budgets: what a run has spent over all its attempts, in this process and on its workers."""

import asyncio
import secrets
import threading
from collections.abc import Iterable
from typing import NamedTuple

from pinfold import hashes
from pinfold.records.encoding import Record, seal
from pinfold.records.recording import Failure, Reply, Unknown
from pinfold.specs import Budget, Policy
from pinfold.store import Store
from pinfold.threads import to_thread

_UNREPORTED = 0.01
"""The share of a budget that all the workers together may spend before they tell each other."""
_UNCOUNTED = "uncounted-"


class _Amount(NamedTuple):
    tokens: int = 0
    usd: float = 0

    def plus(self, tokens: int, usd: float) -> "_Amount":
        return _Amount(self.tokens + tokens, self.usd + usd)

    def reaches(self, budget: Budget, share: float = 1) -> str | None:
        if budget.tokens and self.tokens >= budget.tokens * share:
            return f"{budget.tokens:,} tokens"
        return f"${budget.usd:g}" if budget.usd and self.usd >= budget.usd * share else None


class _Uncounted(Record):
    """A kind of reply whose tokens or cost are missing from the run's total."""

    step: str
    unknown: Unknown
    has_cost: bool

    def failure(self, policy: Policy, step: str) -> Failure | None:
        """Why this stops the policy's agent in `step`, if it does."""
        no_usage = self.unknown.missing == "usage"
        if policy.budget.usd and not self.has_cost:
            key = "budget.usd"
        elif policy.budget.tokens and no_usage:
            key = "budget.tokens"
        elif policy.limits.tokens and no_usage and step == self.step:
            key = "limits.tokens"
        else:
            return None
        message = f"{key} cannot be enforced: {self.unknown.explanation}, or remove {key}"
        return Failure(kind="stopped", message=message, code=f"unenforceable:{key}")


def unenforceable(policy: Policy, step: str, reply: Reply) -> Failure | None:
    """The failure of an item whose own reply lacks what its policy must count.

    It depends on the recorded reply alone, so a replay finds the same.
    """
    if reply.unknown is None:
        return None
    has_cost = reply.budgeted_cost is not None
    uncounted = _Uncounted(step=step, unknown=reply.unknown, has_cost=has_cost)
    return uncounted.failure(policy, step)


class Spending:
    """The spending of a run in one process. Only its event loop adds to it."""

    def __init__(self) -> None:
        self._own = self._earlier = _Amount()
        self._uncounted: dict[_Uncounted, None] = {}

    def carry_over(self, replies: Iterable[tuple[str, Reply]]) -> None:
        """Count the replies of earlier attempts, each with its step."""
        for step, reply in replies:
            self._earlier = self._count(self._earlier, step, reply)

    def add(self, step: str, reply: Reply) -> None:
        self._own = self._count(self._own, step, reply)

    def _count(self, total: _Amount, step: str, reply: Reply) -> _Amount:
        if (unknown := reply.unknown_or_unpriced) and unknown.at_most is None:
            has_cost = reply.cost is not None
            self._uncounted[_Uncounted(step=step, unknown=unknown, has_cost=has_cost)] = None
        return total.plus(reply.input_tokens + reply.output_tokens, reply.budgeted_cost or 0)

    def sync(self) -> None:
        """Exchange totals with the run's other processes, of which this one has none."""

    async def refusal(self, policy: Policy, step: str) -> Failure | None:
        """Why the policy's agent may start no model call in this step, if it may not."""
        if spent := (await self._total(policy)).reaches(policy.budget):
            return Failure(kind="stopped", message=f"the run's budget of {spent} is spent")
        failures = (each.failure(policy, step) for each in self._uncounted.copy())
        return next(filter(None, failures), None)

    async def _total(self, policy: Policy) -> _Amount:
        return self._own.plus(*self._earlier)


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
        self._shared_uncounted: dict[str, _Uncounted] = {}
        self._due, self._syncing = asyncio.Lock(), threading.Lock()

    async def _total(self, policy: Policy) -> _Amount:
        async with self._due:
            unreported = self._own.plus(-self._reported.tokens, -self._reported.usd)
            has_news = len(self._uncounted) > len(self._shared_uncounted)
            if unreported.reaches(policy.budget, _UNREPORTED / self.workers) or (
                has_news and policy.needs_usage
            ):
                await to_thread(self.sync)
        total = await super()._total(policy)
        for other in self._others.copy().values():
            total = total.plus(*other)
        return total

    def sync(self) -> None:
        """Publish this worker's total and what it could not count, and read those of the others."""
        with self._syncing:
            self._publish()
            for key in self._store.keys(self._prefix):
                if not key.startswith(self._prefix + _UNCOUNTED):
                    self._read_total(key)
                elif key not in self._shared_uncounted:
                    self._shared_uncounted[key] = uncounted = self._store.read(key, _Uncounted)
                    self._uncounted[uncounted] = None

    def _publish(self) -> None:
        if (own := self._own) != self._reported:
            self._store.backend.create(self._key(own), b"")
            self._store.backend.delete(self._key(self._reported))
            self._reported = own
        for uncounted in self._uncounted.copy():
            key = f"{self._prefix}{_UNCOUNTED}{hashes.digest(uncounted.model_dump())}"
            if key not in self._shared_uncounted:
                self._store.backend.create(key, seal(uncounted))
                self._shared_uncounted[key] = uncounted

    def _read_total(self, key: str) -> None:
        name, tokens, usd = key.removeprefix(self._prefix).split("_")
        if name != self._name:
            theirs = _Amount(int(tokens), float(usd))
            self._others[name] = max(theirs, self._others.get(name, theirs))

    def _key(self, amount: _Amount) -> str:
        return f"{self._prefix}{self._name}_{amount.tokens}_{amount.usd!r}"
