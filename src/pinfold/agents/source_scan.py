"""What a project's code imports, and the prompts, indexes and models that it names, unimported."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pinfold.artifacts.import_guard import SRC

_KINDS = {"pinfold.prompt": "prompt", "pinfold.index": "index", "pinfold.model": "model"}


class Use(NamedTuple):
    kind: str
    name: str | None
    """None where the code computes it."""
    variables: list[str] | None
    """The keywords given to a prompt, or None where they cannot be told."""
    where: str


class SourceModule(NamedTuple):
    name: str
    file: Path
    tree: ast.Module
    imports: list[tuple[str, str]]
    """Each name that an import binds, with the dotted name that it stands for."""

    def dotted(self, node: ast.expr) -> str:
        """An expression such as `pf.agent`, with its first name as it was imported."""
        head, dot, rest = ast.unparse(node).partition(".")
        return dict(self.imports).get(head, head) + dot + rest


def source_folders(root: Path) -> list[Path]:
    return [root, root / SRC]


def find_uses(root: Path, reference: str) -> Iterator[Use]:
    """The uses in the function's module, and in the project's modules that it imports."""
    for module in imported_modules(source_folders(root), [reference.partition(":")[0]]):
        yield from _calls(module, module.file.relative_to(root))


def imported_modules(
    folders: Sequence[Path], names: Sequence[str], *, packages: bool = False
) -> Iterator[SourceModule]:
    """The named modules, and all in `folders` that they import, at any depth or in a function.

    `packages` adds the `__init__.py` files that Python runs on the way.
    """
    names = list(dict.fromkeys(names))
    for name in names:
        found = [name.rpartition(".")[0]] if packages else []
        for module in _parsed(folders, name):
            found += [dotted for _, dotted in module.imports]
            yield module
        names += dict.fromkeys(each for each in found if each and each not in names)


def _parsed(folders: Sequence[Path], name: str) -> Iterator[SourceModule]:
    stem = name.replace(".", "/")
    for folder in folders:
        for path in Path(f"{stem}.py"), Path(stem, "__init__.py"):
            with suppress(OSError, SyntaxError):
                tree = ast.parse((folder / path).read_bytes())
                imports = list(_imports(tree, ".".join(path.parts[:-1])))
                yield SourceModule(name, folder / path, tree, imports)


def _imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, [base, node.module])) or "__init__"
            yield "", module
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)


def _calls(module: SourceModule, path: Path) -> Iterator[Use]:
    for call in (node for node in ast.walk(module.tree) if isinstance(node, ast.Call)):
        if kind := _KINDS.get(module.dotted(call.func)):
            first = call.args[0] if call.args else None
            name = str(first.value) if isinstance(first, ast.Constant) and first.value else None
            keywords = [each.arg for each in call.keywords if each.arg]
            known = len(keywords) == len(call.keywords)
            yield Use(kind, name, keywords if known else None, f"{path.as_posix()}:{call.lineno}")
