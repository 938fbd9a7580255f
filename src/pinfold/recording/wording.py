"""Comparing faults by code, so that a run still replays after a message has been reworded.

A message reaches the results file and the model's repair request. So where a fault has the code
that the recording has, the recorded message is used in place of today's.
"""

from collections.abc import Iterable, Sequence

from pinfold.records.recording import VERBATIM, Outcome, Refusal, Violation


class RecordedWording:
    """The messages that one item got in one step.

    Commit 2816551 recorded no codes. With `same_bundle`, one of its violations matches if it has
    the rule and mentions the code's subject. In a fork that rule may demand something else.
    """

    def __init__(self, refusals: Iterable[Refusal], *, same_bundle: bool) -> None:
        self._unused, self._same_bundle = list(refusals), same_bundle

    def restore_refusal(self, refusal: Refusal) -> Refusal:
        for recorded in self._unused:
            if recorded.text == refusal.text and (
                violations := self._restore(refusal.violations, recorded.violations)
            ):
                self._unused.remove(recorded)
                return Refusal(text=refusal.text, violations=violations)
        return refusal

    def restore_outcome(self, outcome: Outcome, recorded: Outcome) -> Outcome:
        violations = self._restore(outcome.violations, recorded.violations) or outcome.violations
        failure = outcome.failure
        was = recorded.failure
        if (
            failure
            and was
            and failure.kind in ("exception", "stopped")
            and failure.code
            and was.code == failure.code
        ):
            failure = was
        return outcome.model_copy(update={"violations": violations, "failure": failure})

    def _restore(self, fresh: Sequence[Violation], old: Sequence[Violation]) -> list[Violation]:
        """`fresh` with the messages of `old`, or nothing if they are not the same violations."""
        if len(fresh) != len(old) or not all(map(self._same, fresh, old)):
            return []
        pairs = zip(fresh, old, strict=True)
        return [each.model_copy(update={"message": was.message}) for each, was in pairs]

    def _same(self, fresh: Violation, old: Violation) -> bool:
        if fresh.rule != old.rule or fresh.code in (None, VERBATIM):
            return (fresh.rule, fresh.message) == (old.rule, old.message)
        if old.code is None and self._same_bundle:
            return str(fresh.code).partition(":")[2] in old.message
        return fresh.code == old.code or fresh.message == old.message
