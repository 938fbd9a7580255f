"""One agent's work on one item, whoever does the talking: what it may see, use and give back."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic import JsonValue, ValidationError

from pinfold.actions.action import Action
from pinfold.actions.runner import ActionRunner
from pinfold.agents.agent import Agent
from pinfold.agents.budgets import Spending
from pinfold.agents.conversation import Send
from pinfold.agents.tracing import Tracer
from pinfold.artifacts import code
from pinfold.errors import UsageError
from pinfold.gate import parsing
from pinfold.gate.draft import CONTEXT, Draft
from pinfold.gate.verdict import Verdict
from pinfold.items import Item
from pinfold.models.client import ModelClient
from pinfold.recording.tape import CallFailed, Diverged, Tape
from pinfold.recording.tools import as_json
from pinfold.records.encoding import dumps
from pinfold.records.recording import Failure, Outcome, Refusal, Reply, Usage, Violation
from pinfold.threads import in_thread

# This is part of recorded requests: with other words, old runs would not replay.
_REPAIR = "That was not accepted:\n{}\nCorrect it and try again."

_KEPT_CHARACTERS = 20_000


@dataclass(frozen=True)
class Services:
    send: Send
    performer: ActionRunner
    spending: Spending = field(default_factory=Spending)
    models: ModelClient | None = None
    """For the requests that a function makes itself. A replay has none."""
    tracer: Tracer | None = None


class Rejected(Exception):
    """Its text is what to tell a model that may try again."""

    def __init__(self, violations: list[Violation]) -> None:
        super().__init__(_REPAIR.format("\n".join(f"- {each.message}" for each in violations)))
        self.violations = violations


class Invocation:
    def __init__(self, agent: Agent, tape: Tape, services: Services) -> None:
        self.agent, self.tape, self.services = agent, tape, services
        self.given = Draft({}, params=agent.params)
        self.choices: dict[str, list[JsonValue]] = {}
        self.refusals: list[Refusal] = []
        self.held: list[tuple[Action, dict[str, Any]]] = []
        self._usage = Usage()
        self._answered_by: dict[str, None] = {}
        self._used = {"model_calls": 0, "tool_calls": 0}
        self._repairs = agent.policy.repairs

    async def outcome(self, item: Item, conduct: Callable[[], Awaitable[Verdict]]) -> Outcome:
        """`conduct` gets an output through the gate, or raises."""
        ending: dict[str, Any]
        try:
            await self._gather(item)
            verdict = await conduct()
            for action, arguments in self.held:
                await self._take(action, arguments)
            ending = {"status": "accepted", **vars(verdict)}
        except Rejected as rejection:
            ending = {"status": "rejected", "violations": rejection.violations}
        except CallFailed as error:
            ending = {"status": "errored", "failure": error.failure}
        except Diverged:
            raise
        except (Exception, SystemExit) as error:
            message = f"the agent {self.agent.name} could not go on: {code.describe_error(error)}"
            ending = {"status": "errored", "failure": Failure(kind="exception", message=message)}
        return Outcome(
            step=self.tape.step,
            item=self.tape.item,
            refusals=self.refusals,
            usage=self._usage,
            answered_by=list(self._answered_by),
            **ending,
        )

    async def _take(self, action: Action, arguments: dict[str, Any]) -> None:
        cap = self.agent.policy.actions[action.name].max_per_run
        try:
            await self.services.performer.take(self.tape, action, arguments, cap)
        except CallFailed as error:
            # The policy's tolerance is for answers. One failed effect must fail the run.
            raise CallFailed(Failure(kind="stopped", message=error.failure.message)) from None

    @property
    def context(self) -> dict[str, Any]:
        return {name: getattr(self.given, name) for name in CONTEXT}

    async def _gather(self, item: Item) -> None:
        agent, render = self.agent, self.agent.templates
        self.given.item.update(agent.seen(item))
        for name, tool in agent.lookups.items():
            rendered = render.value(agent.spec.lookups[name].arguments, self.context)
            try:
                arguments = tool.bind(cast(dict[str, JsonValue], rendered))
            except ValidationError as error:
                reasons = "; ".join(parsing.explain(error, tool.signature.parameters))
                raise UsageError(f"the item does not fit the lookup {name}: {reasons}") from None
            if violations := agent.gate.judge_call(tool.name, as_json(arguments), self.given):
                raise Rejected(violations)
            self.given.tools[name] = await tool.invoke(self.tape, arguments)
        if retrieve := agent.spec.retrieve:
            await self.retrieve(
                retrieve.index, render.text(retrieve.query, self.context), retrieve.k
            )

    async def retrieve(self, name: str, query: str, k: int) -> list[dict[str, Any]]:
        index = self.agent.index(name)
        found = await self.tape.acall(
            "retrieval",
            name,
            {"query": query, "k": k, "index": self.agent.index_sha256(name)},
            lambda: asyncio.wrap_future(in_thread(lambda: index.search(query, k))),
        )
        self.given.retrieved.extend(hits := cast(list[dict[str, Any]], found))
        return hits

    def settle_choices(self) -> None:
        for name, expression in self.agent.spec.choices.items():
            allowed = self.agent.templates.value(expression, self.context)
            if not isinstance(allowed, list | dict):
                raise TypeError(f"the choices for {name} are not a list")
            if not allowed:
                raise Rejected([Violation(rule="choices", message=f"{name} has no choices")])
            self.choices[name] = list({dumps(each): each for each in allowed}.values())

    def use(self, limit: str, amount: int = 1) -> None:
        self._used[limit] += amount
        self._within(limit, self._used[limit])

    def count(self, reply: Reply) -> None:
        self._usage += Usage.of(reply)
        self._answered_by[reply.model or "unknown"] = None
        self._within("tokens", self._usage.tokens)

    def _within(self, limit: str, used: int) -> None:
        most = getattr(self.agent.policy.limits, limit)
        if most is not None and used > most:
            message = f"the item needed more than {most:,} {limit.replace('_', ' ')}"
            raise Rejected([Violation(rule=f"limits.{limit}", message=message)])

    async def pay_for(self, request: Callable[[], Awaitable[Reply]]) -> Reply:
        """Make a live request, if the budget allows."""
        if budget := await self.services.spending.spent(self.agent.policy.budget):
            message = f"the run's budget of {budget} is spent"
            raise CallFailed(Failure(kind="stopped", message=message))
        reply = await request()
        self.services.spending.add(Usage.of(reply))
        return reply

    async def judge(self, text: str) -> Verdict:
        def judge() -> Verdict:
            return self.agent.gate.judge(text, self.given, self.choices)

        # A check may wait on a lookup, which must not hold up the other items.
        return await asyncio.wrap_future(in_thread(judge)) if self.agent.policy.checks else judge()

    def refuse(self, text: str, violations: list[Violation]) -> str:
        """Note what was turned down, and say so in words for the model."""
        self.refusals.append(Refusal(text=text[:_KEPT_CHARACTERS], violations=violations))
        return str(Rejected(violations))

    def repair(self, violations: list[Violation]) -> None:
        """Use up one more try, or reject the item."""
        self._repairs -= 1
        if self._repairs < 0 or any(each.rule in self.agent.unrepaired for each in violations):
            raise Rejected(violations)
