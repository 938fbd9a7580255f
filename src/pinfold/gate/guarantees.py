"""What a bundle can never emit or do, in plain words. None of the project's code is imported."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.progress import counted
from pinfold.records.encoding import dumps
from pinfold.specs import AgentSpec, Check, McpServer, Policy, Rule

_LIBRARY = Path(__file__).parents[2]

_Schema = dict[str, Any]

_NOUNS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "null",
    "number": "a number",
    "object": "an object",
    "string": "text",
}
_BOUNDS = {
    "minimum": "at least {:,}",
    "exclusiveMinimum": "over {:,}",
    "maximum": "at most {:,}",
    "exclusiveMaximum": "under {:,}",
    "multipleOf": "a multiple of {:,}",
    "minLength": "length at least {:,}",
    "maxLength": "length at most {:,}",
    "minItems": "length at least {:,}",
    "maxItems": "length at most {:,}",
    "pattern": "matching {}",
}


class _WordList(list[object]):
    """A list that `{name}` formats with "and", and `{name:or}` with "or"."""

    def __format__(self, conjunction: str) -> str:
        words = list(map(str, self))
        return _join_words(words, conjunction or "and") or "(none given)"


def _choices(expression: str) -> str:
    inner = expression.strip("{} \n")
    found = re.fullmatch(r"retrieved\s*\|\s*map\(attribute=.(\w+).\)(\s*\|\s*list)?", inner)
    return f"the {found[1]} of a retrieved document" if found else inner


def describe(
    catalog: Catalog,
    manifest_root: Path,
    agents: list[str],
    *,
    splits: bool = False,
    merges: bool = False,
) -> dict[str, list[str]]:
    """Each agent's guarantees as sentences, from the bundle's files in `manifest_root`."""
    found = {}
    for name in agents:
        spec, policy = catalog.agents[name], catalog.policy_of(name)
        schema = json.loads((manifest_root / path_of("output", name)).read_bytes())
        found[name] = [
            f"It sees no field of an item{_except(spec.sees)}.",
            *describe_fields(schema),
            *_outputs(spec, policy, manifest_root),
            *_tools(spec, policy, _mcp_tools(name, spec, manifest_root)),
            *_actions(policy),
            *_limits(policy, splits=splits),
            _tolerance(policy, "agent", merges=merges),
        ]
    return found


def describe_computed(policy: Policy, manifest_root: Path, *, merges: bool) -> list[str]:
    """The guarantees of an output that `with_output` computes under this policy."""
    return [
        _size(policy),
        *_verdicts(policy, manifest_root),
        *_actions(policy),
        *(_judge_limits(policy) if policy.judges else ()),
        _tolerance(policy, "step", merges=merges),
    ]


def _size(policy: Policy) -> str:
    size = policy.limits.output_bytes
    return f"No answer is over {size:,} bytes, or holds a number that is not finite."


def _outputs(spec: AgentSpec, policy: Policy, root: Path) -> Iterator[str]:
    yield _size(policy)
    for name, expression in spec.choices.items():
        yield f"output.{name} never holds a value outside {_choices(expression)}."
    yield from _verdicts(policy, root)


def _verdicts(policy: Policy, root: Path) -> Iterator[str]:
    for name, check in policy.checks.items():
        if isinstance(check, Check):
            yield _describe_check(check, root) or f"No output fails the check {name} ({check.use})."
    for name, rule in policy.rules.items():
        yield f"No output breaks {_describe_rule(name, rule)}"
    for name, judged in policy.judges.items():
        yield (
            f"The check {name} is an opinion, which may be wrong. It ensures only that the judge "
            f"{judged.judge} gave a verdict that meets: {' '.join(judged.require.split())}"
        )


def _mcp_tools(agent: str, spec: AgentSpec, root: Path) -> Iterator[str]:
    for name, server in spec.mcp.items():
        frozen = root / path_of("tool", McpServer.frozen_as(agent, name))
        yield from json.loads(frozen.read_bytes()) if server.tools is None else server.tools


def _tools(spec: AgentSpec, policy: Policy, served: Iterator[str]) -> Iterator[str]:
    offered = policy.tools if spec.function else [*map(_name, spec.tools), *served]
    if spec.function:
        yield (
            f"Its function {spec.function} is the project's own code: what follows holds for "
            "the calls that it makes through Pinfold, and for no others."
        )
    if spec.policy or not spec.function:
        yield f"The model can ask for no tool{_except(offered)}."
    if lookups := [_name(each.tool) for each in spec.lookups.values()]:
        yield f"Before the model is asked, no tool runs{_except(list(dict.fromkeys(lookups)))}."
    used = {*lookups, *offered}
    for tool, rules in policy.tool_rules.items():
        for name, rule in rules.items() if tool in used else ():
            yield f"The agent never calls {tool} in a way that breaks {_describe_rule(name, rule)}"


def _actions(policy: Policy) -> Iterator[str]:
    yield f"It sets off no action{_except(list(policy.actions))}."
    for name, allowance in policy.actions.items():
        times = counted(allowance.max_per_run, "time")
        yield f"It sets off {name} only for an accepted output, and at most {times} in a run."
        if condition := " ".join((allowance.approve or "").split()):
            unless = "" if condition == "true" else f", unless this is false: {condition}"
            yield f"It never sets off {name} without a person's approval{unless or '.'}"


def _limits(policy: Policy, *, splits: bool) -> Iterator[str]:
    limits = policy.limits
    calls = counted(limits.model_calls, "model call"), counted(limits.tool_calls, "tool call")
    item = "An item, or after a split each of its parts," if splits else "An item"
    yield f"{item} gets at most {calls[0]}, {calls[1]} and {counted(policy.repairs, 'repair')}."
    yield f"No call for an item, but an action, is waited for past {limits.seconds:g} seconds."
    yield from _spending(policy)
    if policy.judges:
        yield (
            "What its judges use through Pinfold counts towards these limits, but their tools and "
            "repairs are those of their own specs and policies."
        )


def _judge_limits(policy: Policy) -> Iterator[str]:
    calls = counted(policy.limits.model_calls, "model call")
    yield f"Its judges make at most {calls} through Pinfold for each output."
    yield from _spending(policy)


def _spending(policy: Policy) -> Iterator[str]:
    limits, budget = policy.limits, policy.budget
    if limits.tokens:
        yield f"No output is accepted that took more than {limits.tokens:,} tokens."
    if budget.tokens:
        yield f"It starts no model call once the run has used {budget.tokens:,} tokens."
    if budget.usd:
        yield f"It starts no model call once the run has cost ${budget.usd:g}."


def _tolerance(policy: Policy, owner: str, *, merges: bool) -> str:
    share = f"{policy.max_not_accepted * 100:g}%"
    fate = "neither accepted nor rescued by another step" if merges else "not accepted"
    return f"No run succeeds with more than {share} of this {owner}'s items {fate}."


def _describe_check(check: Check, root: Path) -> str | None:
    """The first line of the check's docstring, filled in with its options and their defaults."""
    module, _, name = check.use.partition(":")
    base = (_LIBRARY if module == "pinfold.checks" else root).joinpath(*module.split("."))
    for file in base.with_suffix(".py"), base / "__init__.py":
        with suppress(OSError, SyntaxError, ValueError, LookupError, AttributeError, TypeError):
            tree = ast.parse(file.read_bytes())
            function = {n.name: n for n in tree.body if isinstance(n, ast.FunctionDef)}[name]
            line = (ast.get_docstring(function) or "").splitlines()[0]
            options = _defaults(function.args) | check.options
            lists = {k: _WordList(v) for k, v in options.items() if isinstance(v, list | tuple)}
            return line.format_map(options | lists)
    return None


def _defaults(arguments: ast.arguments) -> dict[str, Any]:
    positional = zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)
    keyword_only = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    defaults = {}
    for argument, node in (*positional, *keyword_only):
        if node is not None:
            with suppress(ValueError):
                defaults[argument.arg] = ast.literal_eval(node)
    return defaults


def _except(names: list[str]) -> str:
    return f" but {_join_words(names, 'and')}" if names else ""


def _name(reference: str) -> str:
    return reference.partition(":")[2]


def _describe_rule(name: str, rule: Rule) -> str:
    return f"the rule {name}: {' '.join(rule.require.split())}"


def describe_fields(schema: _Schema) -> list[str]:
    """A sentence for each field of the output, including nested ones."""
    return list(_fields("output", schema, schema.get("$defs", {}), within=()))


def _join_words(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _fields(path: str, schema: _Schema, defined: _Schema, within: tuple[str, ...]) -> Iterator[str]:
    if (reference := schema.get("$ref")) and reference in within:
        return
    within, schema = (*within, reference or ""), _resolve(schema, defined)
    for name, field in schema.get("properties", {}).items():
        # Pydantic does not hold a default to the field's own bounds.
        default = f", or its default {dumps(field['default'])}" if "default" in field else ""
        if what := _describe_value(field, defined):
            yield f"{path}.{name} is never anything but {what}{default}."
        yield from _fields(f"{path}.{name}", field, defined, within)
    inner = [each for each in _alternatives(schema) if each.get("type") != "null"]
    # In a union of objects, one member's fields are no guarantee about the others.
    if nested := schema.get("items") or (len(inner) == 1 and inner[0]):
        yield from _fields(path, nested, defined, within)


def _describe_value(schema: _Schema, defined: _Schema, *, outermost: bool = True) -> str | None:
    schema = _resolve(schema, defined)
    if "const" in schema or "enum" in schema:
        allowed = schema.get("enum", [schema.get("const")])
        return _join_words(list(map(dumps, allowed)), "or")
    if alternatives := _alternatives(schema):
        each = [_describe_value(one, defined, outermost=outermost) or "" for one in alternatives]
        return _join_words(list(dict.fromkeys(each)), "or") if all(each) else None
    if (noun := _NOUNS.get(str(schema.get("type")))) is None:
        return None
    limits = [words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema]
    entry = outermost and _describe_value(schema.get("items") or {}, defined, outermost=False)
    limits += [f"each entry {entry}"] if entry else []
    return f"{noun} ({', '.join(limits)})" if limits else noun


def _alternatives(schema: _Schema) -> list[_Schema]:
    return list(schema.get("anyOf") or schema.get("oneOf") or ())


def _resolve(schema: _Schema, defined: _Schema) -> _Schema:
    return {**defined.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}
