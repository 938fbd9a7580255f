"""`pinfold approve`: listing the actions that wait for a person, and storing a decision on them."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import JsonValue

from pinfold.actions.waiting import OpenRequest, WaitingActions
from pinfold.errors import PinfoldError, UsageError, suggest
from pinfold.history import edits
from pinfold.prefect_api import events
from pinfold.records.approvals import Decision, Edit, ProposedAction
from pinfold.records.encoding import Part, now
from pinfold.records.recording import Violation
from pinfold.secrets import Secrets
from pinfold.store import decisions, liveness, runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run


class DecisionSummary(Part):
    approved: bool
    by: str
    at: datetime
    reason: str | None
    changes: dict[str, JsonValue]
    """The corrected values, by a path such as `output.amount`."""

    @classmethod
    def of(cls, decision: Decision) -> "DecisionSummary":
        changes = edits.changes(decision.proposal, decision.edit) if decision.edit else {}
        return cls.model_validate(dict(decision) | {"changes": changes})

    def __str__(self) -> str:
        verb = "corrected" if self.changes else "approved" if self.approved else "denied"
        return f"{verb} by {self.by} at {self.at:%Y-%m-%d %H:%M} UTC"


class ApprovalRequest(Part):
    """An item whose actions wait for a person, with the evidence."""

    id: str
    """A hash of what is shown. It changes if any argument does."""
    item: str
    step: str
    actions: list[ProposedAction]
    output: Any
    fields: dict[str, Any]
    """The item's fields, and its other outputs by name."""
    mapped: bool
    """The action's one argument is the item."""
    reasons: list[str]
    """Why it waits: the policy's conditions, and a rollback."""
    refused: list[Violation]
    """Why the gate did not pass the last correction."""
    decision: DecisionSummary | None
    """On a pending request, an earlier one that no longer stands."""

    @classmethod
    def of(cls, request: OpenRequest, decision: Decision | None = None) -> "ApprovalRequest":
        reasons, decision = list(request.question.conditions), decision or request.latest
        if back := request.rollback:
            why = f": {back.reason}" if back.reason else ""
            reasons.append(
                f"its bundle was rolled back in release {back.number} of {back.channel}{why}"
            )
        shown = {"id": request.proposal.id, "reasons": reasons, "refused": request.question.refused}
        summary = decision and DecisionSummary.of(decision)
        return cls.model_validate(dict(request.proposal) | shown | {"decision": summary})


class ApprovalReport(Part):
    run_id: str
    deadline: datetime | None = None
    """None where the run waits for no person."""
    approved: list[ApprovalRequest] = []
    denied: list[ApprovalRequest] = []
    """These two have what was just decided. In a listing, what the run has yet to go on with."""
    pending: list[ApprovalRequest] = []
    lost: list[ApprovalRequest] = []
    """Those on which another decision came first."""

    @property
    def error(self) -> PinfoldError | None:
        if not self.lost:
            return None
        first, more = self.lost[0], len(self.lost) - 1
        others = f", as {'was' if more == 1 else 'were'} {more:,} more" if more else ""
        return PinfoldError(
            f"the item {first.item} was already {first.decision}{others}; that stands"
        )


@dataclass(frozen=True)
class Choice:
    """Which requests, and what to make of them. With no `item` or `requests`, it is all."""

    item: str | None = None
    requests: Collection[str] = ()
    """Their ids, or the beginnings of those."""
    deny: bool = False
    changes: Mapping[str, Any] | None = None
    reason: str | None = None

    def names(self, request: OpenRequest) -> bool:
        listed = not self.requests or request.proposal.id.startswith(tuple(self.requests))
        return listed and self.item in (None, request.proposal.item)


def list_requests(run: Run) -> ApprovalReport:
    if not (waited := _last_wait(run)):
        return ApprovalReport(run_id=run.id)
    requests = _in_order(waiting := WaitingActions(waited))
    decided = [ApprovalRequest.of(each) for each in requests if each.decision]
    return _report(run, waiting, decided, [each for each in requests if each.is_open])


class Ballot:
    """A choice that has been checked against what waits. `cast` stores it, for just these."""

    def __init__(self, run: Run, choice: Choice) -> None:
        if choice.deny and choice.changes:
            raise UsageError("a denied item cannot be corrected; leave out one of the two")
        self._run, self._choice, self._waiting = run, choice, WaitingActions(_still_waiting(run))
        requests = [each for each in _in_order(self._waiting) if each.is_open or each.decision]
        named = [each for each in requests if choice.names(each)]
        _check_found(run, choice, requests, named)
        self._chosen = [each for each in named if each.is_open]
        self._others = [each for each in requests if each.is_open and not choice.names(each)]
        explicit = choice.requests or (choice.item is not None and not self._chosen)
        self._late = [each for each in named if each.decision and explicit]
        self._edits = [self._edit(each) for each in self._chosen]

    @property
    def requests(self) -> list[ApprovalRequest]:
        return [ApprovalRequest.of(each) for each in self._chosen]

    def _edit(self, request: OpenRequest) -> Edit | None:
        changes = self._choice.changes
        return edits.checked(request.question, changes) if changes else None

    def cast(self) -> ApprovalReport:
        run, store, by = self._run, self._run.folder.store, liveness.identity()
        _still_waiting(runs.load(store, run.id))  # A person may have taken their time.
        clean = Secrets.from_env().clean

        def add(pair: tuple[OpenRequest, Edit | None]) -> tuple[bool, ApprovalRequest]:
            request, edit = pair
            decision = Decision(
                proposal=request.proposal,
                number=request.next_number,
                approved=not self._choice.deny,
                edit=edit and Edit.model_validate(clean(edit.model_dump())),
                by=by,
                at=now(),
                reason=clean(self._choice.reason),
                rollback=decisions.rollback_name(request.rollback),
                writer=secrets.token_hex(8),
            )
            won = decisions.append(store, decision)
            stored = decision if won else decisions.latest(store, request.proposal)
            return won, ApprovalRequest.of(request, stored)

        results = in_parallel(add, zip(self._chosen, self._edits, strict=True))
        report = _report(run, self._waiting, [each for won, each in results if won], self._others)
        lost = [*map(ApprovalRequest.of, self._late), *(each for won, each in results if not won)]
        if report.approved or report.denied:
            counts = {
                name: len(getattr(report, name)) for name in ("approved", "denied", "pending")
            }
            payload = {"run_id": run.id, "by": by, **counts}
            events.emit("approval.decided", run.plan.flow, run.plan.channel or "-", payload)
        return report.model_copy(update={"lost": lost})


def _in_order(waiting: WaitingActions) -> list[OpenRequest]:
    """The recording has them as they happened to finish."""
    return sorted(waiting, key=lambda each: (each.proposal.item, each.proposal.step))


def _report(
    run: Run, waiting: WaitingActions, decided: list[ApprovalRequest], pending: list[OpenRequest]
) -> ApprovalReport:
    return ApprovalReport(
        run_id=run.id,
        deadline=waiting.deadline,
        approved=[each for each in decided if each.decision and each.decision.approved],
        denied=[each for each in decided if each.decision and not each.decision.approved],
        pending=[ApprovalRequest.of(each) for each in pending],
    )


def _last_wait(run: Run) -> Run | None:
    """The attempt that waits for a person. One that is under way, or has crashed, ends no wait."""
    while run.end is None and run.start.attempt > 1:
        run = runs.load(run.folder.store, run.id, run.start.attempt - 1)
    return run if run.end and run.end.waiting and "approval" in run.end.waiting.needs else None


def _still_waiting(run: Run) -> Run:
    if not (waited := _last_wait(run)):
        state = (
            "waits only for a batch" if run.status == "waiting" else f"has the status {run.status}"
        )
        raise UsageError(f"run {run.id} {state}, so there is nothing for a person to decide")
    assert waited.end
    assert waited.end.waiting
    if run.folder.store.steady_time() >= (deadline := waited.end.waiting.deadline):
        raise UsageError(
            f"run {run.id} took decisions until {deadline:%Y-%m-%d %H:%M} UTC (max_wait). To end "
            f"it: pinfold run --resume {run.id}; a second resume then asks again"
        )
    return waited


def _check_found(
    run: Run, choice: Choice, requests: list[OpenRequest], named: list[OpenRequest]
) -> None:
    see = f"see: pinfold approve {run.id}"
    for start in choice.requests:
        if len(start) < 12:
            raise UsageError(f'"{start}" is too short for the id of a request; {see}')
        if not any(each.proposal.id.startswith(start) for each in named):
            raise UsageError(f"no request {start} waits, so what you saw may have changed; {see}")
    if choice.item is not None and not named:
        items = {each.proposal.item for each in requests if each.is_open}
        raise UsageError(
            f'no item "{choice.item}" waits for a person; {suggest(choice.item, items)}'
        )
    if choice.changes and sum(each.is_open for each in named) > 1:
        raise UsageError(f"a correction is for one request, and this names several; {see}")
