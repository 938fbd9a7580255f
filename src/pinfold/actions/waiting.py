"""The actions that a stored run waits with, and whether each is still to be decided."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from pinfold.recording.reader import Recording
from pinfold.records.approvals import ApprovalQuestion, Decision, Proposal
from pinfold.records.releases import Release
from pinfold.store import decisions
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run


@dataclass(frozen=True)
class OpenRequest:
    """A question that the run has yet to get an answer to, though a person may have given one."""

    question: ApprovalQuestion
    latest: Decision | None
    rollback: Release | None

    @property
    def proposal(self) -> Proposal:
        return self.question.proposal

    @cached_property
    def id(self) -> str:
        return self.proposal.id

    @property
    def decision(self) -> Decision | None:
        """The one that stands."""
        latest, after = self.latest, self.question.after
        return latest if latest and decisions.stands(latest, after, self.rollback) else None

    @property
    def is_open(self) -> bool:
        """Whether it needs a person. A rollback's hold ends if the bundle is promoted again."""
        question = self.question
        held = (question.conditions and not question.after) or question.refused or self.rollback
        return bool(held) and not self.decision

    @property
    def next_number(self) -> int:
        return self.latest.number + 1 if self.latest else 1


class WaitingActions:
    """Those of an attempt that ended as `waiting`."""

    def __init__(self, run: Run) -> None:
        assert run.end
        assert run.end.waiting
        self._run, self._recording = run, Recording.of_last_attempt(run)
        self.deadline = run.end.waiting.deadline
        self.rollback = decisions.RollbackWatch(run.folder).look()

    def __iter__(self) -> Iterator[OpenRequest]:
        """With the decisions as they are now."""
        store = self._run.folder.store
        decided = decisions.decided(store, self._run.id)

        def look_up(question: ApprovalQuestion) -> OpenRequest:
            known = question.proposal.id in decided
            latest = decisions.latest(store, question.proposal) if known else None
            return OpenRequest(question, latest, self.rollback)

        asked = self._recording.questions("approval")
        questions = (ApprovalQuestion.model_validate(each.request) for each in asked)
        # A question that named another run would put the decision there.
        own = (each for each in questions if each.proposal.run_id == self._run.id)
        while some := list(islice(own, 256)):
            yield from in_parallel(look_up, some)
