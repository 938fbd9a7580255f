"""The `bundle` stage: check a copy of the project, and freeze it as a bundle."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from pinfold.agents import validation
from pinfold.agents.agent import Agent
from pinfold.artifacts import code, variables
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles import builder
from pinfold.bundles.project import Project
from pinfold.log import logger
from pinfold.models import pointers
from pinfold.records.bundles import Manifest
from pinfold.stages.flow_discovery import find_flows


def build_bundle(project: Project) -> Manifest:
    return builder.freeze(project, _inspect)


def _inspect(root: Path, params: Mapping[str, JsonValue]) -> builder.Inspection:
    code.activate(root)
    findings, by_name = inspect_code(root, params), Catalog.read(root).pointers
    for name, pointer in by_name.items():
        if warning := pointers.drift_warning(pointer):
            logger.warning(f"{by_name.documents[name].where('name')}: {warning}")
    return findings


def inspect_code(root: Path, params: Mapping[str, JsonValue]) -> builder.Inspection:
    """Check the artifacts in `root` against the code that this process has activated."""
    catalog = Catalog.read(root)
    schemas = validation.freeze_schemas(Agent(root, catalog, name, {}) for name in catalog.agents)
    agents = {name: Agent(root, catalog, name, {}, schemas=schemas) for name in catalog.agents}
    flows = find_flows(root, catalog, params)
    for name, agent in agents.items():
        users = [flow for flow, found in flows.items() if name in found.agents]
        shapes = [variables.shape_of(params.get(f"{flow}.params", {})) for flow in users]
        for shape in shapes or [None]:
            validation.check(agent, agents, catalog, shape)
    return builder.Inspection(flows, schemas)
