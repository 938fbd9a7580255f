"""Keeping a working tree's modules out of a process that runs a bundle.

The guard judges the file that an import would load, not the way that it was found, so it holds
alike for `PYTHONPATH`, a .pth file, an editable install's finder and a namespace package.
"""

import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from pinfold.errors import UsageError
from pinfold.records.bundles import BUNDLE_FOLDER, FLOW_BUNDLES, MANIFEST

SRC = "src"

_PINFOLD = Path(__file__).resolve().parents[1]
_SITE_FOLDERS = ("site-packages", "dist-packages")
_SRC_AS_PACKAGE = re.compile(rb"(?m)^\s*(from|import) src\b|\bsrc(\.\w+)+:[A-Za-z_]")


class UnpinnedModule(UsageError, ModuleNotFoundError):
    """Also an `ImportError`, so that an optional import does here what it does on a worker."""


class WorkingTrees:
    """Tells a project's own files from those of a bundle, the environment or Pinfold."""

    def __init__(self) -> None:
        places = (sys.prefix, sys.base_prefix, sysconfig.get_path("stdlib"), _PINFOLD)
        self._installed = {Path(each).resolve() for each in places}
        self._known: dict[Path, Path | None] = {}
        # A project may be one folder of a repository, whose other code is no more pinned.
        start = Path(os.environ.get("PINFOLD_PROJECT") or ".").resolve()
        project = next(filter(_is_project, (start, *start.parents)), None)
        around = (project, *project.parents) if project else ()
        self._repository = next((each for each in around if (each / ".git").exists()), None)

    def around(self, folder: Path) -> Path | None:
        """The project that a folder is part of, or failing that, this project's repository."""
        if folder not in self._known:
            self._known[folder] = self._find(folder.resolve())
        return self._known[folder]

    def _find(self, folder: Path) -> Path | None:
        if folder / SRC / _PINFOLD.name == _PINFOLD:
            return None  # An editable Pinfold, whose repository is a project too.
        if _is_project(folder):
            return folder
        if folder in self._installed or folder.name in _SITE_FOLDERS or _is_bundle(folder):
            return None
        if folder == self._repository:
            return folder
        return None if folder == folder.parent else self.around(folder.parent)


class ImportGuard:
    """A meta path finder: a working tree's module is taken from the bundle, or refused."""

    def __init__(self, root: Path) -> None:
        self._root, self._trees = root, WorkingTrees()
        self._hidden = [entry for entry in sys.path if self._trees.around(Path(entry))]

    def search_path(self) -> list[str]:
        """`sys.path` with the bundle first, and its folders in place of a working tree's."""
        here = {str(Path.cwd()), os.environ.get("PINFOLD_PROJECT"), "", "."}
        entries = import_roots(self._root)
        for entry in (each for each in sys.path if each not in here):
            if entry in self._hidden:
                entries += self._in_bundle([entry])
            elif not self._of_another_bundle(Path(entry)):
                entries.append(entry)
        return list(dict.fromkeys(entries))

    def install(self) -> None:
        sys.path[:] = self.search_path()
        uninstall()
        sys.meta_path.insert(0, self)
        self._forget_earlier_imports()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None:
            # It cannot be imported either way, but the error can say where it is.
            spec = PathFinder.find_spec(name, self._hidden) if path is None else None
            return self._pinned(spec) if spec and spec.has_location else None
        if spec.has_location:
            return self._pinned(spec)
        portions = list(spec.submodule_search_locations or ())
        if any(self._trees.around(Path(each)) for each in portions):  # A namespace package.
            if not (inside := self._in_bundle(portions)):
                raise self._refusal(name, Path(portions[0]).resolve())
            spec.submodule_search_locations = inside
        return spec

    def _pinned(self, spec: ModuleSpec) -> ModuleSpec | None:
        file = Path(spec.origin or "")
        if not self._trees.around(file.parent):
            return spec
        if copies := self._in_bundle([str(file)]):
            return spec_from_file_location(spec.name, copies[0])
        raise self._refusal(spec.name, file.parent.resolve() / file.name)

    def _in_bundle(self, places: Iterable[str]) -> list[str]:
        """The places with each of a working tree's replaced by the bundle's copy, or left out."""
        found = []
        for place in map(Path, places):
            real = place.parent.resolve() / place.name if place.is_file() else place.resolve()
            tree = self._trees.around(real.parent if real.is_file() else real)
            if tree is None:
                found.append(str(place))
            elif _is_project(tree) and (copy := self._root / real.relative_to(tree)).exists():
                found.append(str(copy))
        return found

    def _refusal(self, name: str, place: Path) -> UnpinnedModule:
        tree = self._trees.around(place if place.is_dir() else place.parent)
        said = f'the module "{name}" is not in the bundle, and would come from the working tree'
        if tree and _is_project(tree):
            fix = "add it or its folder to the deps of the bundle stage in dvc.yaml"
            return UnpinnedModule(f"{said} ({place.relative_to(tree)}); {fix}")
        return UnpinnedModule(
            f"{said} ({place}); install it without -e and list it in the lock, or move it into "
            "the project and add it to the deps of the bundle stage in dvc.yaml"
        )

    def _of_another_bundle(self, folder: Path) -> bool:
        return any(each != self._root and _is_bundle(each) for each in (folder, folder.parent))

    def _forget_earlier_imports(self) -> None:
        """Their next import then passes the guard."""
        folders = {name: _folders(module) for name, module in sys.modules.copy().items()}
        folders.pop("__main__", None)
        unpinned = [name for name, its in folders.items() if any(map(self._trees.around, its))]
        if not unpinned:
            return
        # The bundle's own modules may be holding on to them.
        for name, its in folders.items():
            if name in unpinned or any(each.is_relative_to(self._root) for each in its):
                sys.modules.pop(name, None)


def uninstall() -> None:
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, ImportGuard)]


def import_roots(root: Path) -> list[str]:
    """A bundle's folder, and its `src` unless the project imports that as a package."""
    if not (root / SRC).is_dir():
        return [str(root)]
    sources = (file for file in root.rglob("*") if file.suffix in (".py", ".yaml", ".yml"))
    is_package = any(_SRC_AS_PACKAGE.search(each.read_bytes()) for each in sources)
    return [str(root)] if is_package else [str(root), str(root / SRC)]


def _is_project(folder: Path) -> bool:
    with suppress(OSError):
        return BUNDLE_FOLDER.encode() in (folder / "dvc.yaml").read_bytes()
    return False


def _is_bundle(folder: Path) -> bool:
    with suppress(OSError):
        # While a bundle is built it has no manifest yet.
        in_build = folder.match(BUNDLE_FOLDER) or folder.match(f"{FLOW_BUNDLES}/*")
        return in_build or (folder / MANIFEST).exists()
    return False


def _folders(module: object) -> list[Path]:
    """Where a module was loaded from. A plain `getattr` would wake a lazy one."""
    spec = inspect.getattr_static(module, "__spec__", None)
    if not isinstance(spec, ModuleSpec):
        return []
    if spec.has_location and spec.origin:
        return [Path(spec.origin).parent]
    with suppress(KeyError):  # A namespace package whose parent has gone.
        return [Path(each) for each in spec.submodule_search_locations or ()]
    return []
