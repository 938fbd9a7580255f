import re
import runpy

import jsonschema
import pytest

from harness.projects import REPOSITORY
from pinfold import yaml_reader

MINIMAL = REPOSITORY / "src/pinfold/templates/minimal"


def test_the_cli_reference_and_the_schemas_are_not_stale():
    for path, text in runpy.run_path(REPOSITORY / "docs/generate.py")["generated"]().items():
        assert (REPOSITORY / path).read_text() == text, f"{path} is stale; run: make docs"


@pytest.mark.parametrize("template", [REPOSITORY, MINIMAL], ids=["triage", "minimal"])
def test_each_hand_edited_file_names_a_schema_that_takes_it_and_refuses_a_typo(template):
    files = [
        template / "params.yaml",
        *template.glob("artifacts/*/*.yaml"),
        *template.glob("evals/*"),
    ]
    assert len(files) >= 4
    for file in files:
        named = re.match(r"# yaml-language-server: \$schema=(\S+)", file.read_text())[1]
        in_project = (file.parent / named).resolve().relative_to(template)
        schema = yaml_reader.load(REPOSITORY / in_project, named).data
        data = yaml_reader.load(file, file.name).data
        jsonschema.validate(data, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(data | {"modle": "default"}, schema)


def test_every_page_is_in_the_readme_and_every_link_leads_somewhere():
    pages = list((REPOSITORY / "docs").glob("*.md"))
    for page in [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *pages]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in pages if f"docs/{page.name}" not in readme] == []
