"""`pinfold build`: the `index` and `bundle` stages, which DVC starts in processes of their own."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from decimal import Decimal
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from pinfold import progress, retrieval
from pinfold.agents import monitor_check, validation
from pinfold.agents.agent import Agent, load_judges
from pinfold.artifacts import code, comments, variables
from pinfold.artifacts.catalog import INDEXES, Catalog, embedder_pointer, index_specs, path_of
from pinfold.bundles import builder
from pinfold.bundles.bundle_stages import output_of
from pinfold.bundles.project import Project
from pinfold.log import logger
from pinfold.models import pointers
from pinfold.progress import counted
from pinfold.records.bundles import Manifest
from pinfold.specs import IndexSpec
from pinfold.stages.flow_discovery import FoundFlow, find_flows


def build_bundle(project: Project, flow: str | None = None) -> Manifest:
    """With a flow, the bundle of its own stage. Otherwise the shared one."""
    return builder.freeze(project, _inspect, output_of(flow))


def _inspect(root: Path, params: Mapping[str, JsonValue]) -> builder.Inspection:
    code.activate(root)
    catalog = Catalog.read(root)
    for comment in comments.accidental(catalog):
        logger.warning(comment)
    findings, by_name = inspect_code(root, params), catalog.pointers
    for name, pointer in by_name.items():
        if warning := pointers.drift_warning(pointer):
            logger.warning(f"{by_name.documents[name].where('name')}: {warning}")
    return findings


def inspect_code(root: Path, params: Mapping[str, JsonValue]) -> builder.Inspection:
    """Check the artifacts in `root` against the code that this process has activated."""
    catalog = Catalog.read(root)
    flows = find_flows(root, catalog, params)
    uses = [(name, *each) for name in catalog.agents for each in _params_of(name, flows, catalog)]
    agents = {name: Agent(root, catalog, name, given) for name, given, _ in uses}
    schemas = validation.freeze_schemas(agents.values())
    for name, given, shape in uses:
        validation.check(Agent(root, catalog, name, given, schemas=schemas), agents, catalog, shape)
    of_outputs = {policy for found in flows.values() for policy in found.policies}
    monitor_check.check_agents(catalog, agents.values(), of_outputs)
    for found in flows.values():
        for policy in found.policies:
            judges = load_judges(
                catalog, policy, partial(Agent, root, catalog, params=found.params)
            )
            validation.check_output_judges(
                judges, policy, catalog, variables.shape_of(found.params)
            )
    return builder.Inspection({name: found.flow for name, found in flows.items()}, schemas)


def _params_of(
    agent: str, flows: Mapping[str, FoundFlow], catalog: Catalog
) -> list[tuple[dict[str, JsonValue], variables.Shape]]:
    """Each set of params that an agent may run with, and what its templates and rules must fit."""
    possible = [flow for flow, found in flows.items() if agent in found.flow.agents]
    known = [flow for flow, found in flows.items() if agent in found.named]
    # Of several flows that may use it, it need fit only one.
    if known := known or (possible if len(possible) == 1 else []):
        for flow in known:
            catalog.agent(agent, flows[flow].params, flow)
        return [(flows[flow].params, variables.shape_of(flows[flow].params)) for flow in known]
    fitting = [each.params for each in flows.values() if agent in catalog.agents_under(each.params)]
    if not fitting:
        flow, found = next(iter(flows.items()))
        catalog.agent(agent, found.params, flow)  # Raises.
    return [(each, None) for each in fitting]


def build_indexes(project: Project, names: Sequence[str] = ()) -> dict[str, retrieval.IndexStats]:
    """All of them, or only those named, beside what other stages have built."""
    folder = project.root / INDEXES
    if not names:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    specs = index_specs(project.root, names or None)
    for name in names:
        specs.need(name, "pinfold build indexes")
    return {name: _build_index(project, name, spec) for name, spec in specs.items()}


def _build_index(project: Project, name: str, spec: IndexSpec) -> retrieval.IndexStats:
    with ExitStack() as stack:
        meters: list[Callable[[int], None]] = []

        def advance(done: int, total: int) -> None:
            if not meters:
                meters.append(stack.enter_context(progress.meter(f"Embedding {name}", total)))
            meters[0](done)

        target = project.root / path_of("index", name)
        pointer = embedder_pointer(project.root, name)
        built = retrieval.build(spec, project.root, target, pointer=pointer, progress=advance)
    embedded = f", {built.embedded:,} newly embedded" if spec.search != "lexical" else ""
    if spec.model and built.embedded:
        embedded += " at an unknown cost" if built.cost is None else f" for ${_decimal(built.cost)}"
    logger.info(f"Indexed {name}: {counted(built.documents, 'document')}{embedded}")
    return built


def _decimal(dollars: float) -> str:
    """Two significant digits at least, so that a small cost does not show as none."""
    return f"{dollars:,.2f}" if dollars >= 0.1 else format(Decimal(f"{dollars:.2g}"), "f")
