"""Inputs that DVC cannot watch, and the edits to dvc.yaml that go with them."""

import pytest

from harness.building import build
from pinfold import doctor
from pinfold.bundles import dvc_pipeline, pipeline_edits
from pinfold.bundles.project import Project
from pinfold.errors import UsageError

NO_FILES = ["tasks.db:pending", "db:WAREHOUSE/tickets", "results:triage@production"]


def in_stage(project, monkeypatch, source):
    monkeypatch.setenv("DVC_STAGE", "run")
    dvc_pipeline.warn_of_untracked_input(Project(project.root), [source])


@pytest.mark.parametrize("source", [*NO_FILES, "s3://bucket/items.csv", "in/{scheduled}.csv"])
def test_a_stage_whose_input_is_no_file_is_made_to_execute_every_time(project, monkeypatch, source):
    before = project.read("dvc.yaml")
    for _ in range(2):
        in_stage(project, monkeypatch, source)
        assert project.read("dvc.yaml") == before.replace(
            "  run:\n", "  run:\n    always_changed: true\n"
        )


@pytest.mark.parametrize("source", ["data/items.csv", "dta/items.csv", "at 10:00.csv"])
def test_a_file_changes_no_stage_even_if_mistyped(project, monkeypatch, source):
    project.items(["a"], "at 10:00.csv")
    in_stage(project, monkeypatch, source)
    assert project.git("diff", "--name-only") == ""


def test_a_stage_that_cannot_be_edited_is_refused(project, monkeypatch):
    project.edit("dvc.yaml", "  run:\n", "  run:\n    always_changed: false\n")
    with pytest.raises(UsageError, match="set always_changed: true in the stage run"):
        in_stage(project, monkeypatch, NO_FILES[0])


@pytest.mark.parametrize("source", NO_FILES)
def test_an_input_that_is_no_file_but_is_a_dep_is_named(project, capsys, source):
    project.edit("dvc.yaml", "      - data\n", "      - ${classify.run.input}\n")
    project.edit("params.yaml", "data/items.csv", source)
    fix = f"its dep {source} is no file; take the input out of its deps"
    build(project)
    assert fix in capsys.readouterr().err
    found = next(each for each in doctor.run_checks(Project(project.root)) if each.subject == "dvc")
    assert (found.state, fix in found.detail) == ("failed", True)


def test_an_edit_keeps_comments_line_endings_and_other_stages():
    text = (
        "vars:\r\n- a:\r\n    run:\r\n      b: 1\r\n"
        "stages:\r\n    first: {cmd: a, deps: [flows]}\r\n"
        "    run:  # ours\r\n\r\n      # why\r\n        cmd: echo flows\r\n"
        "        deps:\r\n        - 'flows/'  # code\r\n"
    )
    assert pipeline_edits.set_always_changed(text, "run") == text.replace(
        "ours\r\n", "ours\r\n        always_changed: true\r\n"
    )
    assert pipeline_edits.set_always_changed(text, "first") is None
    paths = ["flows/a.py", "flows/b, c.py"]
    assert pipeline_edits.replace_dep(text, "run", "flows", paths) == text.replace(
        "'flows/'", 'flows/a.py\r\n        - "flows/b, c.py"'
    )
    assert pipeline_edits.replace_dep(text, "first", "flows", paths) == text.replace(
        "[flows]", '[flows/a.py, "flows/b, c.py"]'
    )
