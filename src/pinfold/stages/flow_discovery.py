"""Finding a project's flows, and the agents and input columns that each needs."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import JsonValue

from pinfold import yaml_reader
from pinfold.artifacts import code
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles.project import PARAMS
from pinfold.errors import UsageError
from pinfold.records.bundles import Flow

FLOWS = "flows"


def find_flows(root: Path, catalog: Catalog, params: Mapping[str, JsonValue]) -> dict[str, Flow]:
    from pinfold.engine.loader import function_of  # It imports Prefect.

    flows: dict[str, Flow] = {}
    for file in sorted((root / FLOWS).rglob("*.py")):
        path = file.relative_to(root).as_posix()
        source = yaml_reader.read_text(file, path)
        if "pinfold" not in source:
            continue
        dotted = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        module = code.import_module(dotted, path)
        for attribute, value in vars(module).items():
            if (function := function_of(value)) is None or function.__module__ != module.__name__:
                continue
            name, where = function.__name__, f"{path}:{function.__code__.co_firstlineno}"
            if name in flows:
                raise UsageError(
                    f'{where}: {flows[name].entrypoint} is also named "{name}"; rename one'
                )
            _check_parameters(function, params.get(f"{name}.params"), where)
            named = list(_calls_with_literals(ast.parse(source), name))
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


def _calls_with_literals(module: ast.Module, function: str) -> Iterator[tuple[str, str, int]]:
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
