"""Validating an agent when the bundle is built, and freezing its JSON Schemas."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import PydanticUserError

from pinfold.actions.action import Action
from pinfold.agents.agent import Agent, GateJudge
from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.artifacts.variables import Shape, TemplateChecker
from pinfold.errors import UsageError, suggest
from pinfold.gate.draft import CONTEXT, FOR_JUDGES
from pinfold.gate.verdict import Locate
from pinfold.models import prices
from pinfold.models.messages import ANSWER_TOOL
from pinfold.recording.tools import JsonFunction
from pinfold.specs import NAME, McpServer, Policy

_WELL_KNOWN = {"local", "openai", "anthropic"}


def freeze_schemas(agents: Iterable[Agent]) -> dict[str, bytes]:
    """The schemas of the agents' outputs and tools, by their paths in the bundle."""
    frozen: dict[str, bytes] = {}
    for agent in agents:
        for path, schema in _schemas(agent):
            content = json.dumps(schema, indent=2, ensure_ascii=False).encode() + b"\n"
            if frozen.setdefault(path, content) != content:
                raise UsageError(
                    f'{agent.where("tools")}: another tool is also named "{schema["name"]}"; '
                    "rename one"
                )
    return frozen


def _schemas(agent: Agent) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        output = agent.output_model.model_json_schema()
        tools = [tool.schema() for tool in _functions(agent)]
    except (PydanticUserError, NameError, UsageError) as error:
        problem = f"a tool or the output has no JSON Schema: {str(error).splitlines()[0]}"
        raise UsageError(f"{agent.where()}: {problem}") from None
    if output.get("type") != "object" and "$ref" not in output:
        raise UsageError(f"{agent.where('output')}: the output must be a model with named fields")
    if '"uniqueItems": true' in json.dumps(output):
        raise UsageError(
            f"{agent.where('output')}: a set has no fixed order, so its results would not replay "
            "to the same bytes; use a list"
        )
    yield path_of("output", agent.name), output
    yield from ((path_of("tool", str(tool["name"])), tool) for tool in tools)
    for server in agent.mcp_clients:
        yield path_of("tool", McpServer.frozen_as(agent.name, server.name)), server.list_tools()


def _functions(agent: Agent) -> list[JsonFunction]:
    return [*agent.lookups.values(), *agent.tools.values()]


def output_shape(agent: Agent) -> dict[str, Shape]:
    model = agent.output_model
    fields = {**model.model_fields, **model.model_computed_fields}
    return {
        getattr(info, "serialization_alias", None) or name: None for name, info in fields.items()
    }


def check(
    agent: Agent,
    agents: Mapping[str, Agent],
    catalog: Catalog,
    params: Shape,
    judged: Mapping[str, Shape] | None = None,
) -> None:
    """For a judge, `judged` has the shapes of what it is given beside the item's fields."""
    _check_pointer(agent, catalog)
    _check_allowed(agent)
    _check_mcp_tools(agent)
    spec, where = agent.spec, agent.where
    checker = TemplateChecker(agent.templates, agent.name)
    tools: dict[str, Shape] = {}
    known = {name: output_shape(agents[name]) for name in spec.sees if name in agents}
    item = {name: {**known, **(judged or {})}.get(name) for name in spec.sees}
    scope: dict[str, Shape] = {"item": item, "params": params, "tools": tools}
    for name, lookup in spec.lookups.items():
        checker.value(lookup.arguments, scope, where("lookups", name, "arguments"))
        _check_arguments(agent, name)
        tools[name] = None
    if retrieve := spec.retrieve:
        checker.value(retrieve.query, scope, where("retrieve", "query"))
        agent.require_index(retrieve.index, where("retrieve", "index"))
        index = agent.indexes[retrieve.index]
        document: Shape = dict.fromkeys(index.fields) if len(index) else None
        scope["retrieved"] = [document]
        if turns := retrieve.as_turns:
            with_doc = scope | {"doc": document}
            checker.value(turns.model_dump(), with_doc, where("retrieve", "as_turns"))
    if spec.instructions:
        checker.prompt(spec.instructions, scope, where("instructions"))
    else:
        _check_uses(agent, checker)
        scope["retrieved"] = None
    checker.value(spec.message, scope, where("message"))
    output = output_shape(agent)
    for name, expression in spec.choices.items():
        if name not in output:
            raise UsageError(
                f'{where("choices", name)}: no output field is "{name}"; {suggest(name, output)}'
            )
        checker.value(expression, scope, where("choices", name))
    scope = {"retrieved": None, "calls": None} | scope
    agent.gate.check_names(
        scope,
        output,
        dict.fromkeys(agent.policy.tool_rules if spec.function else ())
        | {tool.name: tool.parameters for tool in agent.mcp_tools}
        | {tool.name: dict.fromkeys(tool.signature.parameters) for tool in _functions(agent)},
    )
    scope["output"] = output
    for judge in agent.judges.values():
        _check_judge_sees_output(judge)
        _check_judge_sees(judge, agent)
        check(judge.agent, agents, catalog, params, {name: scope[name] for name in FOR_JUDGES})
        judge.rule.check_names(scope, output_shape(judge.agent))
    asks = not spec.function
    _check_judges_fit(agent.judges, agent.policy, agent.policy_where, catalog, asks=asks)


def _check_judge_sees_output(judge: GateJudge) -> None:
    if "output" not in judge.agent.spec.sees:
        raise UsageError(
            f"{judge.agent.where('sees')}: {judge.rule.where('judge')} makes this agent a judge, "
            'and it does not see what it is to judge; add "output"'
        )


def _check_judge_sees(judge: GateJudge, agent: Agent) -> None:
    """It may see no more than the agent does, or its message could tell the agent the rest."""
    where, sees = judge.agent.where("sees"), agent.spec.sees
    for name in judge.agent.spec.sees:
        if name in FOR_JUDGES and name in sees:
            raise UsageError(
                f'{where}: to a judge, "{name}" is part of the answer that it judges, but '
                f"{agent.name} sees a field of that name; rename the field"
            )
        if name not in (known := [*FOR_JUDGES, *sees]):
            raise UsageError(
                f'{where}: a judge of {agent.name} cannot see "{name}", since {agent.name} does '
                f"not; {suggest(name, known)}"
            )


def check_output_judges(
    judges: Mapping[str, GateJudge],
    policy: str,
    catalog: Catalog,
    params: Shape,
    output: Shape = None,
) -> None:
    """Check the judges of a policy that `with_output` is given."""
    for judge in judges.values():
        _check_judge_sees_output(judge)
        scope = {"item": None, "params": params, "output": output}
        judge.rule.check_names(scope, output_shape(judge.agent))
    where = catalog.policies.documents[policy].where
    _check_judges_fit(judges, catalog.policies[policy], where, catalog, asks=False)


def _check_judges_fit(
    judges: Mapping[str, GateJudge], policy: Policy, where: Locate, catalog: Catalog, *, asks: bool
) -> None:
    """Check a policy's limit and budget against its judges. `asks` adds the agent's own call."""
    agents = {judge.agent.name: judge.agent for judge in judges.values()}.values()
    least = asks + sum(not agent.function for agent in agents)
    if policy.limits.model_calls < least:
        raise UsageError(
            f"{where('limits', 'model_calls')}: the judges' calls count too, so no item could "
            f"pass with fewer than {least}; raise it"
        )
    for agent in agents if policy.budget.usd else ():
        _check_prices(agent, catalog, where("budget", "usd"))


def _check_uses(agent: Agent, checker: TemplateChecker) -> None:
    prompts = agent.templates.prompts
    for kind, name, variables, where in agent.uses:
        if name is None:
            continue
        if kind == "index":
            agent.require_index(name, where)
        elif kind == "model":
            agent.pointers.need(name, where)
        elif variables is not None or name not in prompts:
            # Only names are checked: the module may serve several agents, which see other fields.
            checker.prompt(name, dict.fromkeys([*CONTEXT, *(variables or ())]), where)


def _check_mcp_tools(agent: Agent) -> None:
    taken = {ANSWER_TOOL, *(tool.name for tool in _functions(agent))}
    for tool in agent.mcp_tools:
        if tool.name in taken or not re.fullmatch(NAME, tool.name):
            fault = "is taken" if tool.name in taken else "holds more than letters, digits, - and _"
            raise UsageError(
                f'{tool.server.where}: the tool name "{tool.name}" {fault}; list the server\'s '
                'other tools in its "tools"'
            )
        if agent.spec.policy and tool.name not in agent.policy.tools:
            raise agent.not_allowed(tool.name, "tools")
        taken.add(tool.name)


def _check_pointer(agent: Agent, catalog: Catalog) -> None:
    if agent.pointer.provider not in _WELL_KNOWN:
        from pinfold.models.providers import connecting

        connecting.provider_class(agent.pointer, agent.pointer_where("provider"))
    for used in agent.pointer_names:
        where = catalog.pointers.documents[used].where("fallback")
        for name in catalog.pointers[used].fallback:
            catalog.pointers.need(name, where)
            if name == used:
                raise UsageError(f"{where}: it names itself; name another")
    if agent.policy.budget.usd:
        _check_prices(agent, catalog, agent.policy_where("budget", "usd"))


def _check_prices(agent: Agent, catalog: Catalog, where: str) -> None:
    """A budget is for the whole run, so every model that it may call needs a price."""
    others = catalog.agents_under(agent.params).values()
    names = {*agent.pointer_names, *(spec.model for spec in others)}
    names |= {spec.model for spec in catalog.indexes.values() if spec.model}
    names &= catalog.pointers.keys()
    names |= {fallback for name in names for fallback in catalog.pointers[name].fallback}
    for name in sorted(names & catalog.pointers.keys()):
        if unknown := prices.missing_price(catalog.pointers[name]):
            raise UsageError(
                f"{where}: no price is known for {unknown.model}; give "
                f'{path_of("model", name)} a "{unknown.missing}"'
            )


def _check_allowed(agent: Agent) -> None:
    policy = agent.policy
    for tool in _functions(agent):
        key = "actions" if isinstance(tool, Action) else "tools"
        if tool.name == ANSWER_TOOL:
            raise UsageError(f'{agent.where("tools")}: "{ANSWER_TOOL}" is taken; rename the tool')
        if tool.name not in getattr(policy, key) and (
            agent.spec.policy or isinstance(tool, Action)
        ):
            raise agent.not_allowed(tool.name, key)
    known = [*policy.tools, *policy.actions]
    if unknown := policy.tool_rules.keys() - known:
        name = min(unknown)
        raise UsageError(
            f'{agent.policy_where("tool_rules", name)}: the policy allows no tool "{name}"; '
            f"{suggest(name, known)}"
        )


def _check_arguments(agent: Agent, name: str) -> None:
    tool = agent.lookups[name]
    try:
        tool.signature.bind(**agent.spec.lookups[name].arguments)
    except TypeError as error:
        raise UsageError(
            f"{agent.where('lookups', name, 'arguments')}: these do not fit "
            f"{tool.name}({', '.join(tool.signature.parameters)}): {error}"
        ) from None
