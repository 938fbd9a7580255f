"""The prompts, indexes and models that a function agent names, found without importing it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_KINDS = {"pinfold.prompt": "prompt", "pinfold.index": "index", "pinfold.model": "model"}


class Use(NamedTuple):
    kind: str
    name: str | None
    """None where the code computes it."""
    variables: list[str] | None
    """The keywords given to a prompt, or None where they cannot be told."""
    where: str


def find_uses(root: Path, reference: str) -> Iterator[Use]:
    """The uses in the function's module, and in the project's modules that it imports."""
    modules = [reference.partition(":")[0]]
    for module in modules:
        for path, tree in _parsed(root, module):
            imported = list(_imports(tree, ".".join(path.parts[:-1])))
            modules += dict.fromkeys(each for _, each in imported if each not in modules)
            yield from _calls(tree, dict(imported), path)


def _parsed(root: Path, module: str) -> Iterator[tuple[Path, ast.Module]]:
    stem = module.replace(".", "/")
    for path in Path(f"{stem}.py"), Path(stem, "__init__.py"):
        with suppress(OSError, SyntaxError):
            yield path, ast.parse((root / path).read_bytes())


def _imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with the dotted name that it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, [base, node.module])) or "__init__"
            yield "", module
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)


def _calls(tree: ast.Module, names: dict[str, str], path: Path) -> Iterator[Use]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        head, dot, rest = ast.unparse(call.func).partition(".")
        if kind := _KINDS.get(names.get(head, head) + dot + rest):
            first = call.args[0] if call.args else None
            name = str(first.value) if isinstance(first, ast.Constant) and first.value else None
            keywords = [each.arg for each in call.keywords if each.arg]
            known = len(keywords) == len(call.keywords)
            yield Use(kind, name, keywords if known else None, f"{path.as_posix()}:{call.lineno}")
