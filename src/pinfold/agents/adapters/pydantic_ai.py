"""The capability that records a project's own Pydantic AI agent, and applies its policy."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self, cast

from pydantic_ai import ModelRetry, RunContext, ToolFailed, messages
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    ModelSelectionContext,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from pinfold import hashes, threads
from pinfold.agents.adapters import functions
from pinfold.agents.invocation import Rejected
from pinfold.errors import UsageError
from pinfold.models import pointers
from pinfold.models.client import Connections, LiveRequest
from pinfold.models.messages import Message, Response
from pinfold.models.providers import conversion, sending
from pinfold.recording import tools
from pinfold.records.encoding import dumps
from pinfold.specs import Pointer

_Messages = list[messages.ModelMessage]

_NAME = "pinfold.capability"
_OWN_MODEL = (
    "a Pydantic AI agent with a model of its own cannot use batches; leave its model out, so that "
    "it gets the pointer's, or run with --live"
)
_MEDIA = (messages.BinaryContent, messages.FileUrl)


def capability() -> AbstractCapability[Any]:
    """For `Agent(capabilities=[…])`: record its model and tool calls, and hold them to the policy.

    An agent with no model gets the model pointer's. Outside Pinfold the capability does nothing.
    """
    return _Capability()


@dataclass
class _Capability(AbstractCapability[Any]):
    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_model(self) -> Any:
        return _select

    def _model_is_default(self) -> bool:
        """Our only use of a private API of Pydantic AI: another capability's model wins."""
        return True

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _RecordedModel(model) if functions.inside_pinfold() else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return _RecordedTools(toolset) if functions.inside_pinfold() else None

    async def before_run(self, ctx: RunContext[Any]) -> None:
        # Compaction calls the model from outside every wrapper, so it cannot be recorded.
        for other in ctx.capabilities.values() if functions.inside_pinfold() else ():
            compacts = type(other).compact_history is not AbstractCapability.compact_history
            if compacts and not other.is_bundled_default():
                _refuse(f"compaction; take {type(other).__name__} off the agent")


def _refuse(what: str) -> NoReturn:
    raise UsageError(f"{_NAME} cannot record {what}")


def _select(ctx: ModelSelectionContext[Any]) -> Model:
    if ctx.model is None:
        return _PointerModel(functions.current(_NAME).agent.pointer)
    chosen = isinstance(ctx.model, _PointerModel | _KeptOpenModel)
    return ctx.model if chosen or not functions.inside_pinfold() else _KeptOpenModel(ctx.model)


class _KeptOpenModel(WrapperModel):
    """A model that stays open: its connections belong to Pinfold's event loop, not to a run's."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass


class _PointerModel(Model):
    """Stands for the pointer's model, alike in a run and in a replay, which has no key for it."""

    def __init__(self, pointer: Pointer) -> None:
        super().__init__(profile=ModelProfile(supports_json_schema_output=True))
        self.pointer = pointer

    @property
    def model_name(self) -> str:
        return self.pointer.name

    @property
    def system(self) -> str:
        return self.pointer.provider

    def prepare_messages(self, messages: _Messages, *_: Any, **__: Any) -> _Messages:
        """That is left to the real model."""
        return messages

    async def request(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("a request that bypasses it")


class _RecordedModel(WrapperModel):
    async def request(
        self,
        messages: _Messages,
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> messages.ModelResponse:
        return await self._ask(messages, model_settings, model_request_parameters, stream=False)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: _Messages,
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        whole = await self._ask(messages, model_settings, model_request_parameters, stream=True)
        yield CompletedStreamedResponse(
            whole, model_request_parameters=model_request_parameters, replay_events=True
        )

    async def count_tokens(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("count_tokens; turn count_tokens_before_request off, and set limits.tokens")

    async def compact_messages(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("compact_messages")

    async def _ask(
        self,
        history: _Messages,
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        stream: bool,
    ) -> messages.ModelResponse:
        adapter, own = functions.current(_NAME), self.wrapped
        for tool in parameters.function_tools:
            adapter.check_allowed(tool.name)
        for native in parameters.native_tools:
            adapter.check_allowed(native.kind)
        pointer = own.pointer if isinstance(own, _PointerModel) else _pointer_for(own)
        merged = pointer.settings | _plain({**(own.settings or {}), **(settings or {})})
        # Headers may hold a key, and none of these changes what is asked.
        ignored = {"extra_headers", "timeout", "request_timeout", "max_retries"}
        kept = {key: value for key, value in merged.items() if key not in ignored}
        request = {
            "model": pointers.identity(pointer.model_copy(update={"settings": kept})),
            **_stable_request(history, parameters),
        }

        async def send(connections: Connections, target: Pointer, timeout: float) -> Response:
            model, sent = own, history
            if isinstance(own, _PointerModel):
                model = connections.model(target)
                sent = model.prepare_messages(history, parameters)
            # These may hold a key that is for the agent's own endpoint alone.
            private = () if target == pointer else ("extra_headers", "extra_query")
            overrides = {key: each for key, each in (settings or {}).items() if key not in private}
            streams = connections.can_stream and (stream or target.stream)
            asked = target.model_copy(update={"stream": streams})
            return await sending.exchange(
                model, asked, sent, parameters, overrides, timeout, adapter.agent.output_schema
            )

        live = LiveRequest(
            pointer,
            send,
            max_tokens=merged.get("max_tokens") or 0,
            not_in_batches="" if isinstance(own, _PointerModel) else _OWN_MODEL,
        )
        reply = await threads.result_of(adapter.call_model(request, live))
        return conversion.native_response(reply, text_is_json=parameters.output_object is not None)


def _pointer_for(model: Model) -> Pointer:
    return Pointer(provider=model.system, name=model.model_name)


def _plain(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda each: type(each).__name__)


def _stable_request(history: _Messages, parameters: ModelRequestParameters) -> dict[str, Any]:
    """What the model reads, without the times and generated ids that differ between equal runs."""
    output = parameters.output_object
    return {
        "instructions": "\n\n".join(part.content for part in parameters.instruction_parts or ()),
        "tools": {
            tool.name: hashes.digest([tool.description, tool.parameters_json_schema])
            for tool in [*parameters.function_tools, *parameters.output_tools]
        }
        | {tool.kind: hashes.digest(_plain(tool)) for tool in parameters.native_tools},
        "output": hashes.digest([parameters.output_mode, output and output.json_schema]),
        "messages": list(_turns(history)),
    }


def _turns(history: _Messages) -> Iterator[Message]:
    for message in history:
        for part in message.parts:
            content = getattr(part, "args" if part.part_kind.endswith("call") else "content", "")
            text = content if isinstance(content, str) else dumps(_plain(content))
            turn: Message = {"role": "user", "text": text}
            if message.kind == "response":
                turn["role"] = "assistant"
            elif isinstance(part, messages.SystemPromptPart):
                turn["role"] = "system"
            elif isinstance(part, messages.ToolReturnPart):
                turn["role"] = "tool"
            if tool := getattr(part, "tool_name", None):
                turn["tool"] = tool
            yield turn


class _RecordedTools(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        adapter, arguments = functions.current(_NAME), tools.as_json(tool_args)
        try:
            entry = adapter.admit(name, arguments)
        except Rejected as refusal:
            if adapter.error:
                raise
            raise ToolFailed(str(refusal)) from None
        run = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        if not (tool.tool_def.metadata or {}).get("recorded", True):
            entry["result"] = _plain(result := await run())
            return result

        async def produce() -> object:
            try:
                return _recordable(await run())
            except ModelRetry as error:
                return {"$retry": error.message}
            except ToolFailed as error:
                return {"$failed": error.message}

        tape = adapter.invocation.tape
        entry["result"] = result = await tape.acall("tool", name, arguments, produce)
        match result:
            case {"$retry": message}:
                raise ModelRetry(cast(str, message))
            case {"$failed": message}:
                raise ToolFailed(cast(str, message))
        return result


def _recordable(result: object) -> object:
    parts = result if isinstance(result, list) else [result]
    if any(isinstance(each, (messages.ToolReturn, *_MEDIA)) for each in parts):
        _refuse("a ToolReturn or a file as a tool's result; return what converts to JSON")
    return result
