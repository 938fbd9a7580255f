"""`@pinfold.action`, and the step that takes an action for each accepted item."""

import functools
from collections.abc import Callable
from typing import Any

from pinfold.actions.action import Action, KeyScope
from pinfold.agents.agent import Agent
from pinfold.engine.context import RunContext
from pinfold.engine.items import Results
from pinfold.engine.step import Predicate, Step, every_item
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.items import Item, ItemFile
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import Outcome
from pinfold.records.runs import ActionCounts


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
        return Results(step.map(results._file, where))


class ActionStep(Step):
    def __init__(self, run: RunContext, declared: Action) -> None:
        super().__init__(run, declared.name)
        self._action, self._without_output = declared, 0

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        def selects(item: Item) -> bool:
            self._without_output += not item.outputs
            return bool(item.outputs) and where(item)

        if self.run.journal and self.run.job.plan.actions:
            self.run.journal.flush()  # A later attempt must find the outcomes that were acted on.
        return super().map(items, selects)

    def tally(self) -> StepTally:
        tally = StepTally(self.label, "action", tolerance=0)
        tally.actions[self.name] = ActionCounts(without_output=self._without_output)
        return tally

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
