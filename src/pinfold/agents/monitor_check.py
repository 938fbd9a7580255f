"""Refusing a policy's `monitor` of a field whose values could never be counted."""

from collections.abc import Collection, Iterable

from pinfold.agents.agent import Agent
from pinfold.agents.validation import output_shape
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles import output_fields
from pinfold.errors import UsageError, suggest


def check_agents(catalog: Catalog, agents: Iterable[Agent], of_outputs: Collection[str]) -> None:
    """One of a policy's agents must have the field. Only a run tells the policies `of_outputs`."""
    known: dict[str, list[str]] = {}
    for agent in agents:
        if agent.spec.policy and agent.spec.policy not in of_outputs:
            schema, written = agent.output_model.model_json_schema(), output_shape(agent)
            fields = output_fields.of_schema(schema, agent.spec.choices)
            # A field that is read under one name and written under another is never found.
            found = (name for name in fields if name in written or name.split(".")[0] in written)
            known.setdefault(agent.spec.policy, []).extend(found)
    for policy, names in known.items():
        check_policy(catalog, policy, names)


def check_policy(catalog: Catalog, policy: str, enumerated: Collection[str]) -> None:
    for field in catalog.policies[policy].monitor:
        if field not in enumerated:
            where = catalog.policies.documents[policy].where("monitor", field)
            raise UsageError(
                f'{where}: "{field}" is no enumerated output field, which is a Literal, an Enum, '
                f"a bool or one with choices; {suggest(field, enumerated)}"
            )
