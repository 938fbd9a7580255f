"""A case's outcome as it can be compared: its statuses, and its enumerated or named fields."""

from collections.abc import Iterable, Mapping, Sequence

from pinfold.bundles import output_fields
from pinfold.bundles.bundle import Bundle
from pinfold.history.cases import CaseResult, ResultLine, comparable_id, outputs_of

STATUS = "status"

Value = tuple[str, str]
"""A field, as `AGENT.FIELD`, and one of its values."""


def enumerated(bundles: Iterable[Bundle], flow: str) -> list[str]:
    found = (
        f"{agent}.{field}"
        for bundle in bundles
        for agent in bundle.manifest.flows[flow].agents
        for field in output_fields.of_step(bundle, agent)
    )
    return list(dict.fromkeys(found))


def by_line(result: CaseResult, fields: Sequence[str]) -> dict[str, frozenset[Value]]:
    """Two results have the same outcome where these are equal."""
    return {comparable_id(line): _values(line, fields) for line in result.lines}


def values(outcome: Mapping[str, frozenset[Value]]) -> frozenset[Value]:
    return frozenset[Value]().union(*outcome.values())


def _values(line: ResultLine, fields: Sequence[str]) -> frozenset[Value]:
    outputs = outputs_of(line)
    found = ((field, each) for field in fields for each in output_fields.values_at(outputs, field))
    return frozenset([(STATUS, line["status"]), *found])
