"""The native stack. It is costly to start, so one test tells its whole story."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from harness.projects import REPOSITORY
from harness.services import free_port


class Stack:
    def __init__(self, state):
        self.state = state
        self.ports = {name: free_port() for name in ("postgres", "prefect", "s3")}

    def command(self, *arguments, status=0):
        script = [sys.executable, REPOSITORY / "infra" / "stack.py"]
        done = subprocess.run(
            [*script, *arguments, "--state", self.state], capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def up(self, status=0):
        options = [f"--{name}-port={port}" for name, port in self.ports.items()]
        return self.command("up", *options, status=status)

    def leaders(self):
        return {file.stem: int(file.read_text().split()[0]) for file in self.state.glob("*.pid")}

    def processes(self):
        leaders = list(map(psutil.Process, self.leaders().values()))
        return leaders + [child for each in leaders for child in each.children(recursive=True)]

    def exports(self, role):
        lines = (self.state / f"{role}.env").read_text().splitlines()[1:]
        return dict(shlex.split(line)[1].split("=", 1) for line in lines)

    def store_as(self, role):
        """Without Prefect's variables, so that the command starts quickly."""
        return {name: each for name, each in self.exports(role).items() if "PREFECT" not in name}

    def passwords(self):
        lines = (self.state / ".env").read_text().splitlines()
        return [line.partition("=")[2] for line in lines if "_PASSWORD=" in line]


@pytest.fixture
def stack():
    if not all(map(shutil.which, ["initdb", "minio", "mc"])):
        pytest.skip("needs initdb, minio and mc on PATH")
    # Not `tmp_path`, which Postgres's own account cannot reach when the tests run as root.
    with tempfile.TemporaryDirectory() as folder:
        yield (made := Stack(Path(folder)))
        made.command("down")


def left(processes):
    return [each for each in processes if each.is_running() and each.status() != "zombie"]


def in_postgres(stack, query):
    psql = Path(shutil.which("initdb")).resolve().with_name("psql")
    place = f"host=127.0.0.1 port={stack.ports['postgres']} user=prefect dbname=postgres"
    env = os.environ | {"PGPASSWORD": stack.passwords()[0]}
    return subprocess.check_output([psql, "-XAtc", query, place], env=env, text=True).split()


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_it_comes_up_serves_each_role_and_goes_down(stack, project):
    said = stack.up()
    assert f". {stack.state.resolve()}/worker.env" in said
    leaders = stack.leaders()
    assert set(leaders) == {"postgres", "minio", "prefect", "worker", "releaser"}
    said += stack.command("up")
    assert stack.leaders() == leaders
    assert "other ports" in stack.command("up", f"--s3-port={free_port()}", status=1)

    processes = stack.processes()
    servers = list(map(psutil.Process, leaders.values()))
    sockets = [s.laddr for each in servers for s in each.net_connections() if s.status == "LISTEN"]
    assert {each.ip for each in sockets} <= {"127.0.0.1", "::1"}
    assert {each.port for each in sockets} == set(stack.ports.values())
    worker = stack.exports("worker")
    assert httpx.post(f"{worker['PREFECT_API_URL']}/flow_runs/count").status_code == 401
    pools = "SELECT DISTINCT p.name FROM work_pool p JOIN worker w ON w.work_pool_id = p.id"
    assert set(in_postgres(stack, pools)) == {"pinfold", "pinfold-releaser"}

    run = project.json("run", env=worker)
    assert run["status"] == "succeeded"
    assert in_postgres(stack, "SELECT state_type FROM flow_run") == ["COMPLETED"]

    promote = ["promote", "--force", "--reason", "to test the policies"]
    denied = project.pinfold(*promote, env=stack.store_as("worker"), status=4)
    assert "AccessDenied to PutObject" in denied.error
    assert project.json(*promote, env=stack.store_as("releaser"))["bundle_id"] == run["bundle_id"]

    reader = stack.store_as("reader")
    assert project.json("show", "latest", env=reader)["run_id"] == run["run_id"]
    assert project.json("verify", env=reader)["ok"]
    assert "AccessDenied to PutObject" in project.pinfold("run", env=reader, status=4).error

    said += "".join(" ".join(each.cmdline()) for each in servers)
    said += stack.command("down")
    said += "".join(log.read_text() for log in stack.state.glob("*.log"))
    assert not any(password in said for password in stack.passwords())
    assert left(processes) == []
    assert stack.leaders() == {}


@pytest.mark.slow
def test_a_start_that_fails_leaves_nothing_running(stack):
    with socket.create_server(("127.0.0.1", stack.ports["s3"])):
        said = stack.up(status=1)
    assert f"minio cannot have port {stack.ports['s3']}" in said
    assert "Stopped postgres" in said
    assert stack.leaders() == {}


def test_down_spares_a_process_that_was_given_an_old_id(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        (tmp_path / ".env").touch()
        (tmp_path / "minio.pid").write_text(f"{other.pid} 1.0")
        Stack(tmp_path).command("down")
        assert other.poll() is None


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "holds other files" in Stack(tmp_path).up(status=1)
