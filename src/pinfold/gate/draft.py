"""`Draft`, the argument of every check."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import JsonValue


@dataclass(frozen=True)
class Draft:
    """An output that fits its schema, with the agent's inputs, retrievals and tool results."""

    output: dict[str, Any]
    item: dict[str, Any] = field(default_factory=dict)
    """What the agent sees of the item."""
    retrieved: list[dict[str, Any]] = field(default_factory=list)
    tools: dict[str, Any] = field(default_factory=dict)
    """The results of the spec's lookups, by name."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """The tools that the model called: each one's `tool`, `arguments` and `result`."""
    params: dict[str, Any] = field(default_factory=dict)
    prompt: str = ""
    """The instructions and the opening messages, as the model read them."""
    _derived: dict[str, JsonValue] = field(default_factory=dict, repr=False)

    def correct(self, name: str, value: JsonValue) -> None:
        """Replace the output field `name` with a derived value. The record shows both."""
        if name not in self.output:
            raise KeyError(name)
        if value != self.output[name]:
            self._derived[name] = value

    def _private(self, output: dict[str, Any]) -> "Draft":
        """A copy for one check, which can then change the output only through `correct`."""
        return copy.deepcopy(replace(self, output=output, _derived={}))


CONTEXT = ("item", "retrieved", "tools", "calls", "params")
FOR_JUDGES = ("output", "retrieved", "tools", "calls")
"""What a policy's judge may see of a draft, beside the fields of its item."""
