"""One invocation of an agent on one item: its lookups, limits, budget, repairs and actions.

A spec's loop and a project's own function both work through it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, cast

from pydantic import JsonValue, ValidationError

from pinfold import threads
from pinfold.actions.action import Action
from pinfold.actions.runner import ActionRunner
from pinfold.agents import conversation
from pinfold.agents.agent import Agent
from pinfold.agents.budgets import Spending, unenforceable
from pinfold.agents.limits import Meter
from pinfold.agents.tool_actions import ToolActions
from pinfold.artifacts import code
from pinfold.documents import UnreadableDocument
from pinfold.documents.file import check_usable, files_in, hashes_in, restore
from pinfold.errors import UsageError
from pinfold.gate import parsing
from pinfold.gate.draft import CONTEXT, Draft
from pinfold.gate.verdict import Verdict
from pinfold.items import Item
from pinfold.models import embeddings, pointers, prices
from pinfold.models.attachments import CHARACTERS_PER_PAGE
from pinfold.models.client import LiveRequest, ModelClient
from pinfold.recording import inline_files
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import CallFailed, Tape, failure_of
from pinfold.recording.tools import as_json
from pinfold.recording.waiting import Pending
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome, Reply, Violation, coded

if TYPE_CHECKING:
    from pinfold.agents.batching import Batching

_SIBLING_SECONDS = 0.02
"""Once an item waits it asks nothing more, so requests that a function makes at once get this."""

# This is part of recorded requests: with other words, a resume would pay for its repairs again.
_REPAIR = "That was not accepted:\n{}\nCorrect it and try again."


class RunResources(Protocol):
    """The parts of the engine's `RunContext` that an agent uses."""

    models: ModelClient | None
    actions: ActionRunner
    spending: Spending
    batching: "Batching | None"


class AgentLoop(Protocol):
    async def answer(self) -> Verdict:
        """Get an output through the gate, or raise."""


class Rejected(Exception):
    """Its text is what to tell a model that may try again."""

    def __init__(self, violations: list[Violation]) -> None:
        super().__init__(_REPAIR.format("\n".join(f"- {each.message}" for each in violations)))
        self.violations = violations


async def _load_files(live: LiveRequest) -> None:
    """A bad file is the call's recorded failure, so a replay finds it without the file."""
    if (attachments := live.attachments) and attachments.files and not attachments.parts:
        try:
            await threads.to_thread(lambda: attachments.load(live.pointer))
        except UnreadableDocument as error:
            raise CallFailed(failure_of(error, str(error))) from None


class Invocation:
    """`review` asks the policy's judges about a draft. An agent that has any needs it."""

    def __init__(
        self,
        agent: Agent,
        tape: Tape,
        run: RunResources,
        meter: Meter | None = None,
        review: Callable[[Draft], Awaitable[list[Violation]]] | None = None,
    ) -> None:
        assert review or not agent.judges
        self.agent, self.tape, self.run = agent, tape, run
        self._batching = run.batching
        self._meter, self._review = meter or Meter(agent.policy), review
        self.draft = Draft({}, params=agent.params)
        self.choices: dict[str, list[JsonValue]] = {}
        self.pending_actions: list[tuple[Action, dict[str, Any]]] = []
        """Those that the model asked for. They are taken once its answer is accepted."""
        self.refused: list[Violation] = []
        """All that its own gate has found so far. The tape has its judges' too."""
        self._answered_by: dict[str, None] = {}
        self._last_tokens = 0
        self._repairs_left = agent.policy.repairs

    async def outcome(self, item: Item, loop: "Callable[[Invocation], AgentLoop]") -> Outcome:
        """Run the agent on the item. Every run and every replay is this."""
        fields: dict[str, Any]
        try:
            await self._gather_context(item)
            verdict = await loop(self).answer()
            if self.pending_actions:
                verdict = await self._take_actions(item, verdict)
            fields = {"status": "accepted", **vars(verdict)}
        except Rejected as rejection:
            fields = {"status": "rejected", "violations": rejection.violations}
        except CallFailed as error:
            fields = {"status": "errored", "failure": error.failure}
        except Diverged:
            raise
        except (Exception, SystemExit) as error:
            cause = code.describe_error(error)
            message = f"the agent {self.agent.name} could not go on: {cause}"
            failure = failure_of(error, message, f"raised:{cause}")
            fields = {"status": "errored", "failure": failure}
        fields |= {"usage": self._meter.usage, "answered_by": list(self._answered_by)}
        fields["fallbacks"] = sorted(self._meter.fallbacks)
        return Outcome(step=self.tape.step, item=item.id, refusals=self.tape.refusals, **fields)

    async def _take_actions(self, item: Item, verdict: Verdict) -> Verdict:
        asked = self.pending_actions, self.draft, self.choices
        actions = ToolActions.of(self.agent, self.tape, item, verdict, *asked)
        if (verdict := await actions.take(self.run.actions, self.tape, verdict)).violations:
            raise Rejected(verdict.violations)
        return verdict

    @property
    def variables(self) -> dict[str, Any]:
        """What templates see."""
        return {name: getattr(self.draft, name) for name in CONTEXT}

    async def _gather_context(self, item: Item) -> None:
        agent, render = self.agent, self.agent.templates
        self.draft.item.update(agent.visible_fields(item))
        for file in files_in(self.draft.item):
            check_usable(file)
        self.tape.file_hashes = [*dict.fromkeys(self.tape.file_hashes + hashes_in(self.draft.item))]
        if (field := agent.spec.history) is not None:
            self.draft.item[field] = conversation.read_turns(self.draft.item[field], field)
        for name, tool in agent.lookups.items():
            rendered = render.value(agent.spec.lookups[name].arguments, self.variables)
            try:
                arguments = tool.bind(restore(rendered, hashes_in(self.draft.item)))
            except ValidationError as error:
                reasons = "; ".join(parsing.explain(error, tool.signature.parameters))
                raise UsageError(f"the item does not fit the lookup {name}: {reasons}") from None
            if violations := agent.gate.judge_call(tool.name, as_json(arguments), self.draft):
                raise Rejected(violations)
            self.draft.tools[name] = await tool.invoke(self.tape, arguments)
        if spec := agent.spec.retrieve:
            await self.retrieve(spec.index, render.text(spec.query, self.variables), spec.k)

    async def retrieve(self, name: str, query: str, k: int) -> list[dict[str, Any]]:
        index, embedder = self.agent.indexes[name], self.agent.embedder_of(name)
        vector = await self._embed(embedder, query) if embedder and k and query.strip() else None
        found = await self.tape.acall(
            "retrieval",
            name,
            {"query": query, "k": k, "index": self.agent.index_sha256(name)},
            lambda: threads.to_thread(lambda: index.search(query, k, vector)),
        )
        self.draft.retrieved.extend(hits := cast(list[dict[str, Any]], found))
        return hits

    async def _embed(self, name: str, query: str) -> bytes:
        """It counts in the usage and the budget, but is no turn of the agent's own model."""
        pointer = self.agent.pointers[name]
        request: JsonValue = {"model": pointers.identity(pointer), "embed": query}
        live = embeddings.live_request(pointer, [query], "query")
        reply = Reply.model_validate(await self._paid_call(name, request, live))
        self._account_for(reply)
        return embeddings.vectors_of(reply)[0]

    def evaluate_choices(self) -> None:
        for name, expression in self.agent.spec.choices.items():
            allowed = self.agent.templates.value(expression, self.variables)
            if not isinstance(allowed, list | dict):
                raise TypeError(f"the choices for {name} are not a list")
            if not allowed:
                message = coded(f"empty:{name}", f"{name} has no choices")
                raise Rejected([Violation.of("choices", message)])
            self.choices[name] = list({dumps(each): each for each in allowed}.values())

    def count(self, limit: str, amount: int = 1) -> None:
        """Count model calls or tool calls against the policy's limit."""
        self._meter.count(limit, amount)
        if violations := self._meter.exceeded(limit):
            raise Rejected(violations)

    async def call_model(self, request: JsonValue, live: LiveRequest) -> JsonValue:
        """One model call, as its recorded `Reply`. `live` is sent if the recording lacks it."""
        self.count("model_calls")
        response = await self._paid_call(self.agent.spec.model, request, live)
        reply = Reply.model_validate(response)
        if reply.model or not reply.rejection:
            self._answered_by[reply.model or "unknown"] = None
        self._last_tokens = reply.input_tokens + reply.output_tokens
        self._account_for(reply)
        return response

    async def _paid_call(self, pointer: str, request: JsonValue, live: LiveRequest) -> JsonValue:
        async def send() -> Reply:
            assert self.run.models
            if self._batching and (stored := await self._stored_reply(live)):
                return stored  # It was counted against the budget when it was collected.
            for policy in self._meter.policies:
                if refusal := await self.run.spending.refusal(policy, self.tape.step):
                    raise CallFailed(refusal)
            await _load_files(live)
            characters = self._characters(request, live)
            await self._wait_for_batch(live, characters)
            reply = await self.run.models.call(live, characters, self.tape.time_limit)
            reply = prices.mark_unmetered(reply, live.pointer, request)
            self.run.spending.add(self.tape.step, reply)
            return reply

        return await self.tape.acall("model", pointer, request, send)

    async def _stored_reply(self, live: LiveRequest) -> Reply | None:
        assert self._batching
        with self.tape.time_limit.paused():
            return await self._batching.stored_reply(live, lambda: _load_files(live))

    async def _wait_for_batch(self, live: LiveRequest, characters: int) -> None:
        """Returns only where the call is to be made live."""
        if not (batching := self._batching):
            return
        with self.tape.time_limit.paused():
            request = await batching.request(live, self.tape, self._meter.policies, characters)
            if request is None:
                return
            if self.agent.function:
                await asyncio.sleep(_SIBLING_SECONDS)
        batching.check_repeatable(self.tape, self._meter.policies[0].limits.model_calls)
        raise Pending("batch", request.model_dump(mode="json", exclude_defaults=True))

    def _characters(self, request: JsonValue, live: LiveRequest) -> int:
        """The request's size for the throttle, in which a file counts by its pages."""
        text = dumps(self.tape.without_files(request))
        size = len(text) + inline_files.pages_in(text) * CHARACTERS_PER_PAGE
        if isinstance(request, dict) and "after" in request:  # It holds only what is new.
            return size + self._last_tokens * 4
        return size + (live.attachments.characters if live.attachments else 0)

    def _account_for(self, reply: Reply) -> None:
        """Add its usage, and raise if it ends the item."""
        self._meter.add(reply)
        for policy in self._meter.policies:
            if failure := unenforceable(policy, self.tape.step, reply):
                raise CallFailed(failure)
        if reply.rejection:  # No repair is tried, since it would only get the same reply.
            raise Rejected([reply.rejection])
        if violations := self._meter.exceeded("tokens"):
            raise Rejected(violations)

    def admit(self, tool: str, arguments: JsonValue, written: str) -> dict[str, Any]:
        """Judge a tool call, and give its entry in the rules' `calls`. Raises `Rejected`."""
        if violations := self.agent.gate.judge_call(tool, arguments, self.draft):
            raise Rejected(self.refuse(written, violations))
        self.draft.calls.append(entry := {"tool": tool, "arguments": arguments, "result": None})
        return entry

    async def judge(self, text: str) -> Verdict:
        def judge() -> Verdict:
            return self.agent.gate.judge(text, self.draft, self.choices)

        # A check may wait on a lookup, which must not hold up the other items.
        verdict = await threads.to_thread(judge) if self.agent.policy.checks else judge()
        if self._review and verdict.output is not None:
            violations = await self._review(replace(self.draft, output=verdict.output))
            return Verdict(violations=violations) if violations else verdict
        return verdict

    def refuse(self, text: str, violations: list[Violation]) -> list[Violation]:
        """Record that the gate has refused `text`. Returns the violations as they are recorded."""
        # On the tape, a judge's own mistakes must not pass for those of the agent that it judges.
        prefix = f"{self.agent.name}/" if self._meter.is_nested else ""
        named = [each.model_copy(update={"rule": prefix + each.rule}) for each in violations]
        recorded = [
            each.model_copy(update={"rule": each.rule.removeprefix(prefix)})
            for each in self.tape.record_refusal(text, named)
        ]
        self.refused += recorded
        return recorded

    def use_repair(self, violations: list[Violation]) -> None:
        """Reject the item if it has no repair left."""
        self._repairs_left -= 1
        if self._repairs_left < 0 or any(each.rule in self.agent.unrepaired for each in violations):
            raise Rejected(violations)
