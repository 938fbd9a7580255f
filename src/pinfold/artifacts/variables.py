"""Checking a template for undefined variables and keys, without rendering it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

import jinja2
from jinja2 import meta, nodes

from pinfold.artifacts.catalog import path_of
from pinfold.artifacts.templates import Templates
from pinfold.errors import UsageError, suggest

Shape: TypeAlias = "Mapping[str, Shape] | list[Shape] | None"
"""The keys that a value has, or a list of its elements' shape. None means unknown."""

_KEEP_ELEMENTS = {"reverse", "list", "sort", "unique", "selectattr", "rejectattr"}
_GUARDS = {"default", "d", "defined", "undefined"}
_TAKE_A_KEY = {"selectattr", "rejectattr", "groupby"}


def shape_of(value: object) -> Shape:
    return {key: shape_of(each) for key, each in value.items()} if isinstance(value, dict) else None


class TemplateChecker:
    """Checks one agent's templates against the shapes of the variables in scope."""

    def __init__(self, templates: Templates, agent: str) -> None:
        self._templates = templates
        self.agent = agent
        self._including: list[str] = []

    def prompt(self, name: str, scope: Mapping[str, Shape], where: str) -> None:
        prompts, path = self._templates.prompts, path_of("prompt", name)
        if name not in prompts:
            raise UsageError(f"{where}: there is no {path}; {suggest(name, prompts)}")
        if name in self._including:
            raise UsageError(f"{where}: {path} includes itself; remove this include")
        self._including.append(name)
        self._check(prompts[name], scope, lambda line: f"{path}:{line}")
        self._including.pop()

    def value(self, source: object, scope: Mapping[str, Shape], where: str) -> None:
        if isinstance(source, str):
            self._check(source, scope, lambda _: where)
        elif isinstance(source, dict | list):
            for each in source.values() if isinstance(source, dict) else source:
                self.value(each, scope, where)

    def _check(self, source: str, given: Mapping[str, Shape], at: Callable[[int], str]) -> None:
        environment = self._templates.environment
        try:
            tree = environment.parse(source)
            free = meta.find_undeclared_variables(tree)
        except jinja2.TemplateAssertionError as error:
            raise UsageError(f"{at(error.lineno)}: {error.message}") from None
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{at(error.lineno)}: {error.message} "
                "(put text that only looks like a template between {% raw %} and {% endraw %})"
            ) from None
        scope = {**given, **dict.fromkeys(_assigned(tree))}
        _ShapeVisitor(self, environment, free, at).visit(tree, scope)


@dataclass(frozen=True)
class _ShapeVisitor:
    """Walks one template's syntax tree, and infers each expression's shape where it can."""

    checker: TemplateChecker
    environment: jinja2.Environment
    free: set[str]
    at: Callable[[int], str]

    def visit(self, node: nodes.Node, scope: Mapping[str, Shape]) -> Shape:
        match node:
            case nodes.Name(name=name, ctx="load"):
                if name in self.free and name not in scope:
                    agent, hint = self.checker.agent, suggest(name, scope)
                    self._fail(node, f'"{name}" is undefined for the agent {agent}; {hint}')
                return scope.get(name)
            case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
                return self._member(node.node, self.visit(node.node, scope), key)
            case nodes.Call(node=nodes.Getattr(node=owner, attr=method)) if _is_method(method):
                self.visit(owner, scope)
                self._children(node, scope, "node")
            case nodes.Filter() | nodes.Test():
                return self._filter_or_test(node, scope)
            case nodes.For():
                self._loop(node, scope)
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends():
                prompt = getattr(node.template, "value", None)
                if not isinstance(prompt, str):
                    self._fail(node, "name the prompt to include in quotes")
                passed = scope if getattr(node, "with_context", True) else {}
                self.checker.prompt(prompt.removesuffix(".md"), passed, self.at(node.lineno))
            case _:
                self._children(node, scope)
        return None

    def _children(self, node: nodes.Node, scope: Mapping[str, Shape], *but: str) -> None:
        for child in node.iter_child_nodes(exclude=but):
            self.visit(child, scope)

    def _loop(self, node: nodes.For, scope: Mapping[str, Shape]) -> None:
        looped = self.visit(node.iter, scope)
        inside: dict[str, Shape] = {name.name: None for name in node.target.find_all(nodes.Name)}
        if isinstance(node.target, nodes.Name):
            inside[node.target.name] = looped[0] if isinstance(looped, list) else None
        self._children(node, {**scope, **inside}, "iter", "else_")
        for child in node.else_:
            self.visit(child, scope)

    def _filter_or_test(self, node: nodes.Filter | nodes.Test, scope: Mapping[str, Shape]) -> Shape:
        kind = type(node).__name__.lower()
        known = self.environment.filters if kind == "filter" else self.environment.tests
        # Jinja itself lets an unknown one pass inside an `if`, until that branch is taken.
        if node.name not in known:
            self._fail(node, f'there is no {kind} "{node.name}"; {suggest(node.name, known)}')
        self._children(node, scope, "node")
        if node.node is None or node.name in _GUARDS:
            return None
        subject = self.visit(node.node, scope)
        if not isinstance(subject, list):
            return None
        picked = self._member(node.node, subject[0], key) if (key := _attribute(node)) else None
        if node.name == "map":
            return [picked]
        if node.name in _KEEP_ELEMENTS:
            return subject
        return subject[0] if node.name in ("first", "last") else None

    def _member(self, owner: nodes.Node, shape: Shape, key: object) -> Shape:
        agent, dotted = self.checker.agent, f"{_dotted(owner)}.{key}"
        if shape is None:
            return None
        if isinstance(shape, list):
            if isinstance(key, int):
                return shape[0]
            self._fail(owner, f'"{_dotted(owner)}" is a list, with no "{key}"; loop over it')
        if key not in shape:
            hint = suggest(str(key), shape)
            if dotted == f"item.{key}":
                advice = f'add it to "sees", or {hint}'
                self._fail(owner, f'the agent {agent} does not see "{dotted}"; {advice}')
            self._fail(owner, f'the agent {agent} has no "{dotted}"; {hint}')
        return shape[str(key)]

    def _fail(self, node: nodes.Node, message: str) -> NoReturn:
        raise UsageError(f"{self.at(node.lineno)}: {message}")


def _assigned(node: nodes.Node) -> Iterator[str]:
    """The names that a template sets itself. A loop's variable lasts only as long as its loop."""
    if isinstance(node, nodes.Name) and node.ctx != "load":
        yield node.name
    for child in node.iter_child_nodes(exclude=["target"] if isinstance(node, nodes.For) else []):
        yield from _assigned(child)


def _is_method(name: str) -> bool:
    return hasattr(dict, name) or hasattr(list, name)


def _attribute(node: nodes.Filter | nodes.Test) -> str | None:
    """The key that a filter such as `map(attribute="id")` takes from each element."""
    named = {str(keyword.key): keyword.value for keyword in node.kwargs}
    by_position = node.args[:1] if node.name in _TAKE_A_KEY else []
    match named.get("attribute", next(iter(by_position), None)):
        case nodes.Const(value=str(key)) if key.isidentifier() and "default" not in named:
            return key
    return None


def _dotted(node: nodes.Node) -> str:
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_dotted(node.node)}.{key}"
        case nodes.Name(name=name):
            return name
    return "…"
