"""Ordinary ways to lay out a project and to use git and DVC, each through the real commands."""

import shutil

import pytest

from harness import production
from harness.building import build
from harness.projects import Project
from pinfold.bundles import dvc_pipeline, workspace
from pinfold.bundles import project as projects

PENDING = """
import os
from pathlib import Path

def pending(moment):
    texts = Path(os.environ["PINFOLD_PROJECT"], "queue.txt").read_text().split()
    return [{"id": text, "text": text} for text in texts]
"""


def test_a_project_in_a_folder_with_an_accent_has_its_past_commits(project, tmp_path):
    project = project.copy(tmp_path / "café")
    dvc_pipeline.init_repository(project.root, str(tmp_path / "dépôt"))
    past, _ = workspace.export(projects.Project(project.root), "HEAD", tmp_path / "past")
    assert past.remote.url == str(tmp_path / "dépôt")
    assert past.dvc_config["cache"]["dir"] == str(project.root / ".dvc/cache")
    assert build(Project(past.root)).id == build(project).id


@pytest.mark.parametrize(
    "commands",
    [
        [("sparse-checkout", "set", "--cone", "--sparse-index", "app")],
        pytest.param(
            [("config", "core.splitIndex", "true"), ("update-index", "--split-index")],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_sparse_or_split_index_builds(project, tmp_path, commands):
    outer = Project(tmp_path / "outer")
    shutil.copytree(project.root, outer.root / "app", ignore=shutil.ignore_patterns(".git"))
    outer.write("other/file", "")
    outer.append("app/artifacts/prompts/classify.md", "More.\n")
    outer.git("init", "-q")
    commit = outer.commit()
    for command in commands:
        outer.git(*command)
    assert workspace.pin(projects.Project(outer.root / "app"), tmp_path / "b")[1] == (commit, False)
    assert outer.git("status", "--porcelain") == "M app/dvc.lock"


@pytest.mark.slow
def test_a_dep_made_in_another_dvc_yaml_is_built_and_pushed(project, tmp_path):
    dvc_pipeline.init_repository(project.root, str(tmp_path / "remote"))
    project.write("prep/dvc.yaml", "stages: {words: {cmd: echo a > words, outs: [words]}}")
    project.edit("dvc.yaml", "- flows\n", "- flows\n      - prep/words\n")
    bundle, _ = workspace.pin(projects.Project(project.root), tmp_path / "copy")
    [words] = [file for file in bundle.manifest.files if file.path == "prep/words"]
    assert (tmp_path / "remote" / words.key).read_text() == "a\n"


@pytest.mark.slow
def test_a_temporary_experiments_run_outlives_its_checkout(project):
    project.git("config", "user.name", "Tests")
    project.git("config", "user.email", "tests@localhost")
    project.dvc("exp", "run", "--temp")
    assert project.json("show", "latest")["counts"]["accepted"] == 5


@pytest.mark.slow
def test_a_function_is_an_input_under_dvc_repro(project):
    project.write("tasks/db.py", PENDING)
    project.write("queue.txt", "a")
    project.edit("params.yaml", "data/items.csv", "tasks.db:pending")
    project.commit()
    assert "the stage run in dvc.yaml now has always_changed: true" in project.dvc("repro").stderr
    assert [line["id"] for line in project.lines("build/results.jsonl")] == ["a"]
    project.write("queue.txt", "b")
    assert "warning" not in project.dvc("repro").stderr
    assert [line["id"] for line in project.lines("build/results.jsonl")] == ["b"]
    assert not project.json("show", "latest")["dirty"]
    assert "Replaying run" in project.dvc("repro").stderr


@pytest.mark.parametrize(("source", "warned"), [("data/items.csv", False), ("items.csv", True)])
def test_an_input_file_that_dvc_does_not_watch_is_warned_of(
    project, monkeypatch, capsys, source, warned
):
    project.items(["a"], source)
    monkeypatch.setenv("DVC_STAGE", "run")
    dvc_pipeline.warn_of_untracked_input(projects.Project(project.root), [source])
    assert ("add it to the deps of the stage run" in capsys.readouterr().err) == warned


@pytest.fixture
def released_src_layout(project):
    """Released, and then its working tree's package is made to fail on import."""
    production.add_action(project)
    (project.root / "src").mkdir()
    (project.root / "tasks").rename(project.root / "src/shop")
    project.edit("dvc.yaml", "- tasks", "- src")
    project.edit("artifacts/agents/classify.yaml", "tasks.", "shop.")
    project.edit("flows/classify.py", "tasks.", "shop.")
    project.env["PYTHONPATH"] = str(project.root / "src")
    production.add_suite(project)
    production.release(project)
    project.write("src/shop/__init__.py", "raise SystemExit('the working tree ran')")
    return project


@pytest.mark.slow
def test_a_src_layout_runs_replays_and_undoes_from_its_bundle(released_src_layout):
    project = released_src_layout
    run = project.json("run", "--channel", "production", "--task-runner", "processes")
    assert (run["counts"]["accepted"], run["dirty"]) == (5, False)
    project.pinfold("replay", run["run_id"])
    project.pinfold("undo", run["run_id"], "--yes")
    assert production.filed(project) == {}
    assert project.json("eval", "--rev", "HEAD")["verdict"] == "pass"


@pytest.mark.slow
def test_a_src_layout_is_deployed_from_its_bundle(released_src_layout):
    project = released_src_layout
    deployments = production.Deployments(project)
    [deployment] = deployments.deploy(it={"parameters": {"input": "data/items.csv"}})
    flow_run = production.new_flow_run(deployment)
    variables = {"PINFOLD_PROJECT": str(project.root)}
    arguments = "worker", "start", "--pool", deployments.pool, "--run-once"
    worker = project.start(*arguments, env=variables, program="prefect").wait()
    [ended] = production.flow_runs(deployment)
    assert (ended["id"], ended["state_type"]) == (flow_run, "COMPLETED"), worker.stderr
    assert len(production.filed(project)) == 5
