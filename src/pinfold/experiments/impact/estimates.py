"""Estimating the model calls that an item still needs, from those that it made before."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, cast

from pinfold.bundles.bundle import Bundle
from pinfold.models import prices
from pinfold.records.encoding import dumps
from pinfold.records.recording import Call, Reply, Usage
from pinfold.records.runs import base_name
from pinfold.store.runs import Run

_CHARACTERS_PER_TOKEN = 4
_OUTPUT_TOKENS = 100
"""For a run that has no reply to go by."""


class CallEstimator:
    """It prices tokens with the bundle's own pointers, as if none were cached."""

    def __init__(self, bundle: Bundle, past: Run) -> None:
        self._catalog = bundle.catalog
        self._agents = bundle.catalog.agents_under(bundle.manifest.flow_params(past.plan.flow))
        usage = past.end.usage if past.end else Usage()
        self._usual_output = usage.output_tokens // (usage.model_calls or 1) or _OUTPUT_TOKENS

    def usage(self, step: str, recorded: Sequence[Call], unasked: Sequence[Call] = ()) -> Usage:
        """`recorded` are the calls that no longer serve. `unasked` take the place of the first."""
        old = [each for each in recorded if each.kind == "model" and not each.failure]
        # The agent's own model is asked after an embedder, and before a judge. It may be another.
        own = next((x.name for x in old if "embed" not in cast(dict[str, Any], x.request)), None)
        agent = self._agents.get(base_name(step))
        renamed = {own: agent.model} if agent else {}
        total = Usage()
        for was, new in zip_longest(old, unasked):
            total += self._one(new.name if new else renamed.get(was.name, was.name), was, new)
        return total

    def _one(self, name: str, old: Call | None, new: Call | None) -> Usage:
        was = Reply.model_validate(old.response) if old else Reply(output_tokens=self._usual_output)
        longer = _size(new) - _size(old) if new else 0
        tokens = max(was.input_tokens + round(longer / _CHARACTERS_PER_TOKEN), 1), was.output_tokens
        pointer = self._catalog.pointers.get(name)
        cost = prices.estimate(pointer, *tokens) if pointer and not was.lacks_usage else None
        return Usage(model_calls=1, input_tokens=tokens[0], output_tokens=tokens[1], cost=cost)


def _size(call: Call | None) -> int:
    return len(dumps(call.request)) if call else 0
