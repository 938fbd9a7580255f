"""The actions that a model has asked for as tools, once its answer has passed the gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import JsonValue, ValidationError

from pinfold import threads
from pinfold.actions.action import Action
from pinfold.actions.approvals import ActionCall, Denied, IntendedActions
from pinfold.actions.runner import ActionRunner
from pinfold.agents.agent import Agent
from pinfold.gate import parsing
from pinfold.gate.approval import changed_fields
from pinfold.gate.draft import Draft
from pinfold.gate.verdict import Verdict
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Tape
from pinfold.recording.tools import as_json
from pinfold.records.approvals import APPROVAL, Constraints, Edit, GateExcerpt
from pinfold.records.recording import Correction, Failure, Violation


@dataclass
class ToolActions(IntendedActions):
    """They are approved or denied together, since the answer may speak of them all."""

    mapped = False
    agent: Agent
    draft: Draft
    choices: Mapping[str, list[JsonValue]]

    @classmethod
    def of(
        cls,
        agent: Agent,
        tape: Tape,
        item: Item,
        verdict: Verdict,
        asked: Sequence[tuple[Action, dict[str, Any]]],
        draft: Draft,
        choices: Mapping[str, list[JsonValue]],
    ) -> "ToolActions":
        calls, conditions = [ActionCall(*each) for each in asked], agent.gate.approvals
        place = tape.step, item, agent.name
        return cls(*place, verdict.output, calls, conditions, agent.params, agent, draft, choices)

    async def take(self, runner: ActionRunner, tape: Tape, verdict: Verdict) -> Verdict:
        """The verdict as a person has left it: corrected, or with a denial as its violation."""
        try:
            clearance = await runner.approvals.clear(tape, self)
            for call in clearance.calls:
                cap = self.agent.policy.actions[call.action.name].max_per_run
                await runner.take(tape, *call, cap, cleared=call not in clearance.done)
        except Denied as denial:
            return Verdict(violations=denial.violations)
        except CallFailed as error:
            # The policy's tolerance is for answers. One failed effect must fail the run.
            raise CallFailed(Failure(kind="stopped", message=error.failure.message)) from None
        if not (edit := clearance.edit):
            return verdict
        corrections = corrections_of(self.output, edit.output)
        for call, arguments in zip(self.calls, edit.arguments, strict=True):
            corrections += corrections_of(as_json(call.arguments), arguments, call.action.name)
        assert isinstance(edit.output, dict)
        return Verdict(edit.output, [], verdict.corrections + corrections)

    def gate(self) -> GateExcerpt:
        schemas = {each["name"]: each["parameters"] for each in self.agent.tool_schemas}
        tool_rules = self.agent.policy.tool_rules
        return GateExcerpt(
            output=self.agent.gate.constraints(self.choices),
            arguments={
                name: Constraints(
                    json_schema=schemas[name],
                    rules={key: rule.require for key, rule in tool_rules.get(name, {}).items()},
                )
                for name in (each.action.name for each in self.calls)
            },
            sees=self.agent.spec.sees,
            params=self.params,
        )

    def corrected(self, edit: Edit) -> list[ActionCall]:
        pairs = zip(self.calls, edit.arguments, strict=True)
        return [ActionCall(call.action, call.action.bind(arguments)) for call, arguments in pairs]

    async def judge(self, edit: Edit) -> Edit | list[Violation]:
        return await threads.to_thread(lambda: self._judge(edit))

    def _judge(self, edit: Edit) -> Edit | list[Violation]:
        """Each call is judged among those before it, and the output among them all."""
        try:
            calls = self.corrected(edit)
        except ValidationError as error:
            reasons = parsing.explain(error, parsing.names_in(self.agent.tool_schemas))
            return parsing.SchemaError(*reasons, rule="tools").violations
        arguments = [as_json(each.arguments) for each in calls]
        names, left = {each.action.name for each in calls}, iter(arguments)
        draft, violations = replace(self.draft, calls=[]), []
        for entry in self.draft.calls:
            given = next(left) if entry["tool"] in names else entry["arguments"]
            if entry["tool"] in names:
                violations += self.agent.gate.judge_call(entry["tool"], given, draft)
            draft.calls.append(entry | {"arguments": given})
        verdict = self.agent.gate.judge_correction(edit.output, draft, self.choices)
        return violations + verdict.violations or Edit(output=verdict.output, arguments=arguments)


def corrections_of(old: Any, new: JsonValue, action: str = "") -> list[Correction]:
    """What a person changed in an output, or in the arguments of an action."""
    prefix = action and f"{action}."
    return [
        Correction(check=APPROVAL, field=prefix + name, claimed=old.get(name), derived=value)
        for name, value in changed_fields(old, new).items()
    ]
