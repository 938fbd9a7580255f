"""`pinfold build`: the `index` and `bundle` stages, which DVC starts in processes of their own."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

from pydantic import JsonValue

from pinfold import progress, retrieval
from pinfold.agents import validation
from pinfold.agents.agent import Agent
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
    schemas = validation.freeze_schemas(Agent(root, catalog, name, {}) for name in catalog.agents)
    agents = {name: Agent(root, catalog, name, {}, schemas=schemas) for name in catalog.agents}
    flows = find_flows(root, catalog, params)
    for name, agent in agents.items():
        for shape in _param_shapes(name, flows, params):
            validation.check(agent, agents, catalog, shape)
    return builder.Inspection({name: found.flow for name, found in flows.items()}, schemas)


def _param_shapes(
    agent: str, flows: Mapping[str, FoundFlow], params: Mapping[str, JsonValue]
) -> list[variables.Shape]:
    """The params that an agent's templates and rules must fit."""
    shapes = {flow: variables.shape_of(params.get(f"{flow}.params", {})) for flow in flows}
    if known := [shapes[flow] for flow, found in flows.items() if agent in found.named]:
        return known
    # Of several flows that may use it, it need fit only one.
    possible = [shapes[flow] for flow, found in flows.items() if agent in found.flow.agents]
    return possible if len(possible) == 1 else [None]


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
