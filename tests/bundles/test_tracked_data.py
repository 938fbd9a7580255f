"""After `git pull`, the copy of what `dvc add` keeps is stale, which is no edit."""

from contextlib import chdir

import pytest
from dvc.repo import Repo

from pinfold.bundles import dvc_pipeline, tracked_data, workspace
from pinfold.bundles import project as projects
from pinfold.errors import UsageError

FOLDER = "artifacts/prompts"
PROMPT = f"{FOLDER}/classify.md"


def dvc(project, command, *targets):
    with chdir(project.root), Repo() as repository:
        getattr(repository, command)(*targets)


def share(project, kept):
    dvc(project, "add", kept)
    dvc(project, "push", f"{kept}.dvc")
    project.commit()


def colleagues_clone(project, tmp_path, kept):
    """A clone with the first version, while the project has pushed a second."""
    project.append(".dvc/config", f"remote = r\n['remote \"r\"']\nurl = {tmp_path / 'remote'}\n")
    project.write(f"{FOLDER}/dropped.md", "Old.")
    project.git("rm", "-rq", "--cached", kept)
    project.git("commit", "-qm", "Leave it to DVC")
    share(project, kept)
    clone = project.clone(tmp_path / "clone")
    dvc(clone, "pull", f"{kept}.dvc")
    project.write(PROMPT, "Second.")
    project.write(f"{FOLDER}/added.md", "New.")
    (project.root / FOLDER / "dropped.md").unlink()
    share(project, kept)
    return clone


def refresh(project):
    here = projects.Project(project.root)
    tracked_data.refresh(here, dvc_pipeline.read_graph(here))


@pytest.mark.parametrize("kept", [pytest.param(PROMPT, marks=pytest.mark.slow), FOLDER])
def test_the_version_that_git_names_is_run(project, tmp_path, kept):
    clone = colleagues_clone(project, tmp_path, kept)
    clone.git("pull", "-q")
    bundle, origin = workspace.pin(projects.Project(clone.root), tmp_path / "copy", push=False)
    assert bundle.catalog.prompts == {"classify": "Second.", "added": "New."}
    assert not origin.dirty
    assert clone.git("status", "--porcelain", "artifacts") == ""


def test_an_edit_is_kept_even_if_it_goes_back_to_an_earlier_version(project, tmp_path):
    first = colleagues_clone(project, tmp_path, FOLDER).read(PROMPT)
    project.write(PROMPT, first)
    (project.root / FOLDER / "added.md").unlink()
    refresh(project)
    assert project.read(PROMPT) == first
    assert not (project.root / FOLDER / "added.md").exists()


def test_an_edit_that_a_pull_has_overtaken_is_neither_lost_nor_run(project, tmp_path):
    clone = colleagues_clone(project, tmp_path, PROMPT)
    clone.write(PROMPT, "Mine.")
    clone.git("pull", "-q")
    with pytest.raises(UsageError, match=f"{PROMPT} is edited, but .* or keep yours with: dvc add"):
        refresh(clone)
    assert clone.read(PROMPT) == "Mine."
