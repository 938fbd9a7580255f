"""Pinfold's requests and replies as Pydantic AI's, and back."""

import json
import re
from dataclasses import replace
from typing import Any, cast

import pydantic_ai
from pydantic_ai import messages
from pydantic_ai.models import (
    ModelRequestParameters,
)
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from pinfold.models import prices, unwrapping
from pinfold.models.messages import ANSWER_TOOL, History, Message, RequestSetup
from pinfold.models.providers.connecting import EXTRAS
from pinfold.records.recording import Reply, ToolCall
from pinfold.specs import Pointer


def native_parameters(pointer: Pointer, setup: RequestSetup) -> ModelRequestParameters:
    mode = pointer.output_mode or "auto"
    schema = {key: value for key, value in setup.output.items() if key != "description"}
    description = setup.output.get("description")
    return ModelRequestParameters(
        function_tools=[
            ToolDefinition(
                name=tool["name"],
                description=tool["description"],
                parameters_json_schema=tool["parameters"],
            )
            for tool in setup.tools
        ],
        output_mode=mode,
        output_object=OutputObjectDefinition(schema, schema.get("title"), description),
        output_tools=[
            ToolDefinition(
                name=ANSWER_TOOL,
                description=description or "Give the final answer.",
                parameters_json_schema=schema,
                kind="output",
            )
        ],
        allow_text_output=mode != "tool",
    )


def with_strictness(pointer: Pointer, parameters: ModelRequestParameters) -> ModelRequestParameters:
    """Turn OpenAI's strict mode off for the schemas whose enums it would refuse."""
    if pointer.provider.split("-")[0] in EXTRAS:
        return parameters

    def loosened(definition: Any, schema: dict[str, Any]) -> Any:
        refused = definition.strict is None and not _enums_can_be_strict(schema)
        return replace(definition, strict=False) if refused else definition

    output = parameters.output_object
    return replace(
        parameters,
        output_object=output and loosened(output, output.json_schema),
        output_tools=[loosened(t, t.parameters_json_schema) for t in parameters.output_tools],
        function_tools=[loosened(t, t.parameters_json_schema) for t in parameters.function_tools],
    )


def _enums_can_be_strict(schema: dict[str, Any]) -> bool:
    """OpenAI takes 1,000 values in all, 15,000 characters in an enum of over 250, and no quote."""
    found = (each.get("enum") for each in unwrapping.objects_in(schema))
    enums = [list(map(str, values)) for values in found if isinstance(values, list)]
    return sum(map(len, enums)) <= 1000 and not any(
        re.search(r'["\\\x00-\x1f]', text := "".join(values))
        or len(text) > (15_000 if len(values) > 250 else 100_000)
        for values in enums
    )


def native_messages(setup: RequestSetup, history: History) -> list[messages.ModelMessage]:
    sent: list[messages.ModelMessage] = []
    for turn in history:
        if isinstance(turn, Reply):
            sent.append(native_response(turn))
        elif turn["role"] == "assistant":
            sent.append(messages.ModelResponse([messages.TextPart(turn["text"])]))
        else:
            part: messages.ModelRequestPart = (
                messages.ToolReturnPart(turn["tool"], turn["text"], turn["call"])
                if turn["role"] == "tool"
                else messages.UserPromptPart(_user_content(setup, turn))
            )
            same = isinstance(sent[-1], messages.ModelRequest) if sent else False
            before = cast(Any, sent.pop()).parts if same else []
            sent.append(
                messages.ModelRequest([*before, part], instructions=setup.instructions or None)
            )
    return sent


def _user_content(setup: RequestSetup, turn: Message) -> str | list[messages.UserContent]:
    if "files" not in turn:
        return turn["text"]
    # The files come first, as the providers advise. Several refuse a blank text.
    parts = [*setup.attachments.parts, *([turn["text"]] if turn["text"].strip() else [])]
    if all(isinstance(part, str) for part in parts):  # A text-only server may take no list.
        return "\n\n".join(map(str, parts))
    return [
        part
        if isinstance(part, str)
        else messages.BinaryContent(part.data, media_type=part.media_type)
        for part in parts
    ]


def native_response(reply: Reply, *, text_is_json: bool = False) -> messages.ModelResponse:
    """Pydantic AI's message, with what `reply` has unwrapped in place of the original."""
    native = cast(dict[str, Any], reply.native)["message"]
    [response] = messages.ModelMessagesTypeAdapter.validate_json(json.dumps([native]))
    assert isinstance(response, messages.ModelResponse)
    for part, call in zip(response.tool_calls, reply.tool_calls, strict=False):
        part.args = call.unwrapped or part.args
    if text_is_json and reply.unwrapped:
        others = [part for part in response.parts if not isinstance(part, messages.TextPart)]
        response.parts = [*others, messages.TextPart(reply.unwrapped)]
    return response


def to_reply(pointer: Pointer, response: messages.ModelResponse) -> Reply:
    [native] = messages.ModelMessagesTypeAdapter.dump_python(
        [response], mode="json", exclude_none=True
    )
    return Reply(
        text=response.text or "",
        tool_calls=[
            ToolCall(
                id=call.tool_call_id,
                name=call.tool_name,
                arguments=call.args if isinstance(call.args, str) else json.dumps(call.args or {}),
            )
            for call in response.tool_calls
        ],
        finish=response.finish_reason,
        model=response.model_name,
        **prices.usage_of_response(pointer, response),
        native={"pydantic_ai": pydantic_ai.__version__, "message": native},
    )
