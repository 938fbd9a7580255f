"""The step behind `Items.with_output`: a function of the project computes an output."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue

from pinfold.agents import monitor_check, validation
from pinfold.agents.agent import as_judged
from pinfold.agents.invocation import Rejected
from pinfold.agents.limits import Meter
from pinfold.agents.runner import Review
from pinfold.artifacts.variables import shape_of
from pinfold.bundles import output_fields
from pinfold.engine.context import RunContext
from pinfold.engine.steps.base import Predicate, every_item
from pinfold.engine.steps.function import FunctionStep
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError, suggest
from pinfold.gate.draft import FOR_JUDGES, Draft
from pinfold.gate.verdict import Gate
from pinfold.items import Item, ItemFile, ItemState
from pinfold.models import pointers
from pinfold.recording.divergence import Diverged
from pinfold.recording.json_values import to_json
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome
from pinfold.specs import Policy


class _AnyObject(BaseModel):
    model_config = ConfigDict(extra="allow")


class OutputStep(FunctionStep):
    def __init__(
        self,
        run: RunContext,
        name: str,
        function: Callable[[Item], Any],
        schema: type[BaseModel] | None,
        policy: str | None,
        seconds: float | None,
    ) -> None:
        catalog, title = run.job.bundle.catalog, f"the output {name}"
        if name in catalog.agents:
            raise UsageError(f"{title} would replace that of the agent {name}; pass another name=…")
        if not (schema is None or (isinstance(schema, type) and issubclass(schema, BaseModel))):
            raise UsageError(f"{title}: schema must be a subclass of pydantic.BaseModel")
        super().__init__(run, name, title, seconds)
        self._function, self._gate = function, None
        self._params = run.job.bundle.manifest.flow_params(run.job.plan.flow)
        self._policy = catalog.policies.need(policy, title) if policy else Policy()
        where = catalog.policies.documents[policy].where if policy else lambda *_: title
        self._judges = run.agents.output_judges(policy) if policy else {}
        if self._policy.checks.keys() - self._judges.keys() and not schema:
            raise UsageError(f"{where('checks')}: checks need the fields of {title}; pass schema=…")
        if schema or policy:
            self._gate = Gate(schema or _AnyObject, self._policy, where, (CallFailed, Diverged))
            output = (
                dict.fromkeys(schema.model_json_schema(mode="serialization")["properties"])
                if schema
                else None
            )
            params = shape_of(self._params)
            self._gate.check_names({"item": None, "params": params}, output, {})
            if policy:
                validation.check_output_judges(self._judges, policy, catalog, params, output)
        written = schema.model_json_schema(mode="serialization") if schema else {}
        self._enumerated = output_fields.of_schema(written)
        if policy:
            sharing = (name for name, spec in catalog.agents.items() if spec.policy == policy)
            theirs = [x for each in sharing for x in output_fields.of_step(run.job.bundle, each)]
            monitor_check.check_policy(catalog, policy, [*self._enumerated, *theirs])
        run.output_policies[name], run.output_gates[name] = policy, self._gate

    def enumerated_fields(self) -> output_fields.EnumeratedFields:
        return self._enumerated

    def tally(self) -> StepTally:
        rules = ["schema", *self._policy.checks, *self._policy.rules] if self._gate else []
        models = dict.fromkeys(pointers.title(each.agent.pointer) for each in self._judges.values())
        asked = ", ".join(models) or None
        return StepTally(self.label, "output", self._policy.max_not_accepted, asked, rules)

    def check(self, item: Item) -> None:
        fields = {"id", *item.fields, *item.outputs}
        for judge, _ in self._judges.values():
            for name in judge.spec.sees:
                if name not in (known := fields.union(FOR_JUDGES)):
                    raise UsageError(
                        f'{judge.where("sees")}: the item {item.id} has no "{name}" by the time it '
                        f"reaches {self.title}; {suggest(name, known)}"
                    )
                if name in fields and name in FOR_JUDGES:
                    raise UsageError(
                        f'{judge.where("sees")}: to a judge, "{name}" is part of the answer that '
                        f"it judges, but the item {item.id} has such a field; rename the field"
                    )
            if self.run.models:
                judge.check_files(as_judged(item), self.run.job.fallbacks)

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        if not self._judges:
            return super().map(items, where)
        # Its judges spend in the flow's process, while the agents may be on workers.
        self.run.spending.sync()
        judged = super().map(items, where)
        self.run.spending.sync()
        return judged

    async def work(self, item: Item, tape: Tape) -> Outcome:
        outcome = await super().work(item, tape)
        if not (self._judges and outcome.status == "accepted"):
            return outcome
        assert isinstance(outcome.output, dict)
        meter, draft = Meter(self._policy), self._draft(item, outcome.output)
        fields: dict[str, Any] = {}
        try:
            if violations := await Review(self._judges, tape, self.run, meter).violations(draft):
                raise Rejected(violations)
        except Rejected as rejection:
            fields = {"status": "rejected", "violations": rejection.violations}
        except CallFailed as error:
            fields = {"status": "errored", "failure": error.failure}
        outcome = Outcome(step=self.label, item=item.id, **fields) if fields else outcome
        return outcome.model_copy(
            update={"usage": meter.usage, "fallbacks": sorted(meter.fallbacks)}
        )

    def compute(self, item: Item) -> dict[str, Any]:
        if (output := to_json(self._function(item))) is None:
            raise ValueError(f"{self.title} is None; return a value, or raise to fail the item")
        if self._gate is None:
            return {"output": output}
        verdict = self._gate.judge(dumps(output), self._draft(item, {}))
        return vars(verdict) | ({"status": "rejected"} if verdict.violations else {})

    def _draft(self, item: Item, output: dict[str, Any]) -> Draft:
        return Draft(output, item={"id": item.id} | item.fields | item.outputs, params=self._params)

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return state.with_output(self.name, output)
