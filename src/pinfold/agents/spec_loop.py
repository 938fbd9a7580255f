"""One agent on one item: ask, run tools, judge, repair. Every run and replay is this."""

import asyncio
import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import JsonValue, ValidationError

from pinfold.actions.action import Action
from pinfold.agents.adapters.functions import FunctionAgent
from pinfold.agents.agent import Agent
from pinfold.agents.conversation import ANSWER_TOOL, Conversation, History, Message, Setup
from pinfold.agents.invocation import Invocation, Services
from pinfold.agents.mcp import InvalidArguments, McpTool
from pinfold.gate import parsing
from pinfold.gate.verdict import Verdict
from pinfold.items import Item
from pinfold.recording.tape import Tape
from pinfold.recording.tools import Tool, as_json
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome, Reply, ToolCall, Violation

# These sentences are part of recorded requests: with other words, old runs would not replay.
_HELD = "Noted. This will be done once your final answer is accepted."
_DROPPED = "{} was not done."
_AGAIN = "Give this answer again once the tools have worked."
_ONE_ANSWER = "Ignored: give one final answer."


class _Admitted(NamedTuple):
    tool: Tool | Action | McpTool
    arguments: dict[str, Any]
    entry: dict[str, Any]
    """The call as rules see it, in `calls`."""


async def answer(agent: Agent, item: Item, tape: Tape, services: Services) -> Outcome:
    case = Invocation(agent, tape, services)
    speaker = FunctionAgent(case, agent.function) if agent.function else _Dialogue(case)
    work = case.outcome(item, speaker.conduct)
    if services.tracer:
        return await services.tracer.agent(agent.name, agent.spec.model, tape, work)
    return await work


class _Dialogue:
    """The turns that a spec's model and its gate take."""

    def __init__(self, case: Invocation) -> None:
        self.case, self.agent = case, case.agent

    def _opening(self) -> tuple[Setup, list[Message]]:
        agent, render, context = self.agent, self.agent.templates, self.case.context
        messages: list[Message] = []
        if agent.spec.retrieve and (turns := agent.spec.retrieve.as_turns):
            for doc in reversed(self.case.given.retrieved):
                shown = context | {"doc": doc}
                messages.append({"role": "user", "text": render.text(turns.user, shown)})
                messages.append({"role": "assistant", "text": render.text(turns.assistant, shown)})
        if agent.spec.message is not None:
            text = render.text(agent.spec.message, context)
        else:
            values = list(self.case.given.item.values())
            lone = len(values) == 1 and isinstance(values[0], str)
            text = values[0] if lone else dumps(self.case.given.item)
        assert agent.spec.instructions
        setup = Setup(
            model=agent.spec.model,
            pointer=agent.pointer,
            instructions=render.prompt(agent.spec.instructions, context),
            tools=agent.tool_schemas,
            output=_narrowed(agent.output_schema, self.case.choices),
        )
        return setup, [*messages, {"role": "user", "text": text}]

    async def conduct(self) -> Verdict:
        case = self.case
        case.settle_choices()
        setup, messages = self._opening()
        prompt = "\n".join([setup.instructions, *(each["text"] for each in messages)])
        case.given = replace(case.given, prompt=prompt)
        conversation = Conversation(setup, case.tape, self._send_within_budget)
        while True:
            case.use("model_calls")
            reply = await conversation.say(messages)
            case.count(reply)
            refused_before = len(case.refusals)
            verdict, messages = await self._respond_to(reply)
            if refused := case.refusals[refused_before:]:
                case.repair([each for refusal in refused for each in refusal.violations])
            elif verdict:
                return verdict

    async def _send_within_budget(self, setup: Setup, history: History) -> Reply:
        return await self.case.pay_for(lambda: self.case.services.send(setup, history))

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
        verdict = await self.case.judge(text)
        if verdict.violations:
            return None, self._refuse_answer(text, verdict.violations)
        return verdict, _AGAIN

    def _refuse_answer(self, text: str, violations: list[Violation]) -> str:
        """The actions asked for on the way are refused with it, and no rule may count them."""
        dropped = [action.name for action, _ in self.case.held]
        self.case.held.clear()
        self.case.given.calls[:] = [
            call for call in self.case.given.calls if call["tool"] not in dropped
        ]
        return "\n".join([self.case.refuse(text, violations), *map(_DROPPED.format, dropped)])

    async def _run_tools(self, asked: list[ToolCall]) -> list[Message]:
        self.case.use("tool_calls", len(asked))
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
        if (tool := self.agent.offered.get(call.name)) is None:
            return self.case.refuse(written, _violations("tools", ["there is no such tool"]))
        try:
            arguments = tool.bind(parsing.json_object(call.arguments.strip() or "{}"))
        except parsing.SchemaError:
            return self.case.refuse(written, _violations("tools", ["the arguments are not JSON"]))
        except InvalidArguments as error:
            return self.case.refuse(written, _violations("tools", error.reasons))
        except ValidationError as error:
            reasons = parsing.explain(error, parsing.names_in(self.agent.tool_schemas))
            return self.case.refuse(written, _violations("tools", reasons))
        if not parsing.finite(arguments):
            return self.case.refuse(written, _violations("tools", ["a number is not finite"]))
        plain = as_json(arguments)
        if violations := self.agent.gate.judge_call(tool.name, plain, self.case.given):
            return self.case.refuse(written, violations)
        self.case.given.calls.append(
            entry := {"tool": tool.name, "arguments": plain, "result": None}
        )
        return _Admitted(tool, arguments, entry)

    async def _run_tool(self, call: _Admitted | str) -> str:
        if isinstance(call, str):
            return call
        result: JsonValue = _HELD
        if isinstance(call.tool, Action):
            self.case.held.append((call.tool, call.arguments))
        else:
            result = await call.tool.invoke(self.case.tape, call.arguments)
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
