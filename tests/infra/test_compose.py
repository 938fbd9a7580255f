"""The Compose file as Compose itself reads it. No container is started."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from harness.projects import REPOSITORY

INFRA = REPOSITORY / "infra"
PINNED = r"[\w/]+:\d+\.\d+[\w.-]*"


def generate(folder, *options):
    command = [sys.executable, INFRA / "access.py", "passwords", "--folder", folder, *options]
    subprocess.run(command, check=True, capture_output=True)
    return dict(line.split("=") for line in (folder / ".env").read_text().splitlines())


@pytest.fixture
def config(tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose on PATH")
    shutil.copy(INFRA / "compose.yaml", tmp_path)
    command = ["docker-compose", "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    return lambda: subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)


def test_it_is_refused_without_any_one_password(config, tmp_path):
    assert "_PASSWORD" in config().stderr
    values = generate(tmp_path)
    for absent in [name for name in values if name.endswith("_PASSWORD")]:
        lines = [f"{name}={each}\n" for name, each in (values | {absent: ""}).items()]
        (tmp_path / ".env").write_text("".join(lines))
        refused = config()
        assert refused.returncode
        assert absent in refused.stderr


def test_it_has_loopback_ports_pinned_images_and_health_checks(config, tmp_path):
    values = generate(tmp_path, "--s3-port", "9100")
    accepted = config()
    assert (accepted.returncode, accepted.stderr) == (0, "")
    services = json.loads(accepted.stdout)["services"]
    ports = [port for each in services.values() for port in each.get("ports", ())]
    assert {(port["host_ip"], port["published"]) for port in ports} == {
        ("127.0.0.1", "4200"),
        ("127.0.0.1", "9100"),
    }
    stages = re.findall(r"^FROM (\S+) AS (\w+)$", (INFRA / "Dockerfile").read_text(), re.M)
    names = [name for _, name in stages]
    assert all(image in names or re.fullmatch(PINNED, image) for image, _ in stages)
    for name, each in services.items():
        assert (
            each["build"]["target"] in names if "build" in each else re.match(PINNED, each["image"])
        )
        assert name == "store-setup" or each["healthcheck"]["test"]

    def known_to(service):
        given = json.dumps(services[service]["environment"])
        return {name for name, each in values.items() if "PASSWORD" in name and each in given}

    assert known_to("worker") == {"PREFECT_PASSWORD", "WORKER_PASSWORD"}
    assert known_to("releaser") == known_to("worker") | {"RELEASER_PASSWORD"}


def test_passwords_are_private_ignored_and_kept(tmp_path):
    assert generate(tmp_path) == generate(tmp_path)
    for file in tmp_path.iterdir():
        assert file.stat().st_mode & 0o077 == 0
        subprocess.run(["git", "check-ignore", "-q", file.name], cwd=INFRA, check=True)


def test_the_build_context_has_all_that_the_wheel_needs():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    let_in = (REPOSITORY / ".dockerignore").read_text().splitlines()
    assert [path for path in needed if f"!{path}" not in let_in] == []
