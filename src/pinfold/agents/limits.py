"""What one item has used of a policy's limits, in one step."""

from pinfold.records.recording import Reply, Usage, Violation, coded
from pinfold.specs import Policy


class Meter:
    """A judge's meter is `within` that of what it judges, and all that it counts is in both."""

    def __init__(self, policy: Policy, within: "Meter | None" = None) -> None:
        self.usage = Usage()
        self.fallbacks: set[str] = set()
        self._policy, self._used = policy, {"model_calls": 0, "tool_calls": 0, "tokens": 0}
        self._meters: list[Meter] = [*(within._meters if within else ()), self]

    @property
    def is_nested(self) -> bool:
        return len(self._meters) > 1

    @property
    def policies(self) -> list[Policy]:
        """Those whose limits and budgets hold."""
        return [meter._policy for meter in self._meters]

    def count(self, limit: str, amount: int) -> None:
        for meter in self._meters:
            meter._used[limit] += amount

    def add(self, reply: Reply) -> None:
        self.count("tokens", reply.input_tokens + reply.output_tokens)
        for meter in self._meters:
            meter.usage += Usage.of(reply)
            meter.fallbacks |= {reply.fallback} if reply.fallback else set()

    def exceeded(self, *limits: str) -> list[Violation]:
        """The violation of the first of these limits that is exceeded. The default is all."""
        for meter in self._meters:
            for limit in limits or self._used:
                most = getattr(meter._policy.limits, limit)
                if most is not None and meter._used[limit] > most:
                    message = f"the item needed more than {most:,} {limit.replace('_', ' ')}"
                    return [Violation.of(f"limits.{limit}", coded(f"over:{most:,}", message))]
        return []
