"""One agent on one item: gather, ask, run tools, judge, repair. Every run and replay is this."""

import asyncio
import copy
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from pydantic import JsonValue, ValidationError

from pinfold.actions.action import Action
from pinfold.actions.performing import Performer
from pinfold.agents.agent import Agent
from pinfold.agents.conversation import ANSWER_TOOL, Conversation, History, Message, Send, Setup
from pinfold.artifacts import code
from pinfold.errors import UsageError
from pinfold.gate import shape
from pinfold.gate.draft import CONTEXT, Draft
from pinfold.gate.verdict import Verdict
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Diverged, Tape, in_thread
from pinfold.recording.tools import Tool, as_json
from pinfold.records.encoding import dumps
from pinfold.records.recording import Failure, Outcome, Refusal, Reply, ToolCall, Usage, Violation
from pinfold.specs import Budget

# These sentences are part of recorded requests: with other words, old runs would not replay.
_REPAIR = "That was not accepted:\n{}\nCorrect it and try again."
_HELD = "Noted. This will be done once your final answer is accepted."
_DROPPED = "{} was not done."
_AGAIN = "Give this answer again once the tools have worked."
_ONE_ANSWER = "Ignored: give one final answer."

_KEPT_CHARACTERS = 20_000


class Spending:
    """What the run has used so far, replayed calls included."""

    def __init__(self) -> None:
        self._tokens, self._usd = 0, 0.0
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self._tokens += usage.tokens
            self._usd += usage.cost or 0

    def spent(self, budget: Budget) -> str | None:
        if budget.tokens and self._tokens >= budget.tokens:
            return f"{budget.tokens:,} tokens"
        return f"${budget.usd:g}" if budget.usd and self._usd >= budget.usd else None


@dataclass(frozen=True)
class Services:
    send: Send
    performer: Performer
    spending: Spending = field(default_factory=Spending)


class _Admitted(NamedTuple):
    tool: Tool | Action
    arguments: dict[str, Any]
    entry: dict[str, Any]
    """The call as rules see it, in `calls`."""


class _Rejected(Exception):
    def __init__(self, violations: list[Violation]) -> None:
        self.violations = violations


async def answer(agent: Agent, item: Item, tape: Tape, services: Services) -> Outcome:
    return await _Answering(agent, tape, services).outcome(item)


class _Answering:
    def __init__(self, agent: Agent, tape: Tape, services: Services) -> None:
        self.agent, self.tape, self.services = agent, tape, services
        self.given = Draft({}, params=agent.params)
        self.choices: dict[str, list[JsonValue]] = {}
        self.usage = Usage()
        self.answered_by: dict[str, None] = {}
        self.refusals: list[Refusal] = []
        self.held: list[tuple[Action, dict[str, Any]]] = []
        self.tool_calls = 0

    async def outcome(self, item: Item) -> Outcome:
        ending: dict[str, Any]
        try:
            await self._gather(item)
            verdict = await self._converse()
            for action, arguments in self.held:
                cap = self.agent.policy.actions[action.name].max_per_run
                await self.services.performer.take(self.tape, action, arguments, cap)
            ending = {"status": "accepted", **vars(verdict)}
        except _Rejected as rejection:
            ending = {"status": "rejected", "violations": rejection.violations}
        except CallFailed as error:
            ending = {"status": "errored", "failure": error.failure}
        except Diverged:
            raise
        except Exception as error:
            message = f"the agent {self.agent.name} could not go on: {code.describe(error)}"
            ending = {"status": "errored", "failure": Failure(kind="exception", message=message)}
        return Outcome(
            step=self.tape.step,
            item=self.tape.item,
            refusals=self.refusals,
            usage=self.usage,
            answered_by=list(self.answered_by),
            **ending,
        )

    @property
    def _context(self) -> dict[str, Any]:
        return {name: getattr(self.given, name) for name in CONTEXT}

    async def _gather(self, item: Item) -> None:
        agent, render = self.agent, self.agent.templates
        self.given.item.update(agent.seen(item))
        for name, tool in agent.lookups.items():
            rendered = render.value(agent.spec.lookups[name].arguments, self._context)
            try:
                arguments = tool.bind(cast(dict[str, JsonValue], rendered))
            except ValidationError as error:
                reasons = "; ".join(shape.explain(error, tool.signature.parameters))
                raise UsageError(f"the item does not fit the lookup {name}: {reasons}") from None
            if violations := agent.gate.judge_call(tool.name, as_json(arguments), self.given):
                raise _Rejected(violations)
            self.given.tools[name] = await tool.invoke(self.tape, arguments)
        if retrieve := agent.spec.retrieve:
            query = render.text(retrieve.query, self._context)
            found = await self.tape.acall(
                "retrieval",
                retrieve.index,
                {"query": query, "k": retrieve.k, "index": agent.index_sha256},
                lambda: asyncio.wrap_future(
                    in_thread(lambda: agent.index.search(query, retrieve.k))
                ),
            )
            self.given.retrieved.extend(cast(list[dict[str, Any]], found))
        for name, expression in agent.spec.choices.items():
            allowed = render.value(expression, self._context)
            if not isinstance(allowed, list | dict):
                raise TypeError(f"the choices for {name} are not a list")
            if not allowed:
                raise _Rejected([Violation(rule="choices", message=f"{name} has no choices")])
            self.choices[name] = list({dumps(each): each for each in allowed}.values())

    def _opening(self) -> tuple[Setup, list[Message]]:
        agent, render, context = self.agent, self.agent.templates, self._context
        messages: list[Message] = []
        if agent.spec.retrieve and (turns := agent.spec.retrieve.as_turns):
            for doc in reversed(self.given.retrieved):
                shown = context | {"doc": doc}
                messages.append({"role": "user", "text": render.text(turns.user, shown)})
                messages.append({"role": "assistant", "text": render.text(turns.assistant, shown)})
        if agent.spec.message is not None:
            text = render.text(agent.spec.message, context)
        else:
            values = list(self.given.item.values())
            lone = len(values) == 1 and isinstance(values[0], str)
            text = values[0] if lone else dumps(self.given.item)
        setup = Setup(
            model=agent.spec.model,
            pointer=agent.pointer,
            instructions=render.prompt(agent.spec.instructions, context),
            tools=agent.tool_schemas,
            output=_narrowed(agent.output_schema, self.choices),
        )
        return setup, [*messages, {"role": "user", "text": text}]

    async def _converse(self) -> Verdict:
        setup, messages = self._opening()
        prompt = "\n".join([setup.instructions, *(each["text"] for each in messages)])
        self.given = replace(self.given, prompt=prompt)
        conversation = Conversation(setup, self.tape, self._send_within_budget)
        repairs = self.agent.policy.repairs
        while True:
            self._within("model_calls", self.usage.model_calls + 1)
            reply = await conversation.say(messages)
            self._count(reply)
            refused_before = len(self.refusals)
            verdict, messages = await self._respond_to(reply)
            refused = self.refusals[refused_before:]
            if verdict and not refused:
                return verdict
            violations = [each for refusal in refused for each in refusal.violations]
            final = any(each.rule in self.agent.unrepaired for each in violations)
            if final or (refused and (repairs := repairs - 1) < 0):
                raise _Rejected(violations)

    async def _send_within_budget(self, setup: Setup, history: History) -> Reply:
        if budget := self.services.spending.spent(self.agent.policy.budget):
            message = f"the run's budget of {budget} is spent"
            raise CallFailed(Failure(kind="stopped", message=message))
        return await self.services.send(setup, history)

    def _count(self, reply: Reply) -> None:
        self.usage += Usage.of(reply)
        self.services.spending.add(Usage.of(reply))
        self.answered_by[reply.model or "unknown"] = None
        self._within("tokens", self.usage.tokens)

    def _within(self, limit: str, used: int) -> None:
        most = getattr(self.agent.policy.limits, limit)
        if most is not None and used > most:
            message = f"the item needed more than {most:,} {limit.replace('_', ' ')}"
            raise _Rejected([Violation(rule=f"limits.{limit}", message=message)])

    async def _respond_to(self, reply: Reply) -> tuple[Verdict | None, list[Message]]:
        """An accepted output if the reply holds one, and what to say next otherwise."""
        if reply.finish == "length":
            text = "".join([reply.text, *(call.arguments for call in reply.tool_calls)])
            cut_off = Violation(rule="cut-off", message="the answer ran out of room; be shorter")
            feedback = self._refuse_answer(text, [cut_off])
            return None, [_result(call, feedback) for call in reply.tool_calls] or [_user(feedback)]
        if not reply.tool_calls:
            verdict, feedback = await self._judge(reply.text)
            return verdict, [_user(feedback)]

        asked = [call for call in reply.tool_calls if call.name != ANSWER_TOOL]
        answers = [call for call in reply.tool_calls if call.name == ANSWER_TOOL]
        messages = await self._run_tools(asked)
        if not answers:
            return None, messages
        verdict, feedback = await self._judge(answers[0].arguments)
        ignored = [_result(call, _ONE_ANSWER) for call in answers[1:]]
        return verdict, [*messages, _result(answers[0], feedback), *ignored]

    async def _judge(self, text: str) -> tuple[Verdict | None, str]:
        def judge() -> Verdict:
            return self.agent.gate.judge(text, self.given, self.choices)

        # A check may wait on a lookup, which must not hold up the other items.
        verdict = (
            await asyncio.wrap_future(in_thread(judge)) if self.agent.policy.checks else judge()
        )
        if verdict.violations:
            return None, self._refuse_answer(text, verdict.violations)
        return verdict, _AGAIN

    def _refuse_answer(self, text: str, violations: list[Violation]) -> str:
        """The actions asked for on the way are refused with it, and no rule may count them."""
        dropped = [action.name for action, _ in self.held]
        self.held.clear()
        self.given.calls[:] = [call for call in self.given.calls if call["tool"] not in dropped]
        return "\n".join([self._refuse(text, violations), *map(_DROPPED.format, dropped)])

    def _refuse(self, text: str, violations: list[Violation]) -> str:
        self.refusals.append(Refusal(text=text[:_KEPT_CHARACTERS], violations=violations))
        return _REPAIR.format("\n".join(f"- {each.message}" for each in violations))

    async def _run_tools(self, asked: list[ToolCall]) -> list[Message]:
        self.tool_calls += len(asked)
        self._within("tool_calls", self.tool_calls)
        # All are judged before any runs, so that a rule on `calls` counts those of this reply too.
        admitted = [self._admit(call) for call in asked]
        # All are awaited, and taken in the order asked, so that which ends first changes nothing.
        texts = await asyncio.gather(*map(self._run_tool, admitted), return_exceptions=True)
        messages = []
        for call, text in zip(asked, texts, strict=True):
            if isinstance(text, BaseException):
                raise text
            messages.append(_result(call, text))
        return messages

    def _admit(self, call: ToolCall) -> _Admitted | str:
        """A call that may go ahead, or else what to tell the model."""
        written = f"{call.name}({call.arguments})"
        if (tool := self.agent.tools.get(call.name)) is None:
            return self._refuse(written, _violations("tools", ["there is no such tool"]))
        try:
            arguments = tool.bind(shape.json_object(call.arguments.strip() or "{}"))
        except shape.Misshapen:
            return self._refuse(written, _violations("tools", ["the arguments are not JSON"]))
        except ValidationError as error:
            reasons = shape.explain(error, shape.names_in(self.agent.tool_schemas))
            return self._refuse(written, _violations("tools", reasons))
        if not shape.finite(arguments):
            return self._refuse(written, _violations("tools", ["a number is not finite"]))
        plain = as_json(arguments)
        if violations := self.agent.gate.judge_call(tool.name, plain, self.given):
            return self._refuse(written, violations)
        self.given.calls.append(entry := {"tool": tool.name, "arguments": plain, "result": None})
        return _Admitted(tool, arguments, entry)

    async def _run_tool(self, call: _Admitted | str) -> str:
        if isinstance(call, str):
            return call
        result: JsonValue = _HELD
        if isinstance(call.tool, Action):
            self.held.append((call.tool, call.arguments))
        else:
            result = await call.tool.invoke(self.tape, call.arguments)
        call.entry["result"] = result
        return result if isinstance(result, str) else dumps(result)


def _narrowed(schema: dict[str, Any], choices: Mapping[str, list[JsonValue]]) -> dict[str, Any]:
    if not choices:
        return schema
    schema = copy.deepcopy(schema)
    if reference := schema.pop("$ref", None):
        schema |= copy.deepcopy(schema["$defs"][reference.rpartition("/")[2]])
    for name, allowed in choices.items():
        # A computed field is not the model's to write, and only the gate can hold it to choices.
        field = schema["properties"].get(name, {})
        (field["items"] if field.get("type") == "array" else field)["enum"] = allowed
    return schema


def _violations(rule: str, messages: Iterable[str]) -> list[Violation]:
    return [Violation(rule=rule, message=message) for message in messages]


def _user(text: str) -> Message:
    return {"role": "user", "text": text}


def _result(call: ToolCall, text: str) -> Message:
    return {"role": "tool", "text": text, "tool": call.name, "call": call.id}
