"""The loop of a spec agent on one item: ask the model, run its tools, judge, and repair."""

import asyncio
import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import JsonValue, ValidationError

from pinfold import hashes
from pinfold.actions.action import Action
from pinfold.agents.invocation import Invocation, Rejected
from pinfold.agents.mcp import McpTool
from pinfold.documents.file import File, by_name
from pinfold.errors import UsageError
from pinfold.gate import parsing
from pinfold.gate.verdict import Verdict
from pinfold.models import pointers, unwrapping
from pinfold.models.attachments import Attachments
from pinfold.models.client import LiveRequest
from pinfold.models.messages import ANSWER_TOOL, Message, RequestSetup
from pinfold.recording.tools import Tool, as_json
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply, ToolCall, Violation, coded

# These are part of recorded requests: with other words, a resume would pay for those again.
_HELD = "Noted. This will be done once your final answer is accepted."
_DROPPED = "{} was not done."
_AGAIN = "Give this answer again once the tools have worked."
_ONE_ANSWER = "Ignored: give one final answer."

_CUT_OFF = coded("cut_off", "the answer ran out of room; be shorter")
_NO_SUCH_TOOL = coded("unknown_tool", "there is no such tool")
_NOT_JSON = coded("invalid_json", "the arguments are not JSON")
_NOT_FINITE = coded("not_finite", "a number is not finite")

_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


class _AdmittedCall(NamedTuple):
    tool: Tool | Action | McpTool
    arguments: dict[str, Any]
    entry: dict[str, Any]
    """The call as rules see it, in `calls`."""


class SpecLoop:
    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.agent = invocation, invocation.agent

    def _first_request(self) -> tuple[RequestSetup, list[Message]]:
        agent, render, context = self.agent, self.agent.templates, self.invocation.variables
        messages: list[Message] = []
        if agent.spec.retrieve and (turns := agent.spec.retrieve.as_turns):
            for doc in reversed(self.invocation.draft.retrieved):
                shown = context | {"doc": doc}
                messages.append({"role": "user", "text": render.text(turns.user, shown)})
                messages.append({"role": "assistant", "text": render.text(turns.assistant, shown)})
        attachments = Attachments(self.invocation.draft.item)
        messages += self._item_messages(attachments)
        assert agent.spec.instructions
        written_as = parsing.field_names(agent.output_model) if agent.spec.choices else {}
        choices = {written_as[name]: each for name, each in self.invocation.choices.items()}
        setup = RequestSetup(
            pointer=agent.pointer,
            instructions=render.prompt(agent.spec.instructions, context),
            tools=agent.tool_schemas,
            output=_with_choices(agent.output_schema, choices),
            attachments=attachments,
        )
        return setup, messages

    def _item_messages(self, attachments: Attachments) -> list[Message]:
        """The item's earlier turns, and then the user's message, unless the last turn is that."""
        spec, fields = self.agent.spec, dict(self.invocation.draft.item)
        turns = [] if spec.history is None else fields.pop(spec.history)
        earlier: list[Message] = [{"role": each["role"], "text": each["content"]} for each in turns]
        if spec.message is not None:
            text = self.agent.templates.text(spec.message, self.invocation.variables)
        else:
            shown = {name: by_name(each) for name, each in fields.items() if not _only_files(each)}
            text = _default_message(shown) if shown or not spec.sees else ""
        if attachments.files:
            return [*earlier, {"role": "user", "text": text, "files": attachments.references}]
        if spec.history is None or text.strip():
            return [*earlier, _user(text)]
        # A provider would take a last turn of the assistant's for the start of the answer.
        if not earlier or earlier[-1]["role"] != "user":
            raise UsageError(
                f'there is nothing to answer: "{spec.history}" does not end with a turn of the '
                'user\'s; add one, or give the agent a "message"'
            )
        return earlier

    async def answer(self) -> Verdict:
        invocation, history = self.invocation, list[Message | Reply]()
        invocation.evaluate_choices()
        setup, messages = self._first_request()
        prompt = "\n".join([setup.instructions, *(each["text"] for each in messages)])
        invocation.draft = replace(invocation.draft, prompt=prompt)
        request: dict[str, Any] = {
            "model": pointers.identity(setup.pointer),
            "instructions": setup.instructions,
            "tools": {tool["name"]: hashes.digest(tool) for tool in setup.tools},
            "output": _output_digest(self.agent.output_schema, invocation.choices),
        }
        while True:
            request["messages"] = messages
            history.extend(messages)
            response = await invocation.call_model(request, LiveRequest.of(setup, history))
            history.append(reply := Reply.model_validate(response))
            # A request holds its new messages and a digest of all before, so each is stored once.
            request = {"after": hashes.digest([request, response])}
            refused_before = len(invocation.refused)
            verdict, messages = await self._handle_reply(reply)
            if refused := invocation.refused[refused_before:]:
                invocation.use_repair(refused)
            elif verdict:
                return verdict

    async def _handle_reply(self, reply: Reply) -> tuple[Verdict | None, list[Message]]:
        """An accepted output if the reply holds one, and what to say next otherwise."""
        if reply.finish == "length":
            text = "".join([reply.text, *(call.arguments for call in reply.tool_calls)])
            feedback = self._refuse_answer(text, [Violation.of("cut-off", _CUT_OFF)])
            return None, [_result(call, feedback) for call in reply.tool_calls] or [_user(feedback)]
        if not reply.tool_calls:
            verdict, feedback = await self._judge(reply.text, reply.unwrapped)
            return verdict, [_user(feedback)]

        asked = [call for call in reply.tool_calls if call.name != ANSWER_TOOL]
        answers = [call for call in reply.tool_calls if call.name == ANSWER_TOOL]
        messages = await self._run_tools(asked)
        if not answers:
            return None, messages
        verdict, feedback = await self._judge(answers[0].arguments, answers[0].unwrapped)
        ignored = [_result(call, _ONE_ANSWER) for call in answers[1:]]
        return verdict, [*messages, _result(answers[0], feedback), *ignored]

    async def _judge(self, text: str, unwrapped: str | None) -> tuple[Verdict | None, str]:
        verdict = await self.invocation.judge(unwrapped or text)
        if verdict.violations:
            return None, self._refuse_answer(text, verdict.violations)
        return verdict, _AGAIN

    def _refuse_answer(self, text: str, violations: list[Violation]) -> str:
        """The actions asked for on the way are refused with it, and no rule may count them."""
        pending, calls = self.invocation.pending_actions, self.invocation.draft.calls
        dropped = [action.name for action, _ in pending]
        pending.clear()
        calls[:] = [call for call in calls if call["tool"] not in dropped]
        return "\n".join([self._refuse(text, violations), *map(_DROPPED.format, dropped)])

    def _refuse(self, text: str, violations: list[Violation]) -> str:
        """Record the refusal, and give the repair request for the model."""
        return str(Rejected(self.invocation.refuse(text, violations)))

    async def _run_tools(self, asked: list[ToolCall]) -> list[Message]:
        self.invocation.count("tool_calls", len(asked))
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

    def _admit(self, call: ToolCall) -> _AdmittedCall | str:
        """A call that may go ahead, or else what to tell the model."""
        written = f"{call.name}({call.arguments})"
        try:
            tool, arguments = self._bind(call)
            entry = self.invocation.admit(tool.name, as_json(arguments), written)
        except parsing.SchemaError as error:
            return self._refuse(written, error.violations)
        except Rejected as refusal:
            return str(refusal)
        return _AdmittedCall(tool, arguments, entry)

    def _bind(self, call: ToolCall) -> tuple[Tool | Action | McpTool, dict[str, Any]]:
        if (tool := self.agent.offered.get(call.name)) is None:
            raise parsing.SchemaError(_NO_SUCH_TOOL, rule="tools")
        try:
            given = parsing.json_object(call.unwrapped or call.arguments.strip() or "{}")
        except parsing.SchemaError:
            raise parsing.SchemaError(_NOT_JSON, rule="tools") from None
        try:
            arguments = tool.bind(given)
        except ValidationError as error:
            reasons = parsing.explain(error, parsing.names_in(self.agent.tool_schemas))
            raise parsing.SchemaError(*reasons, rule="tools") from None
        if not parsing.finite(arguments):
            raise parsing.SchemaError(_NOT_FINITE, rule="tools")
        return tool, arguments

    async def _run_tool(self, call: _AdmittedCall | str) -> str:
        if isinstance(call, str):
            return call
        result: JsonValue = _HELD
        if isinstance(call.tool, Action):
            self.invocation.pending_actions.append((call.tool, call.arguments))
        else:
            result = await call.tool.invoke(self.invocation.tape, call.arguments)
        call.entry["result"] = result
        return result if isinstance(result, str) else dumps(result)


def _only_files(value: object) -> bool:
    entries = value if isinstance(value, list) and value else [value]
    return all(isinstance(each, File) for each in entries)


def _default_message(fields: Mapping[str, Any]) -> str:
    match list(fields.values()):
        case [str(text)]:
            return text
    return dumps(fields)


def _editable(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy of an output's schema that has its fields at the top, even if it is recursive."""
    schema = copy.deepcopy(schema)
    if reference := schema.pop("$ref", None):
        schema |= copy.deepcopy(schema["$defs"][reference.rpartition("/")[2]])
    return schema


def _output_digest(schema: dict[str, Any], choices: Mapping[str, list[JsonValue]]) -> str:
    """Stands for the schema and the choices in a recorded request, so it must never change."""
    if choices:
        schema = _editable(schema)
    for name, allowed in choices.items():
        field = schema["properties"].get(name, {})
        (field.get("items", field) if field.get("type") == "array" else field)["enum"] = allowed
    return hashes.digest(schema)


def _with_choices(schema: dict[str, Any], choices: Mapping[str, list[JsonValue]]) -> dict[str, Any]:
    """The schema that the model is sent, which allows just what the gate's `choices` allow."""
    if not choices:
        return schema
    schema = _editable(schema)
    for name, allowed in choices.items():
        # A computed field is not the model's to write, and only the gate can hold it to choices.
        if name in schema["properties"]:
            field = schema["properties"][name]
            schema["properties"][name] = _narrowed(field, allowed, schema, is_entry=False)
    return schema


def _narrowed(
    field: dict[str, Any], allowed: list[JsonValue], root: dict[str, Any], *, is_entry: bool
) -> dict[str, Any]:
    """Each branch of a field's type, held to the choices of that type; a list's, in its entries."""
    branches = []
    for branch in unwrapping.alternatives(field, root):
        if branch.get("type") == "array" and not is_entry:
            narrow = partial(_narrowed, allowed=allowed, root=root, is_entry=True)
            if "prefixItems" in branch:
                branches.append(branch | {"prefixItems": list(map(narrow, branch["prefixItems"]))})
            else:
                branches.append(branch | {"items": narrow(branch.get("items", {}))})
            continue
        kinds = set(unwrapping.types_of(branch))
        if fitting := [each for each in allowed if kinds & _JSON_TYPES.get(type(each), kinds)]:
            branches.append(branch if kinds == {"null"} else branch | {"enum": fitting})
    if not branches:
        return field | {"enum": allowed}
    notes = {
        key: value for key, value in field.items() if key in ("title", "description", "default")
    }
    return (branches[0] if len(branches) == 1 else {"anyOf": branches}) | notes


def _user(text: str) -> Message:
    return {"role": "user", "text": text}


def _result(call: ToolCall, text: str) -> Message:
    return {"role": "tool", "text": text, "tool": call.name, "call": call.id}
