"""All that can be switched off or swapped in a bundle, found from the bundle alone."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import JsonValue

from pinfold import hashes
from pinfold.agents import source_scan
from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError, suggest
from pinfold.experiments import sections
from pinfold.experiments.variants import Variant
from pinfold.records.encoding import dumps
from pinfold.records.recording import Call
from pinfold.specs import AgentSpec, Factors, McpServer

_INCLUDE = re.compile(r"""\{%-?\s*(?:include|import|from|extends)\s+["']([^"']+)["']""")
_CHARACTERS_A_TOKEN = 4
_LONGEST_VALUE = 60

Edit = Callable[[Variant], None]


@dataclass(frozen=True)
class Factor:
    name: str
    how: str
    """What an ablation does to it. It is part of an experiment's identity."""
    perturb: Edit | None
    """None where there is nothing to put in its place."""
    agents: frozenset[str] | None = None
    """Whose requests or verdicts it can change. None is every step's."""
    remove: Edit | None = None
    put: Callable[[Any, Variant], None] | None = None
    """Sets it to a value of the user's."""
    tokens: int | None = None

    @property
    def loosens_the_gate(self) -> bool:
        """A skipped step rejects nothing, and a rule may read a flow's param."""
        return self.name.startswith("step:") or (self.name.startswith("param:") and not self.agents)

    def set_to(self, value: JsonValue) -> "Factor":
        if self.put is None:
            raise UsageError(f"{self.name} takes no value; it can only be left out")
        shown = value if value and isinstance(value, str) else dumps(value)
        if len(shown) > _LONGEST_VALUE:
            shown = f"{shown[:_LONGEST_VALUE]}… ({hashes.digest(value)[:8]})"
        return replace(self, how=f"set to {shown}", perturb=partial(self.put, value))

    def removed(self) -> "Factor":
        if self.remove is None:
            raise UsageError(f"{self.name} cannot be left out; give it another value with --set")
        return replace(self, how="left out", perturb=self.remove)


def _off(name: str, how: str, edit: Edit, agents: Iterable[str], **more: Any) -> Factor:
    return Factor(name, how, edit, frozenset(agents), remove=edit, **more)


def of(bundle: Bundle, flow: str, calls: Sequence[Call] = ()) -> list[Factor]:
    """`calls` are one item's, whose documents and tool results are then factors too."""
    catalog = bundle.catalog
    specs = {
        name: catalog.agents[name] for name in bundle.manifest.flows[flow].agents or catalog.agents
    }
    return [
        *_sections(bundle, specs),
        *_tools(specs),
        *_served_tools(bundle, specs),
        *_steps(specs),
        *_indexes(bundle, specs),
        *_rules(bundle, specs),
        *_models(bundle, specs),
        *_flow_params(bundle, flow),
        *_of_one_item(calls),
    ]


def chosen(found: Sequence[Factor], declared: Factors, only: Sequence[str] = ()) -> list[Factor]:
    """Narrowed by patterns, and with the declared alternatives in place."""
    by_name = {each.name: each for each in found}
    for name, value in declared.alternatives.items():
        by_name[name] = named(found, name).set_to(value)
    wanted = only or declared.only or ["*"]
    for pattern in [*wanted, *declared.skip]:
        if not fnmatch.filter(by_name, pattern) and pattern != "*":
            raise UsageError(f'no factor matches "{pattern}"; {suggest(pattern, by_name)}')

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    skip = () if only else declared.skip
    return [
        each for name, each in by_name.items() if matches(name, wanted) and not matches(name, skip)
    ]


def named(found: Sequence[Factor], name: str) -> Factor:
    for factor in found:
        if factor.name == name:
            return factor
    raise UsageError(f'there is no factor "{name}"; {suggest(name, (each.name for each in found))}')


def _users(
    specs: Mapping[str, AgentSpec], used: Callable[[AgentSpec], Iterable[str]]
) -> dict[str, list[str]]:
    """For each name that some agent uses, those agents."""
    users: dict[str, list[str]] = {}
    for agent, spec in specs.items():
        for name in dict.fromkeys(used(spec)):
            users.setdefault(name, []).append(agent)
    return users


def _asked_for(bundle: Bundle, spec: AgentSpec, kind: str, every: Iterable[str]) -> list[str]:
    """What a function names. Where it works a name out, that may be any of them."""
    found = source_scan.find_uses(bundle.root, spec.function) if spec.function else ()
    names = [use.name for use in found if use.kind == kind]
    return list(every if None in names else filter(None, names))


def _sections(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    prompts = bundle.catalog.prompts

    def reached(spec: AgentSpec) -> list[str]:
        own = [spec.instructions] if spec.instructions else []
        names = own + _asked_for(bundle, spec, "prompt", prompts)
        names += _INCLUDE.findall(spec.message or "")
        for name in names:
            included = _INCLUDE.findall(prompts.get(name.removesuffix(".md"), ""))
            names += [each for each in included if each not in names]
        return [name.removesuffix(".md") for name in names]

    def rewrite(prompt: str, slug: str, body: str | None, variant: Variant) -> None:
        path, original = variant.path("prompt", prompt), sections.split(prompts[prompt])
        heading = original[slug].partition("\n")[0]
        # By the original's slugs, since taking one section out may renumber another.
        edits = variant.notes.setdefault(path, {})
        edits[slug] = "" if body is None else f"{heading}\n\n{str(body).strip()}\n\n"
        variant.put(path, sections.join(original | edits))

    for prompt, agents in _users(specs, reached).items():
        for slug, text in sections.split(prompts.get(prompt, "")).items():
            if slug != sections.OPENING:
                edit, tokens = partial(rewrite, prompt, slug), -(-len(text) // _CHARACTERS_A_TOKEN)
                name = f"prompt:{prompt}#{slug}"
                yield _off(name, "removed", partial(edit, None), agents, put=edit, tokens=tokens)


def _tools(specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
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

    for reference, agents in _users(specs, references).items():
        name, edit = reference.partition(":")[2], partial(disable, reference, agents)
        yield _off(f"tool:{name}", "disabled", edit, agents, put=partial(swap, name))


def _served_tools(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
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
        yield _off(f"tool:{tool}", "disabled", partial(disable, tool, places), agents)


def result_of(tool: str, agents: Iterable[str] | None = None, blank: JsonValue = None) -> Factor:
    def stand_in(value: JsonValue, variant: Variant) -> None:
        variant.variation.results[tool] = value

    edit, reach = partial(stand_in, blank), None if agents is None else frozenset(agents)
    return Factor(f"result:{tool}", "blanked", edit, reach, remove=edit, put=stand_in)


def document_of(index: str, document: str, agents: Iterable[str] | None = None) -> Factor:
    def hide(variant: Variant) -> None:
        if (hidden := variant.variation.hidden.setdefault(index, [])) is not None:
            hidden.append(document)

    reach = None if agents is None else frozenset(agents)
    return Factor(f"document:{index}#{document}", "hidden", hide, reach, remove=hide)


def _steps(specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def fall_back(agent: str, output: JsonValue, variant: Variant) -> None:
        if not isinstance(output, dict):
            raise UsageError(f"step:{agent} takes the output that stands in for its own, as JSON")
        variant.variation.skipped[agent] = output

    def skip(agent: str, variant: Variant) -> None:
        for later in (name for name, spec in specs.items() if agent in spec.sees and name != agent):
            raise UsageError(f"{later} sees the output of {agent}; give step:{agent} a fallback")
        variant.variation.skipped[agent] = None

    for agent in specs:
        factor = _off(
            f"step:{agent}", "skipped", partial(skip, agent), [agent], put=partial(fall_back, agent)
        )
        # Without its only step a flow does nothing, which needs no trial to show.
        yield factor if len(specs) > 1 else replace(factor, how="the only step", perturb=None)


def _indexes(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def empty(index: str, variant: Variant) -> None:
        variant.variation.hidden[index] = None

    def retrieve(agents: list[str], key: str, value: JsonValue, variant: Variant) -> None:
        for agent in agents:
            with variant.editing(variant.path("agent", agent)) as spec:
                spec["retrieve"][key] = value

    def asked(spec: AgentSpec) -> list[str]:
        return _asked_for(bundle, spec, "index", bundle.catalog.indexes)

    def searched(spec: AgentSpec) -> list[str]:
        return [*([spec.retrieve.index] if spec.retrieve else []), *asked(spec)]

    for index, agents in _users(specs, searched).items():
        # A name in a function's code is not for a variation to rewrite.
        in_code = any(index in asked(specs[agent]) for agent in agents)
        swap = None if in_code else partial(retrieve, agents, "index")
        yield _off(f"index:{index}", "emptied", partial(empty, index), agents, put=swap)
    for agent, spec in specs.items():
        if spec.retrieve:
            factor = Factor(
                f"param:{agent}.k",
                "",
                None,
                frozenset([agent]),
                put=partial(retrieve, [agent], "k"),
            )
            yield factor.set_to(1 if spec.retrieve.k > 1 else 3)


def _rules(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    def silence(policy: str, rule: str, variant: Variant) -> None:
        variant.variation.unrepaired.setdefault(policy, []).append(rule)

    def delete(policy: str, rule: str, variant: Variant) -> None:
        with variant.editing(variant.path("policy", policy)) as data:
            for group in (
                data.get("rules"),
                data.get("checks"),
                *data.get("tool_rules", {}).values(),
            ):
                (group or {}).pop(rule, None)

    def rewrite(policy: str, rule: str, condition: JsonValue, variant: Variant) -> None:
        with variant.editing(variant.path("policy", policy)) as data:
            data["rules"][rule] = condition

    for name, agents in _users(specs, lambda spec: filter(None, [spec.policy])).items():
        policy = bundle.catalog.policies[name]
        on_tools = (rule for rules in policy.tool_rules.values() for rule in rules)
        for rule in dict.fromkeys([*policy.rules, *policy.checks, *on_tools]):
            yield Factor(
                f"rule:{name}.{rule}",
                # Were its verdict dropped too, every bad output let through would count as a gain.
                "off for the model, still on for the judge",
                partial(silence, name, rule),
                frozenset(agents),
                remove=partial(delete, name, rule),
                put=partial(rewrite, name, rule) if rule in policy.rules else None,
            )


def _models(bundle: Bundle, specs: Mapping[str, AgentSpec]) -> Iterator[Factor]:
    pointers = bundle.catalog.pointers

    def swap(name: str, other: JsonValue, variant: Variant) -> None:
        with variant.editing(variant.path("model", name)) as pointer:
            if isinstance(other, dict):
                pointer.update(other)
            else:
                replacement = pointers.need(str(other), f"model:{name}")
                pointer.clear()
                pointer.update(replacement.model_dump(mode="json", exclude_defaults=True))

    def heat(name: str, temperature: JsonValue, variant: Variant) -> None:
        if type(temperature) not in (int, float):
            raise UsageError(f"param:{name}.temperature takes a number, not {dumps(temperature)}")
        with variant.editing(variant.path("model", name)) as pointer:
            pointer.setdefault("settings", {})["temperature"] = temperature

    for name, agents in _users(specs, lambda spec: [spec.model]).items():
        reach, others = frozenset(agents), [each for each in pointers if each != name]
        model = Factor(
            f"model:{name}", "no other model is declared", None, reach, put=partial(swap, name)
        )
        yield model.set_to(others[0]) if others else model
        now = pointers[name].settings.get("temperature")
        temperature = Factor(f"param:{name}.temperature", "", None, reach, put=partial(heat, name))
        yield temperature.set_to(1 if isinstance(now, int | float) and now < 0.5 else 0)


def _flow_params(bundle: Bundle, flow: str) -> Iterator[Factor]:
    def assign(key: str, value: JsonValue, variant: Variant) -> None:
        variant.params[f"{flow}.params"][key] = value

    for key, value in bundle.manifest.flow_params(flow).items():
        factor = Factor(
            f"param:{key}", "no other value is declared", None, put=partial(assign, key)
        )
        other = _shifted(value)
        yield factor if other == value else factor.set_to(other)


def _shifted(value: JsonValue) -> JsonValue:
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


def _of_one_item(calls: Sequence[Call]) -> Iterator[Factor]:
    found: dict[str, Factor] = {}
    for call in (each for each in calls if not each.failure):
        agents = {each.step.partition("#")[0] for each in calls if each.name == call.name}
        made = []
        if call.kind == "tool":
            made = [result_of(call.name, agents, _blank(call.response))]
        elif call.kind == "retrieval":
            hits: Any = call.response
            made = [document_of(call.name, str(hit["id"]), agents) for hit in hits]
        found |= {factor.name: factor for factor in made}
    yield from found.values()
