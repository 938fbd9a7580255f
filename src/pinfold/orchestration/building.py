"""The `index` and `bundle` stages. Each runs in a process of its own, started by DVC."""

import ast
import inspect
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from pydantic import JsonValue

from pinfold import handwritten, progress, retrieval
from pinfold.agents import inspection, pointers
from pinfold.agents.agent import Agent
from pinfold.artifacts import code, variables
from pinfold.artifacts.catalog import INDEXES, Catalog, index_specs, path_of
from pinfold.bundles import freezing
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.progress import counted
from pinfold.records.bundles import Flow, Manifest
from pinfold.specs import IndexSpec

FLOWS = "flows"


def build_indexes(project: Project) -> dict[str, retrieval.Built]:
    folder = project.root / INDEXES
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return {
        name: _build_index(project, name, spec) for name, spec in index_specs(project.root).items()
    }


def _build_index(project: Project, name: str, spec: IndexSpec) -> retrieval.Built:
    with ExitStack() as stack:
        meters: list[Callable[[int], None]] = []

        def advance(done: int, total: int) -> None:
            if not meters:
                meters.append(stack.enter_context(progress.meter(f"Embedding {name}", total)))
            meters[0](done)

        target = project.root / path_of("index", name)
        built = retrieval.build(spec, project.root, target, progress=advance)
    embedded = f", {built.embedded:,} newly embedded" if spec.search != "lexical" else ""
    progress.note(f"Indexed {name}: {counted(built.documents, 'document')}{embedded}")
    return built


def build_bundle(project: Project) -> Manifest:
    return freezing.freeze(project, _inspect)


def _inspect(root: Path, params: Mapping[str, JsonValue]) -> freezing.Findings:
    code.adopt(root)
    findings, pointing = inspect_code(root, params), Catalog.read(root).pointers
    for name, pointer in pointing.items():
        if warning := pointers.drift_warning(pointer):
            progress.warn(f"{pointing.documents[name].where('name')}: {warning}")
    return findings


def inspect_code(root: Path, params: Mapping[str, JsonValue]) -> freezing.Findings:
    """Check the artifacts in `root` against the code that this process has adopted."""
    catalog = Catalog.read(root)
    agents = {name: Agent(root, catalog, name, {}) for name in catalog.agents}
    schemas = inspection.freeze_schemas(agents)
    flows = _find_flows(root, catalog, params)
    for name, agent in agents.items():
        users = [flow for flow, found in flows.items() if name in found.agents]
        shapes = [variables.shape_of(params.get(f"{flow}.params", {})) for flow in users]
        for shape in shapes or [None]:
            inspection.check(agent, agents, catalog, shape)
    return freezing.Findings(flows, schemas)


def _find_flows(root: Path, catalog: Catalog, params: Mapping[str, JsonValue]) -> dict[str, Flow]:
    from pinfold.orchestration.flows import function_of

    flows: dict[str, Flow] = {}
    for file in sorted((root / FLOWS).rglob("*.py")):
        path = file.relative_to(root).as_posix()
        source = handwritten.read_text(file, path)
        if "pinfold" not in source:
            continue
        module = code.module(
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), path
        )
        for attribute, value in vars(module).items():
            if (function := function_of(value)) is None or function.__module__ != module.__name__:
                continue
            name, where = function.__name__, f"{path}:{function.__code__.co_firstlineno}"
            if name in flows:
                raise UsageError(
                    f'{where}: {flows[name].entrypoint} is also named "{name}"; rename one'
                )
            _check_parameters(function, params.get(f"{name}.params"), where)
            named = list(_literals(ast.parse(source), name))
            agents = [text for call, text, _ in named if call == "agent"]
            for _, text, line in (each for each in named if each[0] == "agent"):
                catalog.agents.need(text, f"{path}:{line}")
            made = {
                "id",
                *catalog.agents,
                *(text for call, text, _ in named if call == "with_field"),
            }
            sees = [field for agent in agents for field in catalog.agents[agent].sees]
            flows[name] = Flow(
                entrypoint=f"{module.__name__}:{attribute}",
                agents=list(dict.fromkeys(agents)),
                needs=[field for field in dict.fromkeys(sees) if field not in made],
            )
    if not flows:
        raise UsageError(
            f"the bundle has no flow; write a @pinfold.flow in {FLOWS}/, and list that folder in "
            "the deps of the bundle stage in dvc.yaml"
        )
    return flows


def _check_parameters(function: object, params: JsonValue, where: str) -> None:
    assert inspect.isfunction(function)
    signature, name = inspect.signature(function), function.__name__
    given = params if isinstance(params, dict) else {}
    try:
        signature.bind(None, **{key: None for key in given if key in signature.parameters})
    except TypeError as error:
        raise UsageError(
            f"{where}: the flow {name} is called with its items, and then with {name}.params from "
            f"{PARAMS}, and these do not fit: {error}"
        ) from None


def _literals(module: ast.Module, function: str) -> Iterator[tuple[str, str, int]]:
    """Each `call("text", …)` in a function, and in the module's other names that it leads to."""
    defined: dict[str, ast.stmt] = {}
    for statement in module.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                defined[name] = statement
    reached = [defined.pop(function)] if function in defined else []
    for statement in reached:
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=name) if name in defined:
                    reached.append(defined.pop(name))
                case ast.Call(
                    func=ast.Attribute(attr=call) | ast.Name(id=call),
                    args=[ast.Constant(value=str(text)), *_],
                ):
                    yield call, text, node.lineno
