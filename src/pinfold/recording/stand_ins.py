"""A tape hook for experiments: stand-in tool results and hidden documents, recorded as if real."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.recording.tape import LiveCall
from pinfold.records.recording import Call
from pinfold.records.variation import Variation


def may_borrow(variation: Variation, call: Call) -> bool:
    """Whether another run's response may serve this call without hiding the variation."""
    if call.kind == "retrieval":
        return call.name not in variation.hidden
    if call.kind == "tool":
        return call.name not in {**variation.results, **variation.tools}
    return call.kind != "action"


@contextmanager
def hook(variation: Variation, call: LiveCall) -> Iterator[None]:
    hidden = variation.hidden.get(call.name, []) if call.kind == "retrieval" else []
    if call.kind == "tool" and call.name in variation.results:
        call.response = variation.results[call.name]
    elif hidden is None:
        call.response = []
    yield
    if hidden:
        call.response = [hit for hit in call.response if hit["id"] not in hidden]
