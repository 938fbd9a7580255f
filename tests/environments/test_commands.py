"""Each way of running a bundle has the packages of its lock, whichever are installed."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import packages, production
from harness.endpoint import Fail
from harness.production import Deployments, api, new_flow_run
from harness.services import eventually
from pinfold.errors import PinfoldError
from pinfold.store import channels, runs

LOCK = "requirements.lock"
FORCE = ("--force", "--reason", "a test")


@pytest.fixture
def project(project, tmp_path):
    """With stamper 2.0 installed, and 1.0 in the lock."""
    packages.wheel(tmp_path, "1.0")
    project.env = {
        "PYTHONPATH": packages.install(tmp_path, "2.0"),
        "PINFOLD_CACHE": tmp_path / "cache",
    }
    project.write("flows/classify.py", packages.STAMPED_FLOW)
    project.write(LOCK, packages.lock(tmp_path, "stamper==1.0"))
    project.items(["one"])
    return project


def stamps(endpoint):
    """The versions that have run since the last call."""
    seen = {version for each in endpoint.requests for version in "12" if f"v{version}" in each.text}
    endpoint.requests.clear()
    return "".join(sorted(seen))


def recorded(project, run):
    return runs.find(project.store, run).start.environment.distributions["stamper"].version


def test_promote_judges_the_locks_packages_and_reuses_no_verdict_on_others(project, endpoint):
    production.add_suite(project)
    project.freeze()
    installed = project.pinfold("eval", "--env", "current", "--json")
    assert (installed.json["verdict"], stamps(endpoint)) == ("pass", "2")
    assert "stamper is 2.0, not 1.0" in installed.stderr
    assert "does not try its" in project.pinfold("promote", "--env", "current", status=1).error

    evidence = project.json("promote")["evidence"]
    assert (evidence["verdict"], stamps(endpoint)) == ("pass", "1")
    assert project.json("promote", "--channel", "staging")["evidence"] == evidence
    assert not endpoint.requests


def test_a_rollback_restores_the_packages_and_says_first_if_it_cannot(project, endpoint, tmp_path):
    production.release(project)
    project.write(LOCK, packages.lock(tmp_path, "stamper==2.0"))
    production.release(project)

    (tmp_path / "wheels").rename(tmp_path / "away")
    elsewhere = {"PINFOLD_CACHE": tmp_path / "another machine"}
    refused = project.pinfold("rollback", env=elsewhere, status=1).error
    assert "stamper is 2.0, not 1.0" in refused
    assert refused.endswith("add: --force")
    assert channels.current(project.store, "classify", "production").number == 2
    project.pinfold("rollback", "--force", env=elsewhere)

    run = project.json("run", "--channel", "production")["run_id"]
    assert (stamps(endpoint), recorded(project, run)) == ("1", "1.0")
    replayed = project.json("replay", run)
    assert (replayed["identical"], replayed["environment_changes"]) == (True, [])
    unbuilt = project.pinfold("replay", run, env=elsewhere, status=1)
    assert "the installed packages are used" in unbuilt.stderr


@pytest.mark.slow
def test_a_lock_that_cannot_run_is_promoted_only_by_force(project, endpoint, tmp_path):
    production.add_suite(project)
    for pin, why in {"stamper==3": "uv could not build", "pydantic==1.0": "cannot run on"}.items():
        project.write(LOCK, packages.lock(tmp_path, pin))
        assert why in project.freeze().pinfold("promote", status=1).error
    assert not endpoint.requests
    assert "cannot run on" in project.json("promote", *FORCE)["overrode"][0]
    # As with a release from before an upgrade of Pinfold.
    ran = project.pinfold("run", "--channel", "production")
    assert "not 1.0; this Pinfold cannot run on the lock's" in ran.stderr


@pytest.mark.slow
def test_the_working_tree_and_env_current_use_what_is_installed_and_say_so(project, endpoint):
    endpoint.script = lambda request: {"label": "furious" if "v2" in request.text else "positive"}
    production.release(project)
    for options in [], ["--channel", "production", "--env", "current"]:
        ran = project.pinfold("run", *options, status=1)
        assert stamps(endpoint) == "2"
        assert "differ from requirements.lock: stamper is 2.0, not 1.0" in ran.stderr
    assert project.json("replay", "latest")["identical"]
    found = project.json("diagnose", "latest")
    assert found["verdict"] == "environment"
    assert found["finding"].endswith("stamper is 2.0, not 1.0")


@pytest.mark.slow
def test_a_release_that_fails_to_start_records_the_packages_it_failed_on(project, tmp_path):
    packages.wheel(tmp_path, "3", files={"stamper.py": "raise RuntimeError('broken')"})
    project.write(LOCK, packages.lock(tmp_path, "stamper==3"))
    production.release(project)
    [deployment] = (deployments := Deployments(project)).deploy(nightly={})
    with pytest.raises(PinfoldError, match="broken"):
        deployments.pull(new_flow_run(deployment), tmp_path / "worker")
    assert recorded(project, "latest") == "3"


@pytest.mark.slow
def test_a_commit_is_built_run_resumed_and_undone_on_its_lock(project, endpoint, tmp_path):
    del project.env["PYTHONPATH"]
    project.env["PINFOLD_PROJECT"] = project.root
    production.add_action(project)
    project.edit("tasks/filing.py", 'VERSION = "A"', "from stamper import STAMP as VERSION")
    project.commit()
    endpoint.script = lambda request: Fail(400)
    project.pinfold("run", "--rev", "HEAD", status=None)
    endpoint.reset()
    project.pinfold("run", "--resume", "latest", "--task-runner", "processes")
    assert production.filed(project) == {"1": "v1.0 positive"}
    project.pinfold("undo", "latest", "--yes")
    assert production.filed(project) == {}


@pytest.mark.slow
def test_bisect_blames_one_package_and_the_watcher_rolls_it_back(project, endpoint, tmp_path):
    for version in "1", "2":
        packages.wheel(tmp_path, version, "bystander")
    endpoint.script = lambda request: {"label": "furious" if "v2" in request.text else "positive"}
    production.add_suite(project)
    project.items(["easy"] * 8)
    project.append(LOCK, "bystander==1\n")
    good = production.release(project)
    project.write(LOCK, packages.lock(tmp_path, "stamper==2.0", "bystander==2"))
    commit = project.commit("Upgrade")
    production.release(project)

    report = project.json("bisect", "--good", "HEAD~2", "--bad", "HEAD", "--seed", 1)
    assert {each["factor"] for each in report["effects"]} == {
        "package:stamper",
        "package:bystander",
    }
    [culprit] = report["culprits"]
    assert (culprit["factor"], culprit["commit"]) == ("package:stamper", commit)
    assert "-stamper 1.0\n+stamper 2.0" in culprit["diff"]

    project.pinfold("run", "--channel", "production", status=1)
    assert project.json("watch")["rollback"]["bundle_id"] == good


@pytest.mark.slow
def test_uv_lock_is_a_lock_for_doctor_and_for_a_release(project, endpoint, tmp_path):
    shutil.move(tmp_path / "wheels", project.root)
    project.write(
        "pyproject.toml",
        '[project]\nname = "shop"\nversion = "0"\ndependencies = ["stamper==1.0"]\n',
    )
    command = ["uv", "lock", "-q", "--no-index", "--find-links=wheels", "--python", sys.executable]
    subprocess.run(command, cwd=project.root, check=True)
    project.edit("dvc.yaml", f"- {LOCK}", "- uv.lock\n      - wheels")
    production.release(project)
    [check] = (each for each in project.json("doctor")["checks"] if each["subject"] == "packages")
    assert check["detail"] == "stamper is 2.0, not 1.0; run: uv sync"
    project.pinfold("run", "--channel", "production", env={"PINFOLD_CACHE": tmp_path / "new"})
    assert stamps(endpoint) == "1"


@pytest.mark.slow
def test_one_worker_serves_two_locks_and_a_rollback_builds_nothing(project, endpoint, tmp_path):
    deployments, cache = Deployments(project), tmp_path / "worker's cache"
    [deployment] = deployments.deploy(nightly={})
    variables = os.environ | {
        "PINFOLD_CACHE": str(cache),
        "PINFOLD_PROJECT": str(project.root),
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    command = ["prefect", "worker", "start", "--pool", deployments.pool]
    worker = psutil.Popen(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL)

    def night(**job_variables):
        body = {"job_variables": job_variables}
        flow_run = api(f"deployments/{deployment}/create_flow_run", body)["id"]
        eventually(lambda: api(f"flow_runs/{flow_run}", method="GET")["end_time"])
        assert api(f"flow_runs/{flow_run}", method="GET")["state_type"] == "COMPLETED"
        return stamps(endpoint), recorded(project, "latest"), len(list(cache.glob("overlays/*")))

    try:
        production.release(project)
        assert night() == ("1", "1.0", 1)
        project.write(LOCK, packages.lock(tmp_path, "stamper==2.0"))
        production.release(project)
        assert night() == ("2", "2.0", 2)
        shutil.rmtree(tmp_path / "wheels")  # So nothing can be built from here on.
        project.pinfold("rollback")
        assert night() == ("1", "1.0", 2)
        # With a command of its own, a job pulls and runs in one process.
        assert night(command=f"{sys.executable} -m prefect.engine") == ("1", "1.0", 2)
    finally:
        for process in [*worker.children(recursive=True), worker]:
            process.kill()
        worker.wait()
