"""The agents and computed fields that a flow's code names, in its own module or another."""

import ast
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pinfold.agents import source_scan
from pinfold.agents.source_scan import SourceModule
from pinfold.bundles.bundle import Bundle

_AGENT = "pinfold.agent"


class StepName(NamedTuple):
    call: str
    """`agent`, or `field` for a field or an output that another kind of step makes.

    Also, with no name, `split`, `group`, `escalation`, `merge` and `output`. An output's
    `policy` has one.
    """
    name: str | None
    """None where only running the flow would tell."""
    where: str


def find_steps(
    root: Path, module: str, flow: str, params: Mapping[str, object]
) -> Iterator[StepName]:
    """The steps in the flow's function, and in every definition that it leads to."""
    modules = list(source_scan.imported_modules(source_scan.source_folders(root), [module]))
    pending = _definitions(modules)
    reached = pending.pop(f"{module}.{flow}", [])
    for source, statement in reached:
        is_flow = source.name == module and getattr(statement, "name", None) == flow
        scope = _Scope(source, statement, params if is_flow else {})
        path = source.file.relative_to(root).as_posix()
        called = {node.func for node in ast.walk(statement) if isinstance(node, ast.Call)}
        for node in ast.walk(statement):
            for kind, given in _shaping(node, scope):
                text = given if isinstance(given, str) else None
                yield StepName(kind, text, f"{path}:{getattr(node, 'lineno', 1)}")
            if isinstance(node, ast.Name | ast.Attribute):
                if source.dotted(node) != _AGENT:
                    reached += [
                        each for name in _meanings(source, node) for each in pending.pop(name, [])
                    ]
                elif node not in called:  # As in map(pinfold.agent, NAMES).
                    yield StepName("agent", None, f"{path}:{node.lineno}")
            elif isinstance(node, ast.Call):
                call = "agent" if _is_agent_call(source, node) else "field"
                names = _name_given(node, scope) if call == "agent" else _fields_made(node, scope)
                for name in names:
                    text = name if isinstance(name, str) else None
                    yield StepName(call, text, f"{path}:{node.lineno}")


def output_policies(steps: Iterable[StepName], known: Collection[str]) -> list[str]:
    """Those of the `known` policies that may judge an output that these steps compute."""
    named = dict.fromkeys(step.name for step in steps if step.call == "policy")
    return list(known) if None in named else [name for name in named if name and name in known]


def steps_in_bundle(bundle: Bundle, flow: str) -> list[StepName]:
    module = bundle.manifest.flows[flow].entrypoint.partition(":")[0]
    return list(find_steps(bundle.root, module, flow, bundle.manifest.flow_params(flow)))


def _meanings(source: SourceModule, node: ast.expr) -> list[str]:
    """The dotted names of the definitions that a name may refer to."""
    written = ast.unparse(node)
    starred = [each.replace("*", written) for bound, each in source.imports if bound == "*"]
    return [f"{source.name}.{written}", source.dotted(node), *starred]


def _is_agent_call(source: SourceModule, call: ast.Call) -> bool:
    dotted = source.dotted(call.func)
    # It may be Pinfold's, passed on by another module. Only a name in quotes makes that likely.
    match call.args:
        case [ast.Constant(value=str()), *_] if dotted.rpartition(".")[2] == "agent":
            return True
    return dotted == _AGENT


def _name_given(call: ast.Call, scope: "_Scope", *, by_position: bool = True) -> list[object]:
    keywords = [each.value for each in call.keywords if each.arg == "name"]
    given = [*call.args, *keywords] if by_position else keywords
    names = scope.values(given[0]) if given else None
    return [None] if names is None else names


def _fields_made(call: ast.Call, scope: "_Scope") -> list[object]:
    """What a method of `Items` adds. Texts and patterns have methods of the same names."""
    method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    on_text = isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Constant)
    first = next(iter([*call.args, *(each.value for each in call.keywords)]), None)
    match method:
        case "with_field":
            return _name_given(call, scope)
        case "join" if not on_text and len(call.args) < 2:
            return _name_given(call, scope)
        case "split" if first and (
            (known := scope.values(first)) is None or any(map(callable, known))
        ):
            return [None]
        case "group":
            return ["members", "left_out"]
        case "with_output" if any(each.arg == "name" for each in call.keywords):
            return _name_given(call, scope, by_position=False)
        case "with_output" if first:
            return ["computed", ast.unparse(first).rpartition(".")[2]]
    return []


def _shaping(node: ast.AST, scope: "_Scope") -> list[tuple[str, object]]:
    match node:
        case ast.Attribute(attr="rejected" | "errored" | "merge"):
            return [("merge" if node.attr == "merge" else "escalation", None)]
        case ast.Call(func=ast.Attribute(attr="split")) if _fields_made(node, scope):
            return [("split", None)]
        case ast.Call(func=ast.Attribute(attr="group"), args=[ast.Constant(value=int()), *_]):
            return []
        case ast.Call(func=ast.Attribute(attr="group")):
            return [("group", None)]
        case ast.Call(func=ast.Attribute(attr="with_output"), keywords=keywords):
            # A keyword with no name is `**options`, whose value tells no policy's name.
            given = [scope.values(each.value) for each in keywords if each.arg in ("policy", None)]
            policies = [("policy", name) for each in given for name in each or [...] if name]
            return [("output", None), *policies]
    return []


def _definitions(modules: list[SourceModule]) -> dict[str, list[tuple[SourceModule, ast.AST]]]:
    """For each dotted name, the top-level statements that bind, import or fill it."""
    found: dict[str, list[tuple[SourceModule, ast.AST]]] = {}
    for module in modules:
        bound: list[tuple[str, ast.AST]] = [
            (name, ast.Name(name, ast.Load(), lineno=1)) for name, _ in module.imports if name
        ]
        for statement in module.tree.body:
            bound += [(name, statement) for name in dict.fromkeys(_changed_names(statement))]
        for name, node in bound:
            found.setdefault(f"{module.name}.{name}", []).append((module, node))
    return found


def _changed_names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
            return
        case (
            ast.Name(id=name, ctx=ast.Store())
            | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from _changed_names(child)


class _Scope(NamedTuple):
    """Works out an expression in one statement, from literals, globals and the flow's params."""

    module: SourceModule
    statement: ast.AST
    params: Mapping[str, object]

    def values(self, node: ast.expr, seen: tuple[str, ...] = ()) -> list[object] | None:
        """All that it can be, or None where that cannot be told."""
        if not isinstance(node, ast.Name):
            with suppress(ValueError, TypeError):
                return [ast.literal_eval(node)]
            return None
        name, nodes = node.id, list(ast.walk(self.statement))
        parts = ast.iter_child_nodes(self.statement)
        changes = [each for part in parts for each in _changed_names(part) if each == name]
        is_argument = any(isinstance(each, ast.arg) and each.arg == name for each in nodes)
        if not changes:
            known = self.params if is_argument else self._globals()
            return [known[name]] if name in known else None
        if len(changes) > 1 or is_argument or name in seen:
            return None
        for each in nodes:
            match each:
                case ast.Assign(targets=[ast.Name(id=target)]) if target == name:
                    return self.values(each.value, (*seen, name))
                case (
                    ast.For(target=ast.Name(id=target))
                    | ast.comprehension(target=ast.Name(id=target))
                ) if target == name:
                    match self.values(each.iter, (*seen, name)):
                        case [list() | tuple() | dict() as elements]:
                            return list(elements)
        return None

    def _globals(self) -> Mapping[str, object]:
        if imported := sys.modules.get(self.module.name):
            return vars(imported)
        body = self.module.tree.body
        changes = Counter(name for each in body for name in _changed_names(each))
        return {
            name: each.value.value
            for each in body
            if isinstance(each, ast.Assign | ast.AnnAssign) and isinstance(each.value, ast.Constant)
            for name in _changed_names(each)
            if changes[name] == 1
        }
