import shutil
from contextlib import chdir

import pytest
from dvc.repo import Repo

from harness.building import add_index, build, edit_unseen, origin
from harness.projects import Project
from pinfold.bundles import dvc_pipeline, workspace
from pinfold.bundles import project as projects
from pinfold.errors import UsageError

PROMPT = "artifacts/prompts/classify.md"


def dvc_add(project, path):
    project.git("rm", "-rq", "--cached", "--ignore-unmatch", path)
    project.git("commit", "-q", "--allow-empty", "-m", "Leave it to DVC")
    with chdir(project.root), Repo() as repository:
        repository.add(path)


def pin(project, target):
    return workspace.pin(projects.Project(project.root), target)


def test_an_uncommitted_change_to_any_source_is_dirty(project):
    add_index(project)
    project.write("tasks/spare.py", "")
    commit = project.commit()
    assert origin(project) == (commit, False)
    for change in [
        lambda: edit_unseen(project, PROMPT, "pleased", "pleaded"),
        lambda: project.write(PROMPT, project.read(PROMPT).replace("\n", "\r\n")),
        lambda: project.edit("params.yaml", "params: {}", "params: {shop: a}"),
        lambda: project.edit("data/examples.csv", "lovely", "lively"),
        lambda: project.write("artifacts/prompts/new.md", "New"),
        lambda: project.git("rm", "-q", "tasks/spare.py"),
        lambda: [project.write("tasks/own.py", ""), project.append(".gitignore", "own.py\n")],
    ]:
        change()
        assert origin(project) == (commit, True)
        (project.root / PROMPT).unlink()
        project.git("reset", "-q", "--hard")
        project.git("clean", "-qf")


def test_what_is_no_source_of_the_bundle_is_not_dirty(project):
    project.append("dvc.lock", "# rewritten\n")
    project.edit("params.yaml", "concurrency: 8", "concurrency: 2")
    project.append("README.md", "More.\n")
    project.items(["other input"])
    project.write(f"{PROMPT}~", "an editor's copy")
    assert not origin(project).dirty


def test_a_param_of_an_earlier_stage_is_a_source(project):
    add_index(project)
    project.append("params.yaml", "size: 1\n")
    project.edit("dvc.yaml", "    outs: [", "    params: [size]\n    outs: [")
    project.commit()
    assert not origin(project).dirty
    project.edit("params.yaml", "size: 1", "size: 2")
    assert origin(project).dirty


@pytest.mark.parametrize("kept", [PROMPT, "artifacts/prompts"])
def test_a_prompt_kept_by_dvc_has_the_same_id_and_is_dirty_as_one_in_git_is(project, kept):
    in_git = build(project).id
    dvc_add(project, kept)
    assert build(project).id == in_git
    assert origin(project).dirty
    project.commit()
    assert not origin(project).dirty
    edit_unseen(project, PROMPT, "pleased", "pleaded")
    assert origin(project).dirty


def test_a_worktree_with_no_branch_and_a_project_in_a_subfolder_are_clean(project, tmp_path):
    expected = build(project).id
    outer = Project(tmp_path / "outer")
    shutil.copytree(project.root, outer.root / "a/b", ignore=shutil.ignore_patterns(".git"))
    outer.git("init", "-q")
    commit = outer.commit()
    outer.git("worktree", "add", "-q", "--detach", tmp_path / "tree")
    inner = Project(tmp_path / "tree/a/b")
    assert build(inner).id == expected
    assert origin(inner) == (commit, False)
    inner.append(PROMPT, "More.\n")
    assert origin(inner).dirty


def test_nothing_stale_means_that_dvc_is_not_started(project, tmp_path, monkeypatch):
    monkeypatch.setattr(dvc_pipeline, "run_dvc", lambda *_: pytest.fail("DVC was started"))
    project.append("README.md", "More.\n")
    bundle, _ = pin(project, tmp_path / "copy")
    assert (bundle.root / PROMPT).read_text() == project.read(PROMPT)


def test_inside_a_stage_a_stale_bundle_is_refused_and_not_built(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_STAGE", "run")
    edit_unseen(project, PROMPT, "pleased", "pleaded")
    with pytest.raises(UsageError, match="rebuild it: dvc repro --force bundle"):
        pin(project, tmp_path / "copy")


def test_a_past_commit_is_exported_without_touching_the_working_tree(project, tmp_path):
    before, commit = project.read(PROMPT), project.git("rev-parse", "HEAD")
    project.write(PROMPT, "Newer")
    project.commit()
    here = projects.Project(project.root)
    past, found = workspace.export(here, "HEAD~1", tmp_path / "past")
    assert found == commit
    assert (past.root / "build/bundle" / PROMPT).read_text() == before
    assert project.git("status", "--porcelain") == ""
    with pytest.raises(UsageError, match='"v9" is no commit or tag here'):
        workspace.export(here, "v9", tmp_path / "never")


def test_a_typo_in_a_spec_is_one_message_and_costs_no_call(project, endpoint):
    project.edit("artifacts/agents/classify.yaml", "model:", "modle:")
    assert project.pinfold("run", status=2).error == (
        'artifacts/agents/classify.yaml:2: unknown key "modle"; did you mean "model"?'
    )
    assert not endpoint.requests
