"""The files that decide what a suite's Python judges say.

They are read from the source, since what has been imported so far depends on the cases tried.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from pinfold.agents import source_scan
from pinfold.agents.source_scan import SourceModule
from pinfold.artifacts.import_guard import WorkingTrees

_DYNAMIC_IMPORTS = ("importlib.import_module", "__import__")


def used_by(names: list[str], root: Path, evals: Path) -> set[Path]:
    """The project's modules that the named ones import, and the files in `evals` that they name."""
    folders, trees = source_scan.source_folders(root), WorkingTrees()
    while True:
        modules = list(source_scan.imported_modules(folders, names, packages=True))
        nodes = [(module, node) for module in modules for node in ast.walk(module.tree)]
        texts = {node.value for _, node in nodes if isinstance(node, ast.Constant)}
        # An editable install can put a project's package in any folder.
        imported = {*names, *(dotted for module in modules for _, dotted in module.imports)}
        homes = {home for name in imported for home in _homes(name) if trees.around(home)}
        more = sorted(homes - set(folders))
        computed = list(_modules_in(evals, root)) if any(_is_dynamic(*n) for n in nodes) else []
        if not more and set(computed) <= set(names):
            break
        folders, names = [*folders, *more], [*names, *computed]
    data = (file for file in evals.rglob("*") if file.is_file())
    named = {
        file
        for file in data
        if texts & {file.name, *(file.relative_to(each).as_posix() for each in (root, evals))}
    }
    return named | {module.file for module in modules}


def _homes(name: str) -> Iterator[Path]:
    """The folders from which a module's top-level package would be imported."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(name.partition(".")[0]):
            files = [spec.origin] if spec.has_location and spec.origin else []
            yield from (Path(each).parent for each in spec.submodule_search_locations or files)


def _is_dynamic(module: SourceModule, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and module.dotted(node.func) in _DYNAMIC_IMPORTS


def _modules_in(folder: Path, root: Path) -> Iterator[str]:
    return (".".join(file.relative_to(root).with_suffix("").parts) for file in folder.rglob("*.py"))
