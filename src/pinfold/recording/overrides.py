"""A tape for a varied bundle. What stands in for a real answer is recorded like one."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import JsonValue

from pinfold.recording.tape import Tape
from pinfold.records.recording import Call, CallKind
from pinfold.records.variation import Variation


def reaches(variation: Variation, call: Call) -> bool:
    """Whether another run's answer to this call would hide the variation."""
    if call.kind == "retrieval":
        return call.name in variation.hidden
    return call.kind == "tool" and call.name in {**variation.results, **variation.tools}


class VariedTape(Tape):
    def __init__(self, variation: Variation, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._variation = variation

    def call(
        self, kind: CallKind, name: str, request: JsonValue, produce: Callable[[], object]
    ) -> JsonValue:
        if kind == "tool" and name in self._variation.results:
            return super().call(kind, name, request, lambda: self._variation.results[name])
        return super().call(kind, name, request, produce)

    async def acall(
        self,
        kind: CallKind,
        name: str,
        request: JsonValue,
        produce: Callable[[], Awaitable[object]],
        *,
        patient: bool = False,
    ) -> JsonValue:
        async def varied() -> object:
            if kind == "tool" and name in self._variation.results:
                return self._variation.results[name]
            if kind != "retrieval" or name not in self._variation.hidden:
                return await produce()
            if (hidden := self._variation.hidden[name]) is None:
                return []
            found: Any = await produce()
            return [hit for hit in found if hit["id"] not in hidden]

        return await super().acall(kind, name, request, varied, patient=patient)
