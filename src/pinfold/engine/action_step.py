"""`@pinfold.action`, and the step that takes an action for each accepted item."""

import functools
from collections.abc import Callable
from typing import Any

from pinfold.actions.action import Action
from pinfold.agents.agent import Agent
from pinfold.engine.context import RunContext
from pinfold.engine.items import Results
from pinfold.engine.step import Predicate, Step, every_item
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import Outcome


def action(
    *,
    key: Callable[..., str | int],
    undo: Callable[..., object] | None = None,
    irreversible: bool = False,
    check: Callable[..., bool] | None = None,
    idempotent: bool = False,
) -> Callable[[Callable[..., Any]], "ActionHandle"]:
    """Declare an effect on the outside world, which takes place once for each business key.

    `key`, `undo` and `check` are called with the action's own arguments. `undo` also gets what
    the action returned, if it has a parameter `receipt`. After a crash in mid-action, `check`
    says whether the effect is there; an `idempotent` action or undo is repeated instead.
    """
    declare = functools.partial(
        Action, key=key, undo=undo, irreversible=irreversible, check=check, idempotent=idempotent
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
        return Results(step.map(results._file, lambda item: bool(item.outputs) and where(item)))


class ActionStep(Step):
    def __init__(self, run: RunContext, declared: Action) -> None:
        super().__init__(run, declared.name)
        self._action = declared

    def tally(self) -> StepTally:
        return StepTally(self.label, "action", tolerance=0)

    def check(self, item: Item) -> None:
        agent, name = self._last_agent(item), self.name
        if name not in agent.policy.actions:
            raise UsageError(
                f"{agent.policy_where('actions')}: the policy of {agent.name} does not allow the "
                f'action {name}; add to its "actions": {name}: {{max_per_run: 100}}'
            )
        if name in agent.policy.tool_rules:
            raise UsageError(
                f"{agent.policy_where('tool_rules', name)}: these judge a model's calls, and would "
                f'not hold {name}.map back; move them to "rules", or to its where=…'
            )

    async def work(self, item: Item, tape: Tape) -> Outcome:
        cap = self._last_agent(item).policy.actions[self.name].max_per_run
        arguments = {next(iter(self._action.signature.parameters)): item}
        try:
            await self.run.actions.take(tape, self._action, arguments, cap)
        except CallFailed as error:
            return Outcome(step=self.label, item=item.id, status="errored", failure=error.failure)
        return Outcome(step=self.label, item=item.id, status="accepted")

    def _last_agent(self, item: Item) -> Agent:
        """Its policy says which actions may follow its output."""
        return self.run.agents.load([*item.outputs][-1])
