"""Turning `FIELD=VALUE` into a correction of what waits for approval."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from pinfold.errors import UsageError, suggest
from pinfold.gate import approval, parsing
from pinfold.records.approvals import ApprovalQuestion, Edit, Proposal


class CommandLineValue(str):
    """A value from the command line. It is read as JSON, unless the field holds text."""


def checked(question: ApprovalQuestion, values: Mapping[str, Any]) -> Edit | None:
    """None where the values are those that it has. Raises if the gate is sure to refuse them."""
    proposal, gate = question.proposal, question.gate
    if isinstance(gate, str):
        raise UsageError(f"the output cannot be corrected, since {gate}; approve or deny it")
    arguments = [] if proposal.mapped else [each.arguments for each in proposal.actions]
    edit = copy.deepcopy(Edit(output=proposal.output, arguments=arguments))
    for path, value in values.items():
        for root, keys in _places(edit, path):
            _set(root, keys, value, path)
    if not changes(proposal, edit):
        return None
    if violations := approval.precheck(gate, proposal, edit):
        reasons = "; ".join(f"{each.rule}: {each.message}" for each in violations)
        raise UsageError(f"the gate refuses the correction, so nothing was decided ({reasons})")
    return edit


def changes(proposal: Proposal, edit: Edit) -> dict[str, JsonValue]:
    pairs: list[tuple[str, JsonValue, JsonValue]] = [("output", proposal.output, edit.output)]
    calls = zip(proposal.actions, edit.arguments, strict=False)
    pairs += [("arguments", action.arguments, arguments) for action, arguments in calls]
    return {
        f"{root}.{name}": value
        for root, old, new in pairs
        for name, value in approval.changed_fields(old, new).items()
    }


def _places(edit: Edit, path: str) -> list[tuple[Any, list[str]]]:
    """A name without `output.` or `arguments.` before it is set wherever it is found."""
    outputs: list[Any] = [edit.output] if isinstance(edit.output, dict) else []
    roots, keys = {"output": outputs, "arguments": edit.arguments}, path.split(".")
    if len(keys) > 1 and keys[0] in roots:
        roots, keys = {keys[0]: roots[keys[0]]}, keys[1:]
    found = {name: [each for each in given if keys[0] in each] for name, given in roots.items()}
    if len(found.get("arguments", ())) > 1:
        raise UsageError(f'several of its actions have an argument "{keys[0]}"; approve or deny it')
    if not any(found.values()):
        known = {name for given in roots.values() for each in given for name in each}
        raise UsageError(f'there is no field "{path}" to correct; {suggest(keys[0], known)}')
    return [(each, keys) for given in found.values() for each in given]


def _set(within: Any, keys: list[str], value: Any, path: str) -> None:
    key: Any = int(keys[0]) if isinstance(within, list) and keys[0].isdecimal() else keys[0]
    if key not in (range(len(within)) if isinstance(within, list) else _names(within)):
        raise UsageError(f'there is no field "{path}" to correct')
    if keys[1:]:
        _set(within[key], keys[1:], value, path)
    else:
        within[key] = _like(within[key], value, path)


def _names(value: object) -> list[str]:
    return list(value) if isinstance(value, dict) else []


def _like(old: JsonValue, value: Any, path: str) -> Any:
    if isinstance(value, CommandLineValue):
        value = str(value)
        with suppress(ValueError):
            value = value if isinstance(old, str) else json.loads(value)
    if not parsing.finite(value):
        raise UsageError(f"{path} must be a finite number")
    value = to_jsonable_python(value)
    # To a rule, 80 is not 80.0.
    return float(value) if isinstance(old, float) and type(value) is int else value
