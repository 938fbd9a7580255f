"""Finding the factors of a flow, each with the edit that perturbs it."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import JsonValue

from pinfold.agents import source_scan
from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.experiments.factors import Edit, Factor
from pinfold.experiments.variants import OPENING, Variant, join_sections, split_sections
from pinfold.history.flow_shape import output_policies
from pinfold.records.encoding import dumps
from pinfold.records.recording import FLOW, Call
from pinfold.records.runs import base_name
from pinfold.specs import AgentSpec, McpServer

_INCLUDE = re.compile(r"""\{%-?\s*(?:include|import|from|extends)\s+["']([^"']+)["']""")
_CHARS_PER_TOKEN = 4


def _removable(name: str, how: str, edit: Edit, agents: Iterable[str] | None, **kw: Any) -> Factor:
    return Factor(name, how, edit, None if agents is None else frozenset(agents), edit, **kw)


def discover(bundle: Bundle, flow: str, calls: Sequence[Call] = ()) -> list[Factor]:
    """A flow's factors. The documents and tool results in `calls` are factors too."""
    catalog, params = bundle.catalog, bundle.manifest.flow_params(flow)
    names = bundle.manifest.flows[flow].agents or catalog.agents_under(params)
    steps = {name: catalog.agent(name, params, flow) for name in names}
    of_outputs = output_policies(bundle, flow)
    judged = _agents_using(steps, lambda spec: catalog.judges_of(spec.policy))
    for judge in (judge for policy in of_outputs for judge in catalog.judges_of(policy)):
        judged.setdefault(judge, []).append(FLOW)
    specs = steps | {
        name: spec for name, spec in catalog.agents_under(params).items() if name in judged
    }
    found = [
        *_prompt_factors(bundle, specs),
        *_tool_factors(specs),
        *_mcp_factors(bundle, specs),
        *_step_factors(steps),
        *_index_factors(bundle, specs),
        *_rule_factors(bundle, specs, of_outputs),
        *_model_factors(bundle, specs),
        *_param_factors(bundle, flow),
        *{factor.name: factor for factor in _call_factors(calls)}.values(),
    ]
    return [_through_judges(factor, judged, steps) for factor in found]


def _through_judges(
    factor: Factor, judged: Mapping[str, list[str]], steps: Container[str]
) -> Factor:
    """What changes a judge changes the gate of the steps that it judges, and is no ablation's."""
    if not (judges := judged.keys() & (factor.agents or ())):
        return factor
    own = {name for name in factor.agents or () if name in steps}
    reached = frozenset(own.union(*(judged[judge] for judge in judges)))
    by_name_only = factor.by_name_only or not own
    return replace(factor, agents=reached, reaches_judge=True, by_name_only=by_name_only)


def _agents_using(
    specs: Mapping[str, AgentSpec], used: Callable[[AgentSpec], Iterable[str]]
) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {}
    for agent, spec in specs.items():
        for name in dict.fromkeys(used(spec)):
            users.setdefault(name, []).append(agent)
    return users


def _names_in_code(
    bundle: Bundle, spec: AgentSpec, kind: str, all_names: Iterable[str]
) -> list[str]:
    """The prompts or indexes that a function agent names, or all if it computes a name."""
    found = source_scan.find_uses(bundle.root, spec.function) if spec.function else ()
    names = [use.name for use in found if use.kind == kind]
    return list(all_names if None in names else filter(None, names))


def _prompt_factors(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    prompts = bundle.catalog.prompts

    def reached(spec: AgentSpec) -> list[str]:
        own = [spec.instructions] if spec.instructions else []
        names = own + _names_in_code(bundle, spec, "prompt", prompts)
        names += _INCLUDE.findall(spec.message or "")
        for name in names:
            included = _INCLUDE.findall(prompts.get(name.removesuffix(".md"), ""))
            names += [each for each in included if each not in names]
        return [name.removesuffix(".md") for name in names]

    def rewrite(prompt: str, slug: str, body: str | None, variant: Variant) -> None:
        path, original = variant.path("prompt", prompt), split_sections(prompts[prompt])
        heading = "" if slug == OPENING else original[slug].partition("\n")[0] + "\n\n"
        # By the original's slugs, since taking one section out may renumber another.
        edits = variant.notes.setdefault(path, {})
        edits[slug] = "" if body is None else f"{heading}{str(body).strip()}\n\n"
        variant.put(path, join_sections(original | edits))

    for prompt, agents in _agents_using(specs, reached).items():
        sections = split_sections(prompts.get(prompt, ""))
        for slug, text in sections.items():
            if text.strip():
                edit, tokens = partial(rewrite, prompt, slug), -(-len(text) // _CHARS_PER_TOKEN)
                name, remove = f"prompt:{prompt}#{slug}".removesuffix("#"), partial(edit, None)
                factor = _removable(name, "removed", remove, agents, put=edit, tokens=tokens)
                # The text above a prompt's sections states the task itself.
                yield replace(factor, by_name_only=slug == OPENING and len(sections) > 1)


def _tool_factors(specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def references(spec: AgentSpec) -> list[str]:
        return [*spec.tools, *(lookup.tool for lookup in spec.lookups.values())]

    def disable(reference: str, agents: list[str], variant: Variant) -> None:
        for agent in agents:
            with variant.editing(variant.path("agent", agent)) as spec:
                spec["tools"] = [each for each in spec.get("tools", ()) if each != reference]
                lookups = spec.get("lookups", {}).items()
                spec["lookups"] = {key: each for key, each in lookups if each["tool"] != reference}

    def swap(name: str, reference: str, variant: Variant) -> None:
        if not (isinstance(reference, str) and ":" in reference):
            raise UsageError(f"tool:{name} takes another function, such as tasks.tools:stand_in")
        variant.variation.tools[name] = reference

    for reference, agents in _agents_using(specs, references).items():
        name, edit = reference.partition(":")[2], partial(disable, reference, agents)
        yield _removable(f"tool:{name}", "disabled", edit, agents, put=partial(swap, name))


def _mcp_factors(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def disable(tool: str, places: list[tuple[str, str, list[str]]], variant: Variant) -> None:
        for agent, name, offered in places:
            with variant.editing(variant.path("agent", agent)) as spec:
                left = spec["mcp"][name].get("tools") or offered
                spec["mcp"][name]["tools"] = [each for each in left if each != tool]

    found: dict[str, list[tuple[str, str, list[str]]]] = {}
    for agent, spec in specs.items():
        for name, server in spec.mcp.items():
            frozen = bundle.root / path_of("tool", McpServer.frozen_as(agent, name))
            offered = [*json.loads(frozen.read_bytes())] if server.tools is None else server.tools
            for tool in offered:
                found.setdefault(tool, []).append((agent, name, offered))
    for tool, places in found.items():
        agents = [agent for agent, _, _ in places]
        yield _removable(f"tool:{tool}", "disabled", partial(disable, tool, places), agents)


def document_factor(index: str, document: str, agents: Iterable[str] | None = None) -> Factor:
    def hide(variant: Variant) -> None:
        if (hidden := variant.variation.hidden.setdefault(index, [])) is not None:
            hidden.append(document)

    return _removable(f"document:{index}#{document}", "hidden", hide, agents)


def _step_factors(specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def fall_back(agent: str, output: JsonValue, variant: Variant) -> None:
        if not isinstance(output, dict):
            raise UsageError(f"step:{agent} takes the output that stands in for its own, as JSON")
        variant.variation.skipped[agent] = output

    def skip(agent: str, variant: Variant) -> None:
        if later := [name for name, spec in specs.items() if agent in spec.sees and name != agent]:
            raise UsageError(f"{later[0]} sees the output of {agent}; give step:{agent} a fallback")
        variant.variation.skipped[agent] = None

    for agent in specs:
        put = partial(fall_back, agent)
        factor = _removable(f"step:{agent}", "skipped", partial(skip, agent), [agent], put=put)
        # Without its only step a flow does nothing, which needs no trial to show.
        yield factor if len(specs) > 1 else replace(factor, how="the only step", perturb=None)


def _index_factors(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def empty(index: str, variant: Variant) -> None:
        variant.variation.hidden[index] = None

    def retrieve(agents: list[str], key: str, value: JsonValue, variant: Variant) -> None:
        for agent in agents:
            with variant.editing(variant.path("agent", agent)) as spec:
                spec["retrieve"][key] = value

    def asked(spec: AgentSpec) -> list[str]:
        return _names_in_code(bundle, spec, "index", bundle.catalog.indexes)

    def searched(spec: AgentSpec) -> list[str]:
        return [*([spec.retrieve.index] if spec.retrieve else []), *asked(spec)]

    for index, agents in _agents_using(specs, searched).items():
        # A name in a function's code is not for a variation to rewrite.
        in_code = any(index in asked(specs[agent]) for agent in agents)
        swap = None if in_code else partial(retrieve, agents, "index")
        yield _removable(f"index:{index}", "emptied", partial(empty, index), agents, put=swap)
    for agent, spec in specs.items():
        if spec.retrieve:
            put = partial(retrieve, [agent], "k")
            factor = Factor(f"param:{agent}.k", "", None, frozenset([agent]), put=put)
            yield factor.set_to(1 if spec.retrieve.k > 1 else 3)


def _rule_factors(
    bundle: Bundle, specs: Mapping[str, AgentSpec], of_outputs: Sequence[str]
) -> Iterator[Factor]:
    def disable_repair(policy: str, rule: str, variant: Variant) -> None:
        variant.variation.unrepaired.setdefault(policy, []).append(rule)

    def delete(policy: str, rule: str, variant: Variant) -> None:
        with variant.editing(variant.path("policy", policy)) as data:
            on_tools = data.get("tool_rules", {}).values()
            for group in (data.get("rules"), data.get("checks"), *on_tools):
                (group or {}).pop(rule, None)

    def rewrite(policy: str, rule: str, condition: JsonValue, variant: Variant) -> None:
        with variant.editing(variant.path("policy", policy)) as data:
            if rule in data.get("rules", {}):
                data["rules"][rule] = condition
            else:
                data["checks"][rule]["require"] = condition

    users = _agents_using(specs, lambda spec: filter(None, [spec.policy]))
    for name in dict.fromkeys([*users, *of_outputs]):
        policy = bundle.catalog.policies[name]
        on_tools = (rule for rules in policy.tool_rules.values() for rule in rules if name in users)
        for rule in dict.fromkeys([*policy.rules, *policy.checks, *on_tools]):
            factor = Factor(
                f"rule:{name}.{rule}",
                # Were its verdict dropped too, every bad output let through would count as a gain.
                "off for the model, still on for the judge",
                partial(disable_repair, name, rule),
                None if name in of_outputs else frozenset(users[name]),
                remove=partial(delete, name, rule),
                put=partial(rewrite, name, rule)
                if rule in {*policy.rules, *policy.judges}
                else None,
            )
            # No model repairs a computed output, so only the rule's verdict is left to vary.
            yield factor if name in users else factor.removed()


def _model_factors(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    pointers = bundle.catalog.pointers

    def swap(name: str, other: JsonValue, variant: Variant) -> None:
        with variant.editing(variant.path("model", name)) as pointer:
            if isinstance(other, dict):
                pointer.update(other)
            else:
                replacement = pointers.need(str(other), f"model:{name}")
                pointer.clear()
                pointer.update(replacement.model_dump(mode="json", exclude_defaults=True))

    def set_temperature(name: str, temperature: JsonValue, variant: Variant) -> None:
        if type(temperature) not in (int, float):
            raise UsageError(f"param:{name}.temperature takes a number, not {dumps(temperature)}")
        with variant.editing(variant.path("model", name)) as pointer:
            pointer.setdefault("settings", {})["temperature"] = temperature

    for name, agents in _agents_using(specs, lambda spec: [spec.model]).items():
        reach, others = frozenset(agents), [each for each in pointers if each != name]
        put = partial(swap, name)
        model = Factor(f"model:{name}", "no other model is declared", None, reach, put=put)
        yield model.set_to(others[0]) if others else model
        now = pointers[name].settings.get("temperature")
        put = partial(set_temperature, name)
        temperature = Factor(f"param:{name}.temperature", "", None, reach, put=put)
        yield temperature.set_to(1 if isinstance(now, int | float) and now < 0.5 else 0)


def _param_factors(bundle: Bundle, flow: str) -> Iterator[Factor]:
    def assign(key: str, value: JsonValue, variant: Variant) -> None:
        variant.params[f"{flow}.params"][key] = value

    # No name is blank or half of another, so a param that names a model or prompt needs a value.
    names = {path for spec in bundle.catalog.agents.values() for path in spec.param_paths.values()}

    def keeping_names(path: str, value: JsonValue, other: JsonValue) -> JsonValue:
        if isinstance(value, dict) and isinstance(other, dict):
            return {key: keeping_names(f"{path}.{key}", value[key], other[key]) for key in value}
        return value if path in names else other

    for key, value in bundle.manifest.flow_params(flow).items():
        put = partial(assign, key)
        factor = Factor(f"param:{key}", "no other value is declared", None, put=put)
        other = keeping_names(key, value, _other_value(value))
        yield factor if other == value else factor.set_to(other)


def _other_value(value: JsonValue) -> JsonValue:
    match value:
        case bool():
            return not value
        case int():
            return value // 2 if value else 1
        case float():
            return value / 2 if value else 1.0
    return _blank(value)


def _blank(value: JsonValue) -> JsonValue:
    """The same shape with nothing in it, so that templates still render."""
    if isinstance(value, dict):
        return {key: _blank(each) for key, each in value.items()}
    return None if value is None else type(value)()


def _call_factors(calls: Sequence[Call]) -> Iterator[Factor]:
    def set_result(tool: str, value: JsonValue, variant: Variant) -> None:
        variant.variation.results[tool] = value

    for call in (each for each in calls if not each.failure):
        agents = {base_name(each.step) for each in calls if each.name == call.name}
        if call.kind == "tool":
            put = partial(set_result, call.name)
            blank = partial(put, _blank(call.response))
            yield _removable(f"result:{call.name}", "blanked", blank, agents, put=put)
        elif call.kind == "retrieval":
            hits: Any = call.response
            yield from (document_factor(call.name, str(hit["id"]), agents) for hit in hits)
