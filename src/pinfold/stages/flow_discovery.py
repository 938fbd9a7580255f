"""Finding a project's flows, and the agents and input columns that each needs."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from pinfold import yaml_reader
from pinfold.artifacts import code
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles.project import PARAMS
from pinfold.engine.flow_scan import StepName, find_steps, output_policies
from pinfold.errors import UsageError
from pinfold.records.bundles import Flow

FLOWS = "flows"


class FoundFlow(NamedTuple):
    flow: Flow
    named: list[str]
    """The agents that it is known to use, and their judges. `flow` has any that it may use."""
    policies: list[str]
    """Those that it is known to give to `with_output`."""
    params: dict[str, JsonValue]


def find_flows(
    root: Path, catalog: Catalog, params: Mapping[str, JsonValue]
) -> dict[str, FoundFlow]:
    from pinfold.engine.loader import function_of  # It imports Prefect.

    flows: dict[str, FoundFlow] = {}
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
                    f'{where}: {flows[name].flow.entrypoint} is also named "{name}"; rename one'
                )
            _check_parameters(function, params.get(f"{name}.params"), where)
            entrypoint = f"{module.__name__}:{attribute}"
            own = params.get(f"{name}.params")
            own = own if isinstance(own, dict) else {}
            steps = find_steps(root, module.__name__, name, own)
            flows[name] = _describe(entrypoint, list(steps), catalog, own)
    if not flows:
        raise UsageError(
            f"the bundle has no flow; write a @pinfold.flow in {FLOWS}/, and list that folder in "
            "the deps of the bundle stage in dvc.yaml"
        )
    return flows


def _describe(
    entrypoint: str, steps: list[StepName], catalog: Catalog, params: dict[str, JsonValue]
) -> FoundFlow:
    calls = [step for step in steps if step.call == "agent"]
    for step in calls:
        if step.name is not None:
            catalog.agents.need(step.name, step.where)
    named = list(dict.fromkeys(step.name for step in calls if step.name))
    computed = any(step.name is None for step in calls)
    agents = list(dict.fromkeys([*named, *catalog.agents_under(params)])) if computed else named
    made = {"id", *catalog.agents, *(step.name for step in steps if step.call == "field")}
    # A field whose name is computed could be any that an agent sees.
    sees = [] if None in made else [f for agent in named for f in catalog.agents[agent].sees]
    needs = [field for field in dict.fromkeys(sees) if field not in made]
    policies = output_policies((step for step in steps if step.name), catalog.policies)
    judged_by = [*(catalog.agents[name].policy for name in named), *policies]
    judges = [judge for policy in judged_by for judge in catalog.judges_of(policy)]
    flow = Flow(entrypoint=entrypoint, agents=agents, needs=needs)
    return FoundFlow(flow, [*named, *judges], policies, params)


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
