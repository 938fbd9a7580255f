"""The steps that a flow is written in: `pinfold.agent` and `pinfold.action`."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

from pydantic import JsonValue

from pinfold.actions.action import Action
from pinfold.agents.agent import Agent
from pinfold.agents.spec_loop import answer
from pinfold.engine import mapping
from pinfold.engine.course import Course
from pinfold.engine.dealing import Dealer
from pinfold.engine.items import Items, Results
from pinfold.engine.session import Session
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError, suggest
from pinfold.gate.parsing import SchemaError, parse_output
from pinfold.items import Item, ItemState
from pinfold.models import pointers
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.encoding import dumps
from pinfold.records.recording import Outcome
from pinfold.workers import pools

Where = Callable[[Item], bool]


def _every(item: Item) -> bool:
    return True


def _none(item: Item) -> bool:
    return False


def _chosen(items: Items, where: Where) -> bytes:
    """A flag for each accepted item. `where` is asked once, since it may call a tool."""
    return bytes(bool(where(item)) for item in items)


class AgentStep:
    def __init__(self, name: str) -> None:
        self.name = name

    def map(self, items: Items, *, where: Where = _every) -> Results:
        """Run the agent on each accepted item. One that `where` leaves out goes on unchanged."""
        course = Course.current(f'agent("{self.name}").map')
        if not isinstance(items, Items):
            raise UsageError("an agent maps over the flow's Items or an earlier step's Results")
        found = course.session.agent(self.name)
        skipped = course.session.variation.skipped
        if self.name in skipped and skipped[self.name] is None:
            where = _none
        chosen = _chosen(items, where)
        for item in compress(items, chosen):
            known = {"id", *item.fields, *item.outputs}
            for name in (name for name in found.spec.sees if name not in known):
                raise UsageError(
                    f'{found.where("sees")}: the item {item.id} has no "{name}" by the time it '
                    f"reaches {self.name}; {suggest(name, known)}"
                )
        tally = StepTally(
            course.step_name(self.name),
            "agent",
            found.policy.max_not_accepted,
            pointers.title(found.pointer),
            ["schema", *found.policy.checks, *found.policy.rules],
        )
        dealing = (course.session, Asking(self.name), tally.name, len(items))
        on_workers = course.session.job.on_workers and any(chosen)
        dealer = pools.Dealer(course.pool, *dealing) if on_workers else Dealer(*dealing)
        return mapping.apply(course, dealer, tally, items, chosen)


class Asking:
    def __init__(self, name: str) -> None:
        self.name = name

    def seconds(self, session: Session) -> float:
        return session.agent(self.name).policy.limits.seconds

    async def work(self, session: Session, item: Item, tape: Tape) -> Outcome:
        if (fallback := session.variation.skipped.get(self.name)) is not None:
            return _standing_in(session.agent(self.name), fallback, tape)
        return await answer(session.agent(self.name), item, tape, session.services)

    def passed(self, row: ItemState, outcome: Outcome) -> ItemState:
        earlier = {name: output for name, output in row.outputs.items() if name != self.name}
        return row.model_copy(update={"outputs": earlier | {self.name: outcome.output}})


def _standing_in(skipped: Agent, fallback: JsonValue, tape: Tape) -> Outcome:
    """An experiment's output for an agent that it leaves out. Its shape is still checked."""
    ending: dict[str, Any]
    try:
        most = skipped.policy.limits.output_bytes
        ending = {
            "status": "accepted",
            "output": parse_output(dumps(fallback), skipped.output_model, most),
        }
    except SchemaError as error:
        ending = {"status": "rejected", "violations": error.violations}
    return Outcome(step=tape.step, item=tape.item, **ending)


def agent(name: str) -> AgentStep:
    """The agent in `artifacts/agents/NAME.yaml`, as the running bundle has it."""
    return AgentStep(name)


class ActionStep:
    def __init__(self, declared: Action) -> None:
        self._action = declared
        functools.update_wrapper(self, declared.function)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self._action.name
        raise UsageError(
            f"the action {name} cannot be called directly, which would go round the gate and the "
            f"ledger; use {name}.map(results)"
        )

    def map(self, results: Results, *, where: Where = _every) -> Results:
        """Take the action for each accepted item. In what comes back, its failures are errored."""
        name = self._action.name
        course = Course.current(f"{name}.map")
        if not isinstance(results, Results):
            raise UsageError(f"the action {name} takes only the Results of an agent")
        self._action.check_importable()

        if None in course.session.variation.skipped.values():
            return results  # An experiment has left out an agent that the action may rest on.

        chosen = _chosen(results, lambda item: bool(item.outputs) and where(item))
        for source in {[*item.outputs][-1] for item in compress(results, chosen)}:
            _check_it_may_follow(course.session.agent(source), name)
        tally = StepTally(course.step_name(name), "action", tolerance=0)
        dealer = Dealer(course.session, _Acting(self._action), tally.name, len(results))
        return mapping.apply(course, dealer, tally, results, chosen)


def _check_it_may_follow(source: Agent, action: str) -> None:
    if action not in source.policy.actions:
        raise UsageError(
            f"{source.policy_where('actions')}: the policy of {source.name} does not allow the "
            f'action {action}; add to its "actions": {action}: {{max_per_run: 100}}'
        )
    if action in source.policy.tool_rules:
        raise UsageError(
            f"{source.policy_where('tool_rules', action)}: these judge a model's calls, and would "
            f'not hold {action}.map back; move them to "rules", or to its where=…'
        )


class _Acting:
    def __init__(self, taken: Action) -> None:
        self.name, self._action = taken.name, taken

    def seconds(self, session: Session) -> None:
        return None

    async def work(self, session: Session, item: Item, tape: Tape) -> Outcome:
        cap = session.agent([*item.outputs][-1]).policy.actions[self.name].max_per_run
        arguments = {next(iter(self._action.signature.parameters)): item}
        try:
            await session.services.performer.take(tape, self._action, arguments, cap)
        except CallFailed as error:
            return Outcome(step=tape.step, item=item.id, status="errored", failure=error.failure)
        return Outcome(step=tape.step, item=item.id, status="accepted")

    def passed(self, row: ItemState, outcome: Outcome) -> ItemState:
        return row


def action(
    *,
    key: Callable[..., str | int],
    undo: Callable[..., object] | None = None,
    irreversible: bool = False,
    check: Callable[..., bool] | None = None,
    idempotent: bool = False,
) -> Callable[[Callable[..., Any]], ActionStep]:
    """Declare an effect on the outside world, which takes place once for each business key.

    `key`, `undo` and `check` are called with the action's own arguments. `undo` also gets what
    the action returned, if it has a parameter `receipt`. After a crash in mid-action, `check`
    says whether the effect is there; an `idempotent` action or undo is repeated instead.
    """

    def declare(function: Callable[..., Any]) -> ActionStep:
        return ActionStep(
            Action(
                function,
                key=key,
                undo=undo,
                irreversible=irreversible,
                check=check,
                idempotent=idempotent,
            )
        )

    return declare
