"""Holding an item's actions until a person has decided.

Where a person is asked, the tape has an `approval` call, and a replay follows the tape. The call is
made again if the gate refuses a correction, or if the bundle is rolled back before the effect.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from pydantic import JsonValue

from pinfold import threads
from pinfold.actions.action import Action
from pinfold.actions.context import ActionContext
from pinfold.actions.ledger import KeyHistory
from pinfold.gate.approval import ApprovalConditions
from pinfold.items import Item
from pinfold.recording.tape import Tape
from pinfold.recording.tools import as_json
from pinfold.recording.waiting import Pending
from pinfold.records.approvals import (
    APPROVAL,
    DENIED,
    ApprovalQuestion,
    ApprovalResult,
    Edit,
    GateExcerpt,
    Proposal,
    ProposedAction,
)
from pinfold.records.recording import Violation
from pinfold.records.releases import Release
from pinfold.secrets import Secrets
from pinfold.store import Store, decisions, runs


class ActionCall(NamedTuple):
    action: Action
    arguments: dict[str, Any]


@dataclass
class IntendedActions(ABC):
    """What an item is about to set off. A step's and a model's differ in how they are corrected."""

    mapped: ClassVar[bool]
    step: str
    item: Item
    source: str
    """The agent or computed output whose policy allows the actions."""
    output: JsonValue
    calls: Sequence[ActionCall]
    conditions: ApprovalConditions
    params: dict[str, JsonValue]

    @abstractmethod
    def gate(self) -> GateExcerpt | str:
        """For the question."""

    @abstractmethod
    async def judge(self, edit: Edit) -> Edit | list[Violation]:
        """The correction as the gate passes it, or why it does not."""

    @abstractmethod
    def corrected(self, edit: Edit) -> Sequence[ActionCall]: ...

    @cached_property
    def fields(self) -> dict[str, JsonValue]:
        others = {name: each for name, each in self.item.outputs.items() if name != self.source}
        return dict(as_json(self.item.fields | others))

    def holding(self, call: ActionCall) -> str | None:
        if call.action.name not in self.conditions:
            return None
        values = {
            "item": {"id": self.item.id} | self.fields,
            "params": self.params,
            "output": self.output,
            "arguments": as_json(call.arguments),
        }
        return self.conditions.holding(call.action.name, values)


class Clearance(NamedTuple):
    calls: Sequence[ActionCall]
    edit: Edit | None = None
    done: Sequence[ActionCall] = ()
    """Those that a person was not asked about only because their keys are done."""


class Denied(Exception):
    def __init__(self, action: str, result: ApprovalResult) -> None:
        message = f"{result.by} denied {action}" + (f": {result.reason}" if result.reason else "")
        self.violations = [Violation(rule=APPROVAL, message=message, code=DENIED)]


class Approvals:
    """Those of one attempt. Unless its actions are `live`, nobody is asked."""

    def __init__(
        self, store: Store, context: ActionContext, attempt: int, secrets: Secrets, *, live: bool
    ) -> None:
        self._store, self._context, self._attempt = store, context, attempt
        self._secrets, self._live = secrets, live
        self._folder = runs.RunFolder(store, context.run_id)
        self._rollbacks = decisions.RollbackWatch(self._folder)

    async def clear(self, tape: Tape, intent: IntendedActions) -> Clearance:
        """Raises `Denied`, or `CallFailed`, which is also how an item waits."""
        clearance, names = Clearance(intent.calls), [each.action.name for each in intent.calls]
        if self._attempt == 1 and not any(name in intent.conditions for name in names):
            return clearance
        name, last = ", ".join(dict.fromkeys(names)), None
        # With the run's id in it, no other run can borrow the answer.
        request = {"run": self._context.run_id, "output": intent.output}
        request["arguments"] = [as_json(each.arguments) for each in intent.calls]
        while True:
            asked: JsonValue = request | {"after": last.number if last else 0}
            if not tape.has("approval", name, asked):
                find = partial(self._uncleared, tape, intent, clearance.calls, last)
                waiting, done = await threads.to_thread(find) if self._live else ([], [])
                if not waiting:
                    return clearance._replace(done=done)
            answer = await tape.acall("approval", name, asked, partial(self._answer, intent, last))
            if not (last := ApprovalResult.model_validate(answer)).approved:
                raise Denied(name, last)
            edit = None if last.refused else last.edit
            clearance = Clearance(intent.corrected(edit) if edit else intent.calls, edit)

    def _uncleared(
        self,
        tape: Tape,
        intent: IntendedActions,
        calls: Sequence[ActionCall],
        last: ApprovalResult | None,
    ) -> tuple[list[ActionCall], list[ActionCall]]:
        """The calls that need a person's word, and those that would, were their keys not done."""
        new = [x for x in calls if not tape.has("action", x.action.name, as_json(x.arguments))]
        try:
            rollback = decisions.rollback_name(self._rollback()) if new else None
            if (last and last.refused) or (rollback and rollback != (last and last.rollback)):
                held = new
            else:
                held = [] if last else [each for each in new if intent.holding(each)]
            done = [each for each in held if self._is_done(each)]
        except Exception:  # The approval call meets the same error, and records it.
            return new, []
        return [each for each in held if each not in done], done

    async def _answer(self, intent: IntendedActions, last: ApprovalResult | None) -> JsonValue:
        after, refused = (last.number, last.refused) if last else (0, [])
        proposal = await threads.to_thread(partial(self._proposal, intent))
        decision = await threads.to_thread(partial(decisions.latest, self._store, proposal))
        rollback = await threads.to_thread(self._rollback)
        if not (decision and decisions.stands(decision, after, rollback)):
            conditions = list(dict.fromkeys(filter(None, map(intent.holding, intent.calls))))
            question = ApprovalQuestion(
                proposal=proposal,
                conditions=conditions,
                gate=intent.gate(),
                after=after,
                refused=refused,
            )
            raise Pending("approval", question.model_dump(mode="json"))
        result = ApprovalResult.model_validate(dict(decision))
        if decision.approved and decision.edit:
            judged = await intent.judge(decision.edit)
            field = "edit" if isinstance(judged, Edit) else "refused"
            result = result.model_copy(update={field: judged})
        return result.model_dump(mode="json")

    def _proposal(self, intent: IntendedActions) -> Proposal:
        """As its question is stored, so that both have one id."""
        actions = [
            ProposedAction(name=x.action.name, key=self._key(x), arguments=as_json(x.arguments))
            for x in intent.calls
        ]
        proposal = Proposal(
            run_id=self._context.run_id,
            step=intent.step,
            item=intent.item.id,
            fields=intent.fields,
            output=intent.output,
            actions=actions,
            mapped=intent.mapped,
        )
        return Proposal.model_validate(self._secrets.clean(proposal.model_dump(mode="json")))

    def _key(self, call: ActionCall) -> str:
        with self._context.entered():
            return call.action.key(call.arguments, self._context.channel)

    def _is_done(self, call: ActionCall) -> bool:
        last = KeyHistory.of(self._store, call.action.name, self._key(call)).last
        return bool(last and last.state == "done")

    def _rollback(self) -> Release | None:
        return self._rollbacks.look() if self._has_waited else None

    @cached_property
    def _has_waited(self) -> bool:
        return any(end and end.waiting for end in map(self._folder.end, range(1, self._attempt)))
