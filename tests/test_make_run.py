"""The Makefile's `run` target, on the minimal template so that no model is downloaded."""

import sysconfig

from harness.projects import REPOSITORY


def make_run(project, status=0):
    options = ["--file", REPOSITORY / "Makefile", "--assume-old", ".venv/.run"]
    scripts = f"BIN={sysconfig.get_path('scripts')}"
    return project.start(*options, scripts, "run", program="make").wait(status)


def test_make_run_leaves_the_tree_clean_and_builds_only_once(project):
    project.git("rm", "-q", "dvc.lock")
    project.commit()
    assert "Building the bundle" in make_run(project).stderr
    assert project.git("status", "--porcelain") == ""
    assert not project.json("show", "latest")["dirty"]
    assert "Building the bundle" not in make_run(project).stderr

    # Also where the run fails.
    project.env["PINFOLD_STORE"] = str(project.root / "dvc.yaml" / "store")
    make_run(project, status=2)
    assert project.git("status", "--porcelain") == ""


def test_a_project_can_commit_its_dvc_lock_and_make_run_leaves_that_alone(project):
    assert project.git("ls-files", "dvc.lock")
    make_run(project)
    assert project.git("status", "--porcelain") == ""
