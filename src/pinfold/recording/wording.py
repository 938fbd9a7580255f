"""Comparing faults by code, so that a run still replays after a message has been reworded.

A message reaches the results file and the model's repair request. So where a fault has the code
that the recording has, the recorded message is used in place of today's.
"""

from collections.abc import Iterable, Sequence

from pinfold.records.recording import VERBATIM, Outcome, Refusal, Violation


class RecordedWording:
    """The messages that one item got in one step.

    Commit 2816551 recorded no codes. Its violations are matched `by_rule`, which is safe only on
    the bundle that they came from: in a fork, a rule of the same name may demand something else.
    """

    def __init__(self, refusals: Iterable[Refusal], *, by_rule: bool) -> None:
        self._unused, self._by_rule = list(refusals), by_rule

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
        if failure and failure.code and recorded.failure and recorded.failure.code == failure.code:
            failure = recorded.failure
        return outcome.model_copy(update={"violations": violations, "failure": failure})

    def _restore(self, fresh: Sequence[Violation], old: Sequence[Violation]) -> list[Violation]:
        """`fresh` with the messages of `old`, or nothing if they are not the same violations."""
        if len(fresh) != len(old) or not all(map(self._same, fresh, old)):
            return []
        pairs = zip(fresh, old, strict=True)
        return [each.model_copy(update={"message": was.message}) for each, was in pairs]

    def _same(self, fresh: Violation, old: Violation) -> bool:
        if fresh.rule != old.rule:
            return False
        if fresh.code != VERBATIM and (old.code == fresh.code if old.code else self._by_rule):
            return True
        return fresh.message == old.message
