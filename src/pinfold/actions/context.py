"""`pinfold.context()`: what an action may know of the run that takes it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from pinfold.errors import UsageError
from pinfold.recording import scope
from pinfold.records.runs import Plan


@dataclass(frozen=True)
class ActionContext:
    run_id: str
    flow: str
    bundle_id: str
    channel: str | None
    """None for a run that took its bundle from the working tree or a commit."""

    @classmethod
    def of(cls, plan: Plan) -> "ActionContext":
        return cls(plan.run_id, plan.flow, plan.bundle_id, plan.channel or plan.parent_channel)

    def entered(self) -> AbstractContextManager[None]:
        return scope.enter(action=self)


def context() -> ActionContext:
    """In an action, or in its `key`, `check` or `undo`: the run that the effect belongs to."""
    if isinstance(found := scope.current().action, ActionContext):
        return found
    raise UsageError(
        "pinfold.context() works only in an action, and in its key, check and undo; an answer "
        "that depended on the run's id could not be reused by a fork or tried by an eval"
    )
