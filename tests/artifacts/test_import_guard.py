"""A bundle's process imports the project's code from the bundle, and from nowhere else."""

import importlib
import shutil
import sys
from contextlib import chdir
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.projects import Project
from pinfold.artifacts import code
from pinfold.errors import UsageError
from pinfold.records.bundles import MANIFEST


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A project with a `src` layout. This process forgets it afterwards."""
    for name in "path", "meta_path":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(code, "_root", None)
    monkeypatch.delenv("PINFOLD_PROJECT", raising=False)
    tree = Project(tmp_path / "repository/project")
    tree.write("dvc.yaml", "stages: {bundle: {outs: [build/bundle]}}")
    tree.write("src/shop/__init__.py", "")
    tree.write("src/shop/schemas.py", "COPY = 'pinned'")
    with chdir(tmp_path):
        yield tree
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "extra")]:
        del sys.modules[name]


def pin_and_edit(tree, folder="src", bundle=None):
    bundle = Project(bundle or tree.root.parents[1] / "bundle")
    shutil.copytree(tree.root / folder, bundle.root / folder)
    bundle.write(MANIFEST, "{}")
    tree.write(f"{folder}/shop/schemas.py", "COPY = 'edited'")
    return bundle.root


def on_path(folder, name):
    """As PYTHONPATH and a .pth file do."""
    sys.path.insert(0, str(folder))


def by_finder(folder, name):
    """As setuptools' editable finder does."""

    def find_spec(asked, path, target=None):
        file = folder / name / "__init__.py"
        return spec_from_file_location(name, file) if asked == name else None

    sys.meta_path.append(SimpleNamespace(find_spec=find_spec))


def by_link(folder, name):
    Path("link").symlink_to(folder)
    on_path(Path("link").absolute(), name)


def imported_earlier(folder, name):
    on_path(folder, name)
    importlib.import_module(f"{name}.schemas")


def as_namespace(folder, name):
    (folder / name / "__init__.py").unlink()
    imported_earlier(folder, name)


WAYS = [on_path, by_finder, by_link, imported_earlier, as_namespace]


@pytest.mark.parametrize("folder", ["src", "lib"])
@pytest.mark.parametrize("install", WAYS)
def test_the_bundles_copy_is_imported_however_the_project_is_installed(tree, install, folder):
    (tree.root / "src").rename(tree.root / folder)
    bundle = pin_and_edit(tree, folder)
    install(tree.root / folder, "shop")
    code.activate(bundle)
    assert code.resolve("shop.schemas:COPY", "here") == "pinned"


@pytest.mark.parametrize("install", WAYS)
def test_a_module_that_only_the_working_tree_has_is_refused_by_name(tree, install):
    bundle = pin_and_edit(tree)
    tree.write("lib/extra/__init__.py", "")
    tree.write("lib/extra/schemas.py", "")
    install(tree.root / "lib", "extra")
    code.activate(bundle)
    with pytest.raises(UsageError, match=r'^here: .*module "extra.*deps of the bundle stage'):
        code.import_module("extra.schemas", "here")


def test_a_folder_that_the_code_itself_puts_on_the_path_is_refused_too(tree):
    tree.write("scripts/extra.py", "")
    code.activate(pin_and_edit(tree))
    on_path(tree.root / "scripts", "extra")
    with pytest.raises(ImportError, match=r"working tree \(scripts/extra.py\)"):
        importlib.import_module("extra")


def test_code_beside_the_project_in_its_repository_is_refused(tree):
    repository = Project(tree.root.parent)
    repository.git("init", "-q")
    repository.write("shared/extra.py", "")
    on_path(repository.root / "shared", "extra")
    with chdir(tree.root):
        code.activate(pin_and_edit(tree))
    with pytest.raises(UsageError, match="install it without -e"):
        code.import_module("extra", "here")


def test_an_environment_and_a_bundle_may_lie_inside_the_project(tree):
    packages = ".venv/lib/python3/site-packages"
    tree.write(f"{packages}/extra.py", "COPY = 'installed'")
    tree.write(f"{packages}/shop/__init__.py", "raise SystemExit('an installed older copy')")
    on_path(tree.root / packages, "extra")
    code.activate(pin_and_edit(tree, bundle=tree.root / ".cache/bundle"))
    assert code.resolve("extra:COPY", "here") == "installed"
    assert code.resolve("shop.schemas:COPY", "here") == "pinned"


def test_a_src_folder_that_is_imported_as_a_package_hides_no_installed_one(tree):
    tree.write("src/main.py", "from src import extra")
    tree.write("src/extra.py", "COPY = 'own'")
    tree.write("../site-packages/extra.py", "COPY = 'installed'")
    on_path(tree.root.parent / "site-packages", "extra")
    code.activate(pin_and_edit(tree))
    assert code.resolve("extra:COPY", "here") == "installed"
