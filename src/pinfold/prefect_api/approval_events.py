"""The events that tell of approvals. They hold counts and names, and nothing of an item."""

from collections.abc import Sequence
from typing import Any

from pinfold.actions.waiting import OpenRequest, WaitingActions
from pinfold.prefect_api import events
from pinfold.records.approvals import Decision
from pinfold.records.runs import Plan


def requested(plan: Plan, new: Sequence[OpenRequest], pending: int, of: WaitingActions) -> bool:
    payload = {
        "new": len(new),
        "actions": sorted({action.name for each in new for action in each.proposal.actions}),
        "rolled_back": of.rollback is not None,
        "deadline": of.deadline.isoformat(),
    }
    return _emit("requested", plan, pending, payload)


def decided(plan: Plan, decisions: Sequence[Decision], pending: int) -> bool:
    approved = sum(each.approved for each in decisions)
    payload = {"approved": approved, "denied": len(decisions) - approved}
    return _emit("decided", plan, pending, payload | {"by": sorted({x.by for x in decisions})})


def _emit(name: str, plan: Plan, pending: int, payload: dict[str, Any]) -> bool:
    payload = {"run_id": plan.run_id, "bundle_id": plan.bundle_id, "pending": pending} | payload
    return events.emit(f"approval.{name}", plan.flow, plan.channel or "-", payload)
