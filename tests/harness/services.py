"""A Prefect server and an S3 server on loopback, and an environment that reaches nothing else."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import certifi
import filelock
import psutil

from harness.warm.forks import HASH_SEEDS, Fork

_HERE = Path(__file__).parent
_IDLE_SERVICES = ("CANCELLATION_CLEANUP", "FOREMAN", "LATE_RUNS", "PAUSE_EXPIRATIONS", "TRIGGERS")
_UNUSED_BY_TESTS = ("CLEANUP_RECONCILER", "REPOSSESSOR", "SCHEDULER", "TASK_RUN_RECORDER")
"""Tests read task runs from the events, and ask for a schedule's runs when they want them."""

OFFLINE = {
    "AWS_ACCESS_KEY_ID": "pinfold-tests",
    "AWS_SECRET_ACCESS_KEY": "pinfold-tests-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
_PERSONAL = (
    "AWS_",
    "PREFECT_",
    "PINFOLD_STORE",
    "OPENAI_",
    "ANTHROPIC_",
    "GOOGLE_API",
    "DVC_",
    "PYTHONHASHSEED",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def home():
    return Path(os.environ["PINFOLD_TESTS_HOME"])


def isolate(folder, *, warm=True):
    """Set up the environment that this process and all its children will have."""
    for name in [name for name in os.environ if name.startswith(_PERSONAL)]:
        del os.environ[name]
    os.environ.update(
        OFFLINE,
        PATH=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        AWS_CONFIG_FILE=str(folder / "aws-config"),
        AWS_SHARED_CREDENTIALS_FILE=str(folder / "aws-credentials"),
        DVC_SITE_CACHE_DIR=str(folder / "dvc"),
        GIT_CONFIG_GLOBAL=os.devnull,
        PINFOLD_CACHE=str(folder / "cache"),
        PINFOLD_TESTS_HOME=str(folder),
        PINFOLD_TESTS_S3=f"http://127.0.0.1:{free_port()}",
        PREFECT_API_URL=f"http://127.0.0.1:{free_port()}/api",
        PREFECT_HOME=str(folder / "prefect"),
        PYTHONPATH=str(_HERE / "warm") if warm else "",
    )
    if warm:
        # Each Prefect client would parse all the world's roots, for a server that speaks no TLS.
        end = "-----END CERTIFICATE-----\n"
        (folder / "root.pem").write_text(certifi.contents().partition(end)[0] + end)
        os.environ["PREFECT_API_SSL_CERT_FILE"] = str(folder / "root.pem")
        os.environ["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        # Numpy's threads spin while they wait, and the other tests need the cores.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"


def _is_warm():
    return bool(os.environ["PYTHONPATH"])


def eventually(condition, seconds=240):
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        # Asking has a cost too, which the awaited thing has to share.
        time.sleep(min(0.05 + waited / 4, 0.5))
    return value


def answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except urllib.error.HTTPError:
        return True
    except OSError:
        return False
    return True


def _start_once(name, command, is_up, **variables):
    with filelock.FileLock(home() / f"{name}.lock"):
        if not (home() / f"{name}.pid").exists():
            with (home() / f"{name}.log").open("w") as log:
                process = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=home(), env=os.environ | variables
                )
            (home() / f"{name}.pid").write_text(str(process.pid))
        eventually(is_up)


def start(command, cwd, variables, stdout, stderr):
    """A process, which is a warm fork where it can be and nothing is timed."""
    with Path(os.devnull).open() as stdin:
        match command if _is_warm() else None:
            case ["dvc" | "pinfold" as module, *arguments] | ["python", "-m", module, *arguments]:
                _warm_up()
                descriptors = dict(enumerate(each.fileno() for each in (stdin, stdout, stderr)))
                with suppress(ConnectionRefusedError):
                    return Fork(module, arguments, cwd, variables, descriptors)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return subprocess.Popen(command, cwd=cwd, env=variables, **streams)


def _warm_up():
    for program, seed in HASH_SEEDS.items():
        command = [sys.executable, "-P", str(_HERE / "warming.py"), program]
        is_up = (home() / f"{program}.sock").exists
        _start_once(f"warm-{program}", command, is_up, PYTHONHASHSEED=str(seed))


def kill(pid):
    """With all that it has started, as when its machine goes."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def pid_of(name):
    return int((home() / f"{name}.pid").read_text())


def stop_all():
    for file in home().glob("*.pid"):
        kill(pid_of(file.stem))
    for file in home().glob("*.folder"):
        shutil.rmtree(file.read_text(), ignore_errors=True)


def _prefect_server(url):
    """Its command, and the variables that switch off what no test needs."""
    port = url.rpartition(":")[2].removesuffix("/api")
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui"]
    unused = [*_IDLE_SERVICES, *(_UNUSED_BY_TESTS if _is_warm() else ())]
    idle = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in unused}
    return [*command, "--host", "127.0.0.1", "--port", port], idle


def prefect():
    url = os.environ["PREFECT_API_URL"]
    if _is_warm():
        _warm_up()
    command, variables = _prefect_server(url)
    _start_once("prefect", command, lambda: answers(f"{url}/health"), **variables)
    return url


class OwnPrefect:
    """A server that no other test uses, and so may be killed."""

    def __init__(self, folder):
        self.url, self._folder = f"http://127.0.0.1:{free_port()}/api", folder
        folder.mkdir()
        prefect()
        with closing(sqlite3.connect(home() / "prefect/prefect.db")) as migrated:
            migrated.execute("VACUUM INTO ?", [str(folder / "prefect.db")])
        self._start()

    def _start(self):
        command, variables = _prefect_server(self.url)
        variables |= {"PREFECT_HOME": str(self._folder), "PREFECT_API_URL": self.url}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, env=os.environ | variables, **quiet)

    def wait(self):
        eventually(lambda: answers(f"{self.url}/health"))

    def restart(self):
        self.close()
        self._start()

    def close(self):
        kill(self._process.pid)
        self._process.wait()


def s3():
    url = os.environ["PINFOLD_TESTS_S3"]
    address = url.removeprefix("http://")
    if shutil.which("minio"):
        command = ["minio", "server", str(home() / "minio"), "--address", address]
    else:
        command = ["moto_server", "--host", "127.0.0.1", "--port", address.rpartition(":")[2]]
    _start_once(
        "s3",
        command,
        lambda: answers(url),
        MINIO_ROOT_USER=OFFLINE["AWS_ACCESS_KEY_ID"],
        MINIO_ROOT_PASSWORD=OFFLINE["AWS_SECRET_ACCESS_KEY"],
    )
    return url


@dataclass
class Bucket:
    name: str
    endpoint_url: str
    client: object

    @classmethod
    def create(cls, name):
        import boto3

        client = boto3.client("s3", endpoint_url=s3())
        client.create_bucket(Bucket=name)
        return cls(name, s3(), client)

    @property
    def url(self):
        return f"s3://{self.name}"

    def store(self, prefix="pinfold"):
        from pinfold.store import Address, Store

        return Store(Address(f"{self.url}/{prefix}", {"endpointurl": self.endpoint_url}))

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
