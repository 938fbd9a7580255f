"""`@pinfold.action`, and the step that takes an action for each accepted item."""

import functools
from collections.abc import Callable
from typing import Any

from pinfold.actions.action import Action, KeyScope
from pinfold.engine.context import RunContext
from pinfold.engine.steps.base import Predicate, Step, every_item
from pinfold.engine.steps.items import Results
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.gate.verdict import Locate
from pinfold.items import Item, ItemFile, ItemState
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import Outcome
from pinfold.records.runs import ActionCounts
from pinfold.specs import Policy


def action(
    *,
    key: Callable[..., str | int],
    undo: Callable[..., object] | None = None,
    irreversible: bool = False,
    check: Callable[..., bool] | None = None,
    idempotent: bool = False,
    scope: KeyScope = "shared",
) -> Callable[[Callable[..., Any]], "ActionHandle"]:
    """Declare an effect on the outside world, which takes place once for each business key.

    `key`, `undo` and `check` are called with the action's own arguments. `undo` also gets what
    the action returned, if it has a parameter `receipt`. After a crash in mid-action, `check`
    says whether the effect is there; an `idempotent` action or undo is repeated instead.
    With `scope="channel"`, each channel has keys of its own.
    """
    declare = functools.partial(
        Action,
        key=key,
        undo=undo,
        irreversible=irreversible,
        check=check,
        idempotent=idempotent,
        scope=scope,
    )
    return lambda function: ActionHandle(declare(function))


class ActionHandle:
    def __init__(self, declared: Action) -> None:
        self._action = declared
        functools.update_wrapper(self, declared.function)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._action.name
        raise UsageError(
            f"the action {name} cannot be called directly, which would bypass the gate and the "
            f"ledger; use {name}.map(results)"
        )

    def map(self, results: Results, *, where: Predicate = every_item) -> Results:
        """Take the action for each accepted item. In what comes back, its failures are errored."""
        run = RunContext.current(f"{self._action.name}.map")
        if not isinstance(results, Results):
            raise UsageError(f"the action {self._action.name} takes only the Results of an agent")
        self._action.check_importable()
        if None in run.variation.skipped.values():
            return results  # An experiment has left out an agent that the action may depend on.
        step = ActionStep(run, self._action)
        results._lineage.mark_read()
        return Results(step.map(results._file, where), results._lineage)


class ActionStep(Step):
    def __init__(self, run: RunContext, declared: Action) -> None:
        super().__init__(run, declared.name)
        self._action, self._without_output = declared, 0

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        def selects(item: Item) -> bool:
            self._without_output += not item.outputs
            return bool(item.outputs) and where(item)

        # A later step's tool may read what the action wrote, for any item.
        self.run.waits.halt_for("batch")
        if self.run.journal and self.run.job.plan.actions:
            self.run.journal.flush()  # A later attempt must find the outcomes that were acted on.
        return super().map(items, selects)

    def takes(self, state: ItemState) -> bool:
        return state.active and not state.retrying

    def tally(self) -> StepTally:
        tally = StepTally(self.label, "action", tolerance=0)
        tally.actions[self.name] = ActionCounts(without_output=self._without_output)
        return tally

    def check(self, item: Item) -> None:
        (source, policy, where), name = self._policy(item), self.name
        if name not in policy.actions:
            raise UsageError(
                f"{where('actions')}: the policy of {source} does not allow the action {name}; "
                f'add to its "actions": {name}: {{max_per_run: 100}}'
            )
        if name in policy.tool_rules:
            raise UsageError(
                f"{where('tool_rules', name)}: these judge a model's calls, and would "
                f'not hold {name}.map back; move them to "rules", or to its where=…'
            )

    async def work(self, item: Item, tape: Tape) -> Outcome:
        cap = self._policy(item)[1].actions[self.name].max_per_run
        arguments = {next(iter(self._action.signature.parameters)): item}
        try:
            await self.run.actions.take(tape, self._action, arguments, cap)
        except CallFailed as error:
            return Outcome(step=self.label, item=item.id, status="errored", failure=error.failure)
        return Outcome(step=self.label, item=item.id, status="accepted")

    def _policy(self, item: Item) -> tuple[str, Policy, Locate]:
        """Which actions may follow: the last output says so that has a policy, or is an agent's."""
        policies = self.run.job.bundle.catalog.policies
        for name in reversed(item.outputs):
            if name not in self.run.output_policies:
                agent = self.run.agents.load(name)
                return name, agent.policy, agent.policy_where
            if policy := self.run.output_policies[name]:
                return name, policies[policy], policies.documents[policy].where
        raise UsageError(
            f"no policy allows the action {self.name} after the output {[*item.outputs][-1]}; "
            "pass policy=… to with_output, and list the action there"
        )
