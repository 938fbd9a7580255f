"""Finding, without rendering it, each name in a template that no item could give a value."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jinja2
from jinja2 import meta, nodes

from pinfold.artifacts.catalog import path_of
from pinfold.artifacts.templates import Templates
from pinfold.errors import UsageError, suggest

Shape: TypeAlias = "Mapping[str, Shape] | list[Shape] | None"
"""The keys that a value has, or a list of its elements' one shape. None may be anything."""

_KEEP_ELEMENTS = {"reverse", "list", "sort", "unique", "selectattr", "rejectattr"}
_GUARDS = {"default", "d", "defined", "undefined"}
_LOADERS = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)


def shape_of(value: object) -> Shape:
    return {key: shape_of(each) for key, each in value.items()} if isinstance(value, dict) else None


class Checker:
    """Checks the templates of one agent, and notes which variables they use."""

    def __init__(self, templates: Templates, agent: str) -> None:
        self._templates = templates
        self._agent = agent
        self._open: list[str] = []
        self.used: set[str] = set()

    def prompt(self, name: str, scope: Mapping[str, Shape], where: str) -> None:
        prompts, path = self._templates.prompts, path_of("prompt", name)
        if name not in prompts:
            raise UsageError(f"{where}: there is no {path}; {suggest(name, prompts)}")
        if name in self._open:
            raise UsageError(f"{where}: {path} includes itself; remove this include")
        self._open.append(name)
        self._check(prompts[name], scope, lambda line: f"{path}:{line}")
        self._open.pop()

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
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{at(error.lineno)}: {error.message} "
                "(put text that only looks like a template between {% raw %} and {% endraw %})"
            ) from None
        own = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}

        def visit(node: nodes.Node, scope: Mapping[str, Shape]) -> Shape:
            match node:
                case nodes.Name(name=name, ctx="load"):
                    if name in free and name not in scope:
                        raise UsageError(
                            f'{at(node.lineno)}: "{name}" is undefined for the agent '
                            f"{self._agent}; {suggest(name, given)}"
                        )
                    self.used.add(name)
                    return scope.get(name)
                case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
                    return self._member(node, visit(node.node, scope), key, at(node.lineno))
                case nodes.Call(node=nodes.Getattr(node=owner)):
                    children: Iterator[nodes.Node] = node.iter_child_nodes(exclude=("node",))
                    visit(owner, scope)
                case nodes.Filter(name=name) | nodes.Test(name=name) if name in _GUARDS:
                    return None
                case nodes.Filter(name=name, node=nodes.Node() as inner) if name in _KEEP_ELEMENTS:
                    return visit(inner, scope)
                case nodes.For(target=nodes.Name(name=name)):
                    looped = visit(node.iter, scope)
                    scope = {**scope, name: looped[0] if isinstance(looped, list) else None}
                    children = node.iter_child_nodes(exclude=("iter",))
                case _ if isinstance(node, _LOADERS):
                    if not isinstance(node.template, nodes.Const):
                        raise UsageError(f"{at(node.lineno)}: name the prompt to include in quotes")
                    self.prompt(node.template.value.removesuffix(".md"), scope, at(node.lineno))
                    return None
                case _:
                    children = node.iter_child_nodes()
            for child in children:
                visit(child, scope)
            return None

        visit(tree, {**given, **dict.fromkeys(own)})

    def _member(self, node: nodes.Node, owner: Shape, key: object, where: str) -> Shape:
        if isinstance(owner, list):
            return owner[0] if isinstance(key, int) else None
        if owner is None:
            return None
        if key not in owner:
            dotted = _dotted(node)
            lead = "does not see" if dotted == f"item.{key}" else "has no"
            advice = 'add it to "sees", or ' if dotted == f"item.{key}" else ""
            raise UsageError(
                f'{where}: the agent {self._agent} {lead} "{dotted}"; '
                f"{advice}{suggest(str(key), owner)}"
            )
        return owner[str(key)]


def _dotted(node: nodes.Node) -> str:
    match node:
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_dotted(node.node)}.{key}"
        case nodes.Name(name=name):
            return name
    return "…"
