import pytest

from harness.projects import Project
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import UsageError


def test_artifacts_are_named_by_their_place_and_hidden_files_are_none(tmp_path):
    project = Project(tmp_path)
    project.write("artifacts/prompts/parts/tone.md", "Be brief.")
    project.write("artifacts/policies/strict.yml", "repairs: 0")
    project.write("artifacts/policies/.ipynb_checkpoints/strict.yaml", "half: [written")
    catalog = Catalog.read(tmp_path)
    assert catalog.prompts == {"parts/tone": "Be brief."}
    assert {name: each.repairs for name, each in catalog.policies.items()} == {"strict": 0}


def test_two_files_cannot_have_one_name(tmp_path):
    for ending in "yaml", "yml":
        Project(tmp_path).write(f"artifacts/policies/strict.{ending}", "repairs: 0")
    with pytest.raises(UsageError, match='are both named "strict"; keep one'):
        Catalog.read(tmp_path)
