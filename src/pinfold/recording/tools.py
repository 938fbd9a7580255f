"""How a project's own code reads from outside: tools, the time, and random numbers."""

import copy
import functools
import inspect
import random as _random
import typing
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, ParamSpec, Protocol, TypeVar, runtime_checkable

from pydantic import JsonValue, TypeAdapter
from pydantic_core import to_jsonable_python

from pinfold import threads
from pinfold.errors import UsageError
from pinfold.recording import scope
from pinfold.recording.json_values import NestingError, ResultParser, to_json
from pinfold.recording.tape import Tape
from pinfold.records.nesting import too_deep

P = ParamSpec("P")
T = TypeVar("T")


@runtime_checkable
class ToolGuard(Protocol):
    """Holds the tools that an agent's own function calls to the agent's policy."""

    def admit(self, tool: str, arguments: JsonValue) -> dict[str, Any]:
        """Raises unless the call may go ahead. Its `result` belongs in what is returned."""


def current_tape() -> Tape | None:
    """None outside a run, and inside a call that is being recorded as a whole."""
    if scope.is_stray_thread():  # A replay would make its call live.
        raise UsageError(
            "this thread is not part of the run, so its call could not be recorded; start it "
            "as a Prefect task, or through contextvars.copy_context().run"
        )
    return tape if isinstance(tape := scope.current().tape, Tape) else None


class JsonFunction:
    """A project's function that is called with JSON arguments, by a spec or by a model."""

    def __init__(
        self, function: Callable[..., Any], stand_in: Callable[..., Any] | None = None
    ) -> None:
        self.function = stand_in or function
        self.name: str = function.__name__
        self.signature = inspect.signature(function)

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function, include_extras=True)

    @functools.cached_property
    def _binder(self) -> TypeAdapter[dict[str, Any]]:
        """Validates arguments as a call would, without making one."""
        parameters = self.signature.parameters.values()
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise UsageError(f"{self.name} must take only parameters that can be given by name")

        def bind(**arguments: Any) -> dict[str, Any]:
            return arguments

        by_name = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
        vars(bind)["__signature__"] = inspect.Signature(by_name)
        bind.__annotations__ = {name: hint for name, hint in self.hints.items() if name != "return"}
        return TypeAdapter(bind)  # type: ignore[arg-type]

    def schema(self) -> dict[str, JsonValue]:
        return {
            "name": self.name,
            "description": inspect.getdoc(self.function) or "",
            "parameters": self._binder.json_schema(),
        }

    def bind(self, arguments: Mapping[str, JsonValue]) -> dict[str, Any]:
        """Typed arguments from JSON ones. Raises Pydantic's `ValidationError`."""
        return self._binder.validate_python(arguments)


class Tool(JsonFunction):
    async def invoke(self, tape: Tape, arguments: Mapping[str, Any]) -> JsonValue:
        async def produce() -> object:
            if inspect.iscoroutinefunction(self.function):
                return await self.function(**arguments)
            return await threads.to_thread(lambda: self.function(**arguments))

        return await tape.acall("tool", self.name, to_json(arguments), produce)

    def arguments_by_name(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def parse_result(self, result: JsonValue) -> Any:
        return self._returns.parse(result)

    @functools.cached_property
    def _returns(self) -> ResultParser:
        return ResultParser(self.hints.get("return", Any))


def as_json(value: object) -> Any:
    """For a value that must be read back as it was, as an action's arguments are by its undo."""
    converted = to_jsonable_python(value, inf_nan_mode="null")
    if too_deep(converted):
        raise NestingError
    return converted


def tool(function: Callable[P, T]) -> Callable[P, T]:
    """Record what a function reads from outside, so that a replay need not call it.

    Its arguments and result must convert to JSON, and the result comes back as the return
    annotation says. Within a run, any exception reaches the caller as `CallFailed`. Outside one,
    it is a plain function.
    """
    described = Tool(function)

    @functools.wraps(function)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (tape := current_tape()) is None:
            return function(*args, **kwargs)
        request = to_json(described.arguments_by_name(*args, **kwargs))
        entry = _admitted(described.name, request)
        produce = functools.partial(function, *args, **kwargs)
        entry["result"] = tape.call("tool", described.name, request, produce)
        return described.parse_result(copy.deepcopy(entry["result"]))

    @functools.wraps(function)
    async def awaited(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (tape := current_tape()) is None:
            return await function(*args, **kwargs)  # type: ignore[misc]
        arguments = described.arguments_by_name(*args, **kwargs)
        entry = _admitted(described.name, to_json(arguments))
        entry["result"] = await described.invoke(tape, arguments)
        return described.parse_result(copy.deepcopy(entry["result"]))

    wrapper = awaited if inspect.iscoroutinefunction(function) else recorded
    return typing.cast(Callable[P, T], wrapper)


def _admitted(name: str, arguments: JsonValue) -> dict[str, Any]:
    guard = scope.current().agent
    return guard.admit(name, arguments) if guard and isinstance(guard, ToolGuard) else {}


def now() -> datetime:
    """The time in UTC. A replay gets the time that the run got."""
    if (tape := current_tape()) is None:
        return datetime.now(UTC)
    return datetime.fromisoformat(str(tape.call("now", "now", None, lambda: datetime.now(UTC))))


def random() -> float:
    """A number from 0 up to 1. A replay gets the number that the run got."""
    draw = _random.SystemRandom().random
    if (tape := current_tape()) is None:
        return draw()
    return typing.cast(float, tape.call("random", "random", None, draw))
