"""`pinfold.agent(name).map`: the step that runs an agent on each item."""

from collections.abc import Collection
from typing import Any

from pydantic import JsonValue

from pinfold.agents.runner import run_agent
from pinfold.engine.context import RunContext
from pinfold.engine.steps.base import Predicate, Step, every_item
from pinfold.engine.steps.items import Items, Results
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError, suggest
from pinfold.gate.parsing import SchemaError, parse_output
from pinfold.items import Item, ItemState
from pinfold.models import pointers
from pinfold.recording.tape import Tape
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome


def agent(name: str) -> "AgentHandle":
    """The agent in `artifacts/agents/NAME.yaml`, as the running bundle has it."""
    return AgentHandle(name)


class AgentHandle:
    def __init__(self, name: str) -> None:
        self.name = name

    def map(self, items: Items, *, where: Predicate = every_item) -> Results:
        """Run the agent on each accepted item. One that `where` leaves out goes on unchanged."""
        run = RunContext.current(f'agent("{self.name}").map')
        if not isinstance(items, Items):
            raise UsageError("an agent maps over the flow's Items or an earlier step's Results")
        left_out = (self.name, None) in run.variation.skipped.items()  # By an experiment.
        step = AgentStep(run, self.name)
        step.needs = items._lineage.earlier.intersection(step.agent.spec.sees)
        items._lineage.mark_read(step.agent.spec.sees if where is every_item else None)
        value = run.computes(f"the output of the agent {step.label}", is_output=True)
        answered = step.map(items._file, (lambda _: False) if left_out else where)
        return Results(answered, items._lineage.answered(self.name, step.label, value))


class AgentStep(Step):
    needs: Collection[str] = ()
    """What it sees of earlier steps. It cannot try again an item that was stopped before those."""

    def __init__(self, run: RunContext, name: str, label: str | None = None) -> None:
        self.agent = run.agents.load(name)
        super().__init__(run, name, label)
        self.seconds, self.executor = self.agent.policy.limits.seconds, run.workers or run.executor

    def tally(self) -> StepTally:
        policy, model = self.agent.policy, pointers.title(self.agent.pointer)
        rules = ["schema", *policy.checks, *policy.rules]
        return StepTally(self.label, "agent", policy.max_not_accepted, model, rules)

    def takes(self, state: ItemState) -> bool:
        lacks = (name not in state.fields and name not in state.outputs for name in self.needs)
        return state.active and not (state.retrying and any(lacks))

    def check(self, item: Item) -> None:
        known = {"id", *item.fields, *item.outputs}
        if missing := [name for name in self.agent.spec.sees if name not in known]:
            raise UsageError(
                f'{self.agent.where("sees")}: the item {item.id} has no "{missing[0]}" by the time '
                f"it reaches {self.name}; {suggest(missing[0], known)}"
            )
        if self.run.models and self.name not in self.run.variation.skipped:
            self.agent.check_files(item, self.run.job.fallbacks)

    async def work(self, item: Item, tape: Tape) -> Outcome:
        if (stand_in := self.run.variation.skipped.get(self.name)) is not None:
            return Outcome(step=self.label, item=item.id, **self._validate(stand_in))
        work = run_agent(self.agent, item, tape, self.run)
        if tracer := self.run.tracer:
            return await tracer.agent(self.name, self.agent.spec.model, tape, work)
        return await work

    def _validate(self, stand_in: JsonValue) -> dict[str, Any]:
        """An experiment's output for an agent that it leaves out must still fit the schema."""
        model, max_bytes = self.agent.output_model, self.agent.policy.limits.output_bytes
        try:
            return {"status": "accepted", "output": parse_output(dumps(stand_in), model, max_bytes)}
        except SchemaError as error:
            return {"status": "rejected", "violations": error.violations}

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return state.with_output(self.name, output)
