"""`pinfold approve`: listing the actions that wait for a person, and storing a decision on them."""

import secrets
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pydantic import JsonValue

from pinfold.actions.waiting import OpenRequest, WaitingActions
from pinfold.errors import PinfoldError, UsageError, suggest
from pinfold.history import edits
from pinfold.prefect_api import approval_events, events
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

    request_id: str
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
    def of(cls, request: OpenRequest) -> "ApprovalRequest":
        reasons = list(request.question.conditions)
        if back := request.rollback:
            why = f": {back.reason}" if back.reason else ""
            reasons.append(
                f"its bundle was rolled back in release {back.number} of {back.channel}{why}"
            )
        shown = {"request_id": request.id, "reasons": reasons, "refused": request.question.refused}
        summary = request.latest and DecisionSummary.of(request.latest)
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
    goes_on: bool = False
    """Whether a deployment has been woken to carry the decisions out."""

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
class DecisionRequest:
    """Which requests, and what to make of them. With no `item` or `requests`, it is all."""

    item: str | None = None
    requests: Set[str] = frozenset()
    """Their ids."""
    deny: bool = False
    changes: Mapping[str, Any] | None = None
    reason: str | None = None

    def names(self, request: OpenRequest) -> bool:
        listed = not self.requests or request.id in self.requests
        return listed and self.item in (None, request.proposal.item)


def list_requests(run: Run) -> ApprovalReport:
    if not (waited := _last_wait(run)):
        return ApprovalReport(run_id=run.id)
    waiting = WaitingActions(waited)
    return _report(run, waiting, _in_order(waiting))


class Ballot:
    """A choice that has been checked against what waits. `cast` stores it, for just these."""

    def __init__(self, run: Run, choice: DecisionRequest) -> None:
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
        run, store, clean = self._run, self._run.folder.store, Secrets.from_env().clean
        _still_waiting(runs.load(store, run.id))  # A person may have taken their time.
        by, has_server = liveness.identity(), events.has_server()

        def add(pair: tuple[OpenRequest, Edit | None]) -> tuple[bool, OpenRequest]:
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
                announced=has_server,
                writer=secrets.token_hex(8),
            )
            won = decisions.append(store, decision)
            stored = decision if won else decisions.latest(store, request.proposal)
            return won, replace(request, latest=stored)

        results = in_parallel(add, zip(self._chosen, self._edits, strict=True))
        made = [each for won, each in results if won]
        lost = self._late + [each for won, each in results if not won]
        more = {"lost": [ApprovalRequest.of(each) for each in lost]}
        woken = bool(made) and has_server and self._tell_prefect(made)
        report = _report(run, self._waiting, made + self._others)
        return report.model_copy(update=more | {"goes_on": woken})

    def _tell_prefect(self, made: list[OpenRequest]) -> bool:
        from pinfold.prefect_api.waiting import wake

        stored = [each.latest for each in made if each.latest]
        approval_events.decided(self._run.plan, stored, len(self._others))
        return wake(self._run)


def _in_order(waiting: WaitingActions) -> list[OpenRequest]:
    """The recording has them as they happened to finish."""
    return sorted(waiting, key=lambda each: (each.proposal.item, each.proposal.step))


def _report(run: Run, waiting: WaitingActions, requests: list[OpenRequest]) -> ApprovalReport:
    decided = [(x.decision.approved, ApprovalRequest.of(x)) for x in requests if x.decision]
    return ApprovalReport(
        run_id=run.id,
        deadline=waiting.deadline,
        approved=[each for approved, each in decided if approved],
        denied=[each for approved, each in decided if not approved],
        pending=[ApprovalRequest.of(each) for each in requests if each.is_open],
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
    run: Run, choice: DecisionRequest, requests: list[OpenRequest], named: list[OpenRequest]
) -> None:
    see = f"see: pinfold approve {run.id}"
    if unknown := choice.requests - {each.id for each in named}:
        raise UsageError(f"no request {min(unknown)} waits; what you saw may have changed; {see}")
    if choice.item is not None and not named:
        items = {each.proposal.item for each in requests if each.is_open}
        raise UsageError(
            f'no item "{choice.item}" waits for a person; {suggest(choice.item, items)}'
        )
    if choice.changes and sum(each.is_open for each in named) > 1:
        raise UsageError(f"a correction is for one request, and this names several; {see}")
