"""Rules about the source tree that the import linter cannot express."""

import ast
import pkgutil
import re
import tomllib
from collections import Counter

import pytest
from packaging.requirements import Requirement

import pinfold
from harness.projects import REPOSITORY

SOURCE = REPOSITORY / "src/pinfold"
MODULES = [path for path in SOURCE.rglob("*.py") if "templates" not in path.parts]


def test_no_submodule_takes_the_place_of_a_public_name():
    """Importing a submodule `pinfold.flow` would overwrite the decorator of that name."""
    assert {each.name for each in pkgutil.iter_modules([SOURCE])} & set(pinfold.__all__) == set()


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in MODULES)
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1 and name[0] != "_"] == []


def test_every_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+\.py|[\w/]+/)`", (REPOSITORY / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [each for each in named if not (SOURCE / each).exists()] == ["src/pinfold/"]


@pytest.mark.parametrize(
    ("package", "too_new", "pattern", "home"),
    [
        (
            "prefect",
            "3.10",
            r"prefect\.(_|main|server|utilities|logging|events\.worker)|"
            r"(serialize|hydrated)_context|SyncClientContext|on_\w+_hooks",
            "prefect_api/internals.py",
        ),
        ("dvc", "3.68", r"(from|import) dvc\b", "bundles/dvc_internals.py"),
        (
            "pydantic-ai-slim",
            "3",
            r"pydantic_ai[\w.]*\._[a-z]|_model_is_default",
            "agents/adapters/pydantic_ai.py",
        ),
    ],
)
def test_a_private_api_is_used_in_one_file_under_a_version_bound(package, too_new, pattern, home):
    assert [path for path in MODULES if re.search(pattern, path.read_text())] == [SOURCE / home]
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    [needed] = [each for each in map(Requirement, project["dependencies"]) if each.name == package]
    assert too_new not in needed.specifier
