import sys

import pytest

from harness import building
from pinfold.bundles.project import Project
from pinfold.experiments.evals import suites

FILES = {
    "evals/classify.yaml": """
        cases: data/cases.csv
        expect: {kind: {python: 'evals.judges:kind'}}
        threshold: 0.5
        target: 0.9
        """,
    "evals/__init__.py": "",
    "evals/judges.py": """
        from evals import words

        RUBRIC = "rubric.txt"

        def kind(case, result):
            from shop import late
        """,
    "evals/words.py": "from .deeper import *",
    "evals/deeper.py": "",
    "evals/rubric.txt": "",
    "evals/unused.py": "",
    "lib/shop/__init__.py": "",
    "lib/shop/late.py": "",
}


@pytest.fixture
def digest(project, monkeypatch):
    for path, text in FILES.items():
        project.write(path, text)
    monkeypatch.setattr(sys, "path", [str(project.root / "lib"), *sys.path])
    building.forget_project_modules()
    yield lambda: suites.load(Project(project.root), project.store, "classify", [], {}).digest
    building.forget_project_modules()


def test_the_digest_follows_all_that_a_judge_uses_and_nothing_else(project, digest):
    for path in (each for each in FILES if not each.endswith(".yaml")):
        before = digest()
        project.append(path, "# edited\n")
        assert (digest() == before) == (path == "evals/unused.py"), path


def test_a_judge_that_computes_an_import_may_use_any_module_beside_it(project, digest):
    project.append("evals/judges.py", "import importlib\nimportlib.import_module('j' + 'son')\n")
    before = digest()
    project.append("evals/unused.py", "# edited\n")
    assert digest() != before
