"""A case's outcome as it can be compared: its statuses, and its enumerated or named fields."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pinfold.bundles import output_fields
from pinfold.bundles.bundle import Bundle
from pinfold.history.cases import CaseResult, ResultLine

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
    # Among other rows, one may have been renamed for having the id of a part or a group.
    return {line["id"].removesuffix(" (input)"): _values(line, fields) for line in result.lines}


def values(outcome: Mapping[str, frozenset[Value]]) -> frozenset[Value]:
    return frozenset[Value]().union(*outcome.values())


def outputs_of(line: ResultLine) -> dict[str, Any]:
    return dict(line["earlier"]) | ({line["agent"]: line["output"]} if line["agent"] else {})


def _values(line: ResultLine, fields: Sequence[str]) -> frozenset[Value]:
    outputs = outputs_of(line)
    found = ((field, each) for field in fields for each in output_fields.values_at(outputs, field))
    return frozenset([(STATUS, line["status"]), *found])
