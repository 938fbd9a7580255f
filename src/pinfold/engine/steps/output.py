"""The step behind `Items.with_output`: a function of the project computes an output."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue

from pinfold.artifacts.variables import shape_of
from pinfold.engine.context import RunContext
from pinfold.engine.steps.function import FunctionStep
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.gate.draft import Draft
from pinfold.gate.verdict import Gate
from pinfold.items import Item, ItemState
from pinfold.recording.divergence import Diverged
from pinfold.recording.json_values import to_json
from pinfold.recording.tape import CallFailed
from pinfold.records.encoding import dumps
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
        if self._policy.checks and not schema:
            raise UsageError(f"{where('checks')}: checks need the fields of {title}; pass schema=…")
        if schema or policy:
            self._gate = Gate(schema or _AnyObject, self._policy, where, (CallFailed, Diverged))
            output = (
                dict.fromkeys(schema.model_json_schema(mode="serialization")["properties"])
                if schema
                else None
            )
            self._gate.check_names({"item": None, "params": shape_of(self._params)}, output, {})
        run.output_policies[name] = policy

    def tally(self) -> StepTally:
        rules = ["schema", *self._policy.checks, *self._policy.rules] if self._gate else []
        return StepTally(self.label, "output", self._policy.max_not_accepted, rules=rules)

    def compute(self, item: Item) -> dict[str, Any]:
        if (output := to_json(self._function(item))) is None:
            raise ValueError(f"{self.title} is None; return a value, or raise to fail the item")
        if self._gate is None:
            return {"output": output}
        seen = {"id": item.id} | item.fields | item.outputs
        verdict = self._gate.judge(dumps(output), Draft({}, item=seen, params=self._params))
        return vars(verdict) | ({"status": "rejected"} if verdict.violations else {})

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return state.with_output(self.name, output)
