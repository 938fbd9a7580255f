"""What stands for content is resolved or refused, in a working tree and in a past commit."""

import shutil

import pytest

from harness.building import build, origin, refusal
from harness.projects import Project
from pinfold.bundles import project as projects
from pinfold.bundles import workspace
from pinfold.errors import UsageError

PROMPT = "artifacts/prompts/classify.md"
LOCAL = "-c", "protocol.file.allow=always"


def exported(project, tmp_path):
    return Project(workspace.export(projects.Project(project.root), "HEAD", tmp_path / "t")[0].root)


def paths(project):
    return {file.path for file in build(project).files}


def add_submodule(project, tmp_path, path):
    library = Project(tmp_path / path.replace("/", "-"))
    library.write("rules.py", "LIMIT = 1\n")
    library.git("init", "-q")
    library.commit()
    project.git(*LOCAL, "submodule", "add", "-q", library.root, path)
    project.commit()


def test_a_git_lfs_pointer_is_refused(project):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    project.write(PROMPT, pointer)
    assert refusal(project).startswith(f"{PROMPT} is a Git LFS pointer, not the file; fetch it")


@pytest.mark.parametrize("place", ["tasks/shared", "vendor"])
def test_a_submodule_is_clean_as_committed_and_is_in_a_past_commit(project, tmp_path, place):
    project.edit("dvc.yaml", "- flows\n", f"- flows\n      - {place}/rules.py\n")
    add_submodule(project, tmp_path, place)
    committed = build(project).id
    assert not origin(project).dirty
    project.write(f"{place}/rules.py", "LIMIT = 2\n")
    assert origin(project).dirty
    Project(project.root / place).commit()
    assert origin(project).dirty
    assert build(exported(project, tmp_path)).id == committed


def test_a_submodule_that_is_not_fetched_is_refused_if_the_bundle_needs_it(project, tmp_path):
    add_submodule(project, tmp_path, "docs/theme")
    build(exported(project.clone(tmp_path / "first"), tmp_path / "past"))
    add_submodule(project, tmp_path, "tasks/shared")
    clone = project.clone(tmp_path / "second")
    for each in clone, exported(clone, tmp_path):
        assert refusal(each).startswith("tasks/shared is a submodule whose files are not here")


def test_a_link_to_a_folder_is_refused_until_it_is_a_dep_or_ignored(project):
    project.write("shared/rules.py", "")
    (project.root / "tasks/shared").symlink_to("../shared")
    assert refusal(project).startswith("tasks/shared is a link to a folder")
    project.edit("dvc.yaml", "- tasks\n", "- tasks\n      - tasks/shared\n")
    project.commit()
    assert "tasks/shared/rules.py" in paths(project)
    assert not origin(project).dirty
    project.edit("dvc.yaml", "      - tasks/shared\n", "")
    project.append(".dvcignore", "tasks/shared\n")
    assert "tasks/shared/rules.py" not in paths(project)


def test_a_broken_link_and_one_checked_out_as_text_are_refused(project, tmp_path):
    (project.root / "tasks/rules.py").symlink_to("../rules.py")
    assert refusal(project).startswith("tasks/rules.py is a link to ../rules.py, which does not")
    project.write("rules.py", "")
    project.commit()
    clone = project.clone(tmp_path / "clone", "-c", "core.symlinks=false")
    assert refusal(clone).startswith("tasks/rules.py is a link that git checked out as text")
    assert build(exported(clone, tmp_path)).id == build(project).id


def test_a_past_commits_link_cannot_lead_into_the_working_tree(project, tmp_path):
    project.write("rules.py", "")
    (project.root / "tasks/rules.py").symlink_to(project.root / "rules.py")
    project.commit()
    with pytest.raises(UsageError, match=r"tasks/rules.py is a link to .* commit does not hold"):
        exported(project, tmp_path)


def test_another_dvc_repository_inside_a_dep_is_refused(project):
    project.write("tasks/shared/rules.py", "")
    shutil.copytree(project.root / ".dvc", project.root / "tasks/shared/.dvc")
    assert refusal(project).startswith("tasks/shared is a DVC repository of its own")


def test_a_source_outside_a_sparse_checkout_is_refused_but_a_past_commit_has_it(project, tmp_path):
    project.write("tasks/far/rules.py", "")
    project.commit()
    project.git("sparse-checkout", "set", "--no-cone", "/*", "!/tasks/far/")
    assert refusal(project).startswith("tasks/far/rules.py is outside the sparse checkout")
    assert "tasks/far/rules.py" in paths(exported(project, tmp_path))
