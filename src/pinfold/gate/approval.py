"""A policy's `approve` conditions, and a first look at a person's correction."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import JsonValue

from pinfold.artifacts.variables import Shape
from pinfold.gate.expressions import Condition, ConditionError
from pinfold.records.approvals import Constraints, Edit, GateExcerpt, Proposal
from pinfold.records.encoding import dumps
from pinfold.records.recording import Violation
from pinfold.specs import Policy


class ApprovalConditions:
    """They see `output`, `arguments`, `params`, and as `item` all of the item's fields."""

    def __init__(self, policy: Policy, where: Callable[..., str]) -> None:
        self._conditions = {
            name: Condition(limit.approve, where("actions", name, "approve"))
            for name, limit in policy.actions.items()
            if limit.approve is not None
        }

    def __contains__(self, action: str) -> bool:
        return action in self._conditions

    def check_names(self, params: Shape, output: Shape, tools: Mapping[str, Shape]) -> None:
        for action, condition in self._conditions.items():
            scope = {"item": None, "params": params, "output": output}
            condition.check_names(scope | {"arguments": tools.get(action)})

    def holding(self, action: str, values: Mapping[str, Any]) -> str | None:
        """The condition that holds the action back, as does one that cannot be evaluated."""
        if (condition := self._conditions.get(action)) is None:
            return None
        source = " ".join(condition.source.split())
        try:
            if not condition.holds(values):
                return None
        except ConditionError as error:
            return f"this could not be evaluated ({error}): {source}"
        return f"{action} always needs approval" if source == "true" else source


def precheck(gate: GateExcerpt, proposal: Proposal, edit: Edit) -> list[Violation]:
    """What is sure to fail. The run puts a correction through the whole gate before it acts.

    An approver's machine runs none of a bundle's code, since any worker can store a bundle.
    """
    known = {"id": proposal.item} | proposal.fields
    given = {"item": {name: known.get(name) for name in gate.sees}, "params": gate.params}
    found = list(_broken(gate.output, "output", proposal.output, edit.output, given))
    for action, arguments in zip(proposal.actions, edit.arguments, strict=False):
        constraints = gate.arguments.get(action.name, Constraints())
        found += _broken(constraints, "arguments", action.arguments, arguments, given)
    return found


def changed_fields(old: JsonValue, new: JsonValue) -> dict[str, JsonValue]:
    """The fields of an object that differ, with their new values."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {}
    return {name: each for name, each in new.items() if dumps(old.get(name)) != dumps(each)}


def _broken(
    constraints: Constraints, root: str, old: JsonValue, new: JsonValue, given: dict[str, Any]
) -> Iterator[Violation]:
    changed = changed_fields(old, new)
    if violations := list(_outside_schema(constraints.json_schema, changed)):
        yield from violations
        return
    for name, value in changed.items():
        allowed, entries = (
            constraints.choices.get(name),
            value if isinstance(value, list) else [value],
        )
        if allowed is not None and any(each not in allowed for each in entries):
            yield Violation(rule="choices", message=f"{name} must be one of {dumps(allowed)}")
    for name, source in constraints.rules.items():
        # The old value passed the gate. If it fails here, the rule needs more than is given.
        with suppress(ConditionError):
            holds = Condition(source, f"the rule {name}").holds
            if holds(given | {root: old}) and not holds(given | {root: new}):
                yield Violation(rule=name, message=f"this must hold: {source}")


def _outside_schema(schema: dict[str, Any], fields: dict[str, JsonValue]) -> Iterator[Violation]:
    from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # Only the corrected fields: an output as it is dumped need not fit the schema it was read by.
    partial = {key: schema[key] for key in ("properties", "$defs") if key in schema}
    with suppress(Unresolvable):  # An empty registry fetches no URL.
        for error in Draft202012Validator(partial, registry=Registry()).iter_errors(fields):
            place = ".".join(map(str, error.absolute_path))
            yield Violation(rule="schema", message=f"{place}: {error.message}")
