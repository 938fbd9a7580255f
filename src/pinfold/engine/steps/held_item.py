"""An item that `action.map` may hold for a person, and the gate that its correction must pass."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import JsonValue

from pinfold import threads
from pinfold.actions.approvals import ActionCall, IntendedActions
from pinfold.agents.agent import Agent
from pinfold.agents.invocation import Invocation
from pinfold.agents.runner import invoke
from pinfold.engine.context import RunContext
from pinfold.gate.draft import Draft
from pinfold.items import Item
from pinfold.recording import scope
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Tape
from pinfold.records.approvals import APPROVAL, Edit, GateExcerpt
from pinfold.records.recording import Violation
from pinfold.records.runs import base_name

_GATHERED = re.compile(r"\b(retrieved|tools|calls)\b")


@dataclass
class HeldItem(IntendedActions):
    mapped = True
    run: RunContext

    def gate(self) -> GateExcerpt | str:
        if self.source != (last := [*self.item.outputs][-1]):
            return f"the output {last} was computed from it"
        if gate := self.run.output_gates.get(self.source):
            sees = ["id", *self.fields]
            return GateExcerpt(output=gate.constraints({}), sees=sees, params=self.params)
        agent = self.run.agents.load(self.source)
        constraints = agent.gate.constraints(self._known_choices(agent))
        return GateExcerpt(output=constraints, sees=agent.spec.sees, params=self.params)

    def _known_choices(self, agent: Agent) -> dict[str, list[JsonValue]]:
        """Those that depend on nothing but the item and the params."""
        choices = {}
        for name, expression in agent.spec.choices.items():
            with suppress(Exception):  # The whole gate has the last word.
                given = {"item": agent.visible_fields(self.item), "params": self.params}
                if not _GATHERED.search(expression):
                    choices[name] = list(agent.templates.value(expression, given))  # type: ignore[arg-type]
        return choices

    def with_edit(self, edit: Edit) -> Item:
        return replace(self.item, outputs=self.item.outputs | {self.source: edit.output})

    def corrected(self, edit: Edit) -> list[ActionCall]:
        [(action, arguments)] = self.calls
        return [ActionCall(action, dict.fromkeys(arguments, self.with_edit(edit)))]

    async def judge(self, edit: Edit) -> Edit | list[Violation]:
        if isinstance(why := self.gate(), str):
            return _cannot_be_corrected(why)
        if gate := self.run.output_gates.get(self.source):
            earlier = {k: each for k, each in self.item.outputs.items() if k != self.source}
            seen = {"id": self.item.id} | self.item.fields | earlier
            draft, choices = Draft({}, item=seen, params=self.params), {}
        elif answered := await self._replay_agent():
            gate, draft, choices = answered.agent.gate, answered.draft, answered.choices
        else:
            return _cannot_be_corrected(f"{self.source} gave it for another item, or other fields")
        verdict = await threads.to_thread(
            lambda: gate.judge_correction(edit.output, draft, choices)
        )
        return verdict.violations or Edit(output=verdict.output)

    async def _replay_agent(self) -> Invocation | None:
        """The gate needs what the agent retrieved and looked up, and only its tape has that."""
        run, item, agent = self.run, self.item, self.run.agents.load(self.source)
        steps = [each.name for each in run.tallies if base_name(each.name) == self.source]
        outcomes = (run.recordings[0].outcome(step, item.id) for step in reversed(steps))
        if not (outcome := next((x for x in outcomes if x and x.status == "accepted"), None)):
            return None
        tape = Tape(outcome.step, item.id, run.recordings[0].calls_of(outcome), None, outcome)
        with scope.enter(tape=tape, recorded=False), suppress(Diverged):
            again, invocation = await invoke(agent, item, tape, run)
            tape.check()
            return invocation if again.status == "accepted" else None
        return None


def _cannot_be_corrected(why: str) -> list[Violation]:
    return [Violation(rule=APPROVAL, message=f"the output cannot be corrected, since {why}")]
