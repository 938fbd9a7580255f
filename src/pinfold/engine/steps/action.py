"""`@pinfold.action`, and the step that takes an action for each accepted item."""

import functools
from collections.abc import Callable
from typing import Any

from pydantic import JsonValue

from pinfold import threads
from pinfold.actions.action import Action, KeyScope
from pinfold.actions.approvals import ActionCall, Denied
from pinfold.agents.tool_actions import corrections_of
from pinfold.engine.context import RunContext
from pinfold.engine.executor import ItemResult
from pinfold.engine.steps.base import Predicate, Step, every_item
from pinfold.engine.steps.decided import DecidedItems
from pinfold.engine.steps.held_item import HeldItem
from pinfold.engine.steps.items import Results
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError
from pinfold.gate.approval import ApprovalConditions
from pinfold.gate.verdict import Locate
from pinfold.items import Item, ItemFile, ItemState
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import OVERDUE, Outcome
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
        acted = step.map(results._file, where)
        # A flow may go on with the results that it passed in, and must not lose a person's word.
        results._file = step.decided.applied_to(results._file, run.new_file())
        return Results(acted, results._lineage)


class ActionTally(StepTally):
    """One failed effect fails the run."""

    def __init__(self, name: str, decided: DecidedItems) -> None:
        super().__init__(name, "action", tolerance=0)
        self.decided = decided


def with_decisions(run: RunContext, results: Results) -> Results:
    """What a flow returns may have been made before an action's step, or beside it."""
    items = results._file
    for tally in run.tallies:
        if isinstance(tally, ActionTally):
            items = tally.decided.applied_to(items, run.new_file())
    return Results(items, results._lineage)


class ActionStep(Step):
    def __init__(self, run: RunContext, declared: Action) -> None:
        super().__init__(run, declared.name)
        self._action, self._without_output = declared, 0
        self._where: Predicate = every_item
        self._conditions: dict[str, ApprovalConditions] = {}
        self._params = run.job.bundle.manifest.flow_params(run.job.plan.flow)
        self.decided = DecidedItems()

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        def selects(item: Item) -> bool:
            self._without_output += not item.outputs
            return bool(item.outputs) and where(item)

        self._where = where
        # A later step's tool may read what the action wrote, for any item.
        self.run.waits.halt_for("batch")
        if self.run.journal and self.run.job.plan.actions:
            self.run.journal.flush()  # A later attempt must find the outcomes that were acted on.
        return super().map(items, selects)

    def takes(self, state: ItemState) -> bool:
        return state.active and not state.retrying

    def tally(self) -> StepTally:
        tally = ActionTally(self.label, self.decided)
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
        if source not in self._conditions:
            self._conditions[source] = ApprovalConditions(policy, where)

    async def work(self, item: Item, tape: Tape) -> Outcome:
        source, policy, _ = self._policy(item)
        call = ActionCall(self._action, {next(iter(self._action.signature.parameters)): item})
        output, terms = item.outputs[source], (self._conditions[source], self._params)
        held = HeldItem(self.label, item, source, output, [call], *terms, self.run)
        fields: dict[str, Any] = {"status": "accepted"}
        try:
            [call], edit, done = await self.run.actions.approvals.clear(tape, held)
            if edit:
                fields["corrections"] = corrections_of(output, edit.output)
            # A correction may be one for which the flow would not have taken the action.
            if not edit or await threads.to_thread(lambda: self._where(held.with_edit(edit))):
                cap = policy.actions[self.name].max_per_run
                await self.run.actions.take(tape, *call, cap, cleared=not done)
            fields["output"] = edit and edit.output
        except Denied as denial:
            fields |= {"status": "rejected", "violations": denial.violations}
        except CallFailed as error:
            fields |= {"status": "errored", "failure": error.failure}
        return Outcome(step=self.label, item=item.id, **fields)

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return state if output is None else state.with_output([*state.outputs][-1], output)

    def _next_state(
        self, state: ItemState, result: ItemResult | None, tally: StepTally
    ) -> ItemState:
        after = super()._next_state(state, result, tally)
        if result and isinstance(outcome := result.outcome, Outcome):
            overdue = outcome.failure and outcome.failure.code == OVERDUE
            if after.waiting or overdue or outcome.violations or outcome.corrections:
                self.decided.note(state, after)
        return after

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
