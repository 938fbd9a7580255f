"""The stack of compose.yaml from native programs: Postgres, MinIO, Prefect and two workers."""

import argparse
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import access
import filelock
import httpx
import psutil

POOLS = {"worker": "pinfold", "releaser": "pinfold-releaser"}
NAMES = ["postgres", "minio", "prefect", *POOLS]
QUIET = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
_PREFECT = [sys.executable, "-P", "-m", "prefect"]
_NOT_INHERITED = ("AWS_", "MINIO_", "PG", "PINFOLD_WORKER_", "PREFECT_")
_HTTP = httpx.Client(trust_env=False)
_START_SECONDS, _STOP_SECONDS = 240, 30


@dataclass(frozen=True)
class Service:
    name: str
    command: list[str]
    ready: Callable[[], bool]
    port: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    account: Mapping[str, Any] = field(default_factory=dict)


def program(name: str, package: str) -> Path:
    if not (found := shutil.which(name)):
        sys.exit(f"error: {name} is not on PATH; conda-forge has it in {package}")
    return Path(found).resolve()


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def running(state: Path, name: str) -> psutil.Process | None:
    """The process that `start` began, and never a later one that was given its id."""
    with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
        pid, born = (state / f"{name}.pid").read_text().split()
        process = psutil.Process(int(pid))
        if abs(process.create_time() - float(born)) < 2 and alive(process):
            return process
    return None


def wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.25)
    return met


def start(state: Path, service: Service) -> None:
    if service.port:
        try:
            socket.create_server(("127.0.0.1", int(service.port))).close()
        except OSError as error:
            sys.exit(
                f"error: {service.name} cannot have port {service.port} "
                f"({os.strerror(error.errno or 0)}); to choose another, see: up --help"
            )
    # The workers keep the rest of this environment, since it holds the models' keys.
    inherited = {
        name: each
        for name, each in os.environ.items()
        if not name.startswith(_NOT_INHERITED) or name == "AWS_EC2_METADATA_DISABLED"
    }
    (log := state / f"{service.name}.log").touch(0o600)
    with log.open("a") as output:
        process = psutil.Popen(
            service.command,
            env={**inherited, **QUIET, "PREFECT_HOME": str(state / "prefect"), **service.env},
            cwd=state,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **service.account,
        )
    (state / f"{service.name}.pid").write_text(f"{process.pid} {process.create_time()}")


def stop(state: Path, name: str) -> None:
    if process := running(state, name):
        family = [process]
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
            # On SIGTERM, Postgres would wait for its clients to leave.
            process.send_signal(signal.SIGINT if name == "postgres" else signal.SIGTERM)
        wait(lambda: not alive(process), _STOP_SECONDS)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        wait(lambda: not any(map(alive, family)), _STOP_SECONDS)
        print(f"Stopped {name}")
    (state / f"{name}.pid").unlink(missing_ok=True)


def answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return _HTTP.get(url).is_success
    return False


def unprivileged() -> dict[str, Any]:
    """Postgres refuses to run as root, so root runs it as someone else."""
    if os.geteuid():
        return {}
    try:
        user = pwd.getpwnam("postgres")
    except KeyError:
        user = pwd.getpwnam("nobody")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def postgres(state: Path, values: Mapping[str, str]) -> Service:
    initdb, account = program("initdb", "postgresql"), unprivileged()
    home, port = state / "postgres", values["POSTGRES_PORT"]
    for needed in initdb, state:
        if subprocess.run(["/bin/sh", "-c", 'test -x "$0"', needed], **account).returncode:
            sys.exit(
                f"error: Postgres cannot run as root, and other users cannot reach {needed}; "
                "keep it outside root's home, or be an ordinary user"
            )
    if not (home / "data").exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(0o700)
        access.write_private(file := home / "password", access.password(values, "postgres"))
        for path in (home, file) if account else ():
            os.chown(path, account["user"], account["group"])
        options = ["--username=prefect", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        command = [str(initdb), *options, f"--pwfile={file}", "draft"]
        made = subprocess.run(command, cwd=home, capture_output=True, text=True, **account)
        file.unlink()
        if made.returncode:
            sys.exit(f"error: {made.stderr.strip()}")
        (home / "draft").rename(home / "data")
    server = [str(initdb.with_name("postgres")), "-D", str(home / "data"), "-k", ""]
    address = ["-h", "127.0.0.1", "-p", port]
    probe = [str(initdb.with_name("pg_isready")), "-q", "-U", "prefect", "-d", "postgres", *address]
    return Service(
        "postgres", server + address, lambda: not subprocess.call(probe), port, account=account
    )


def minio(state: Path, values: Mapping[str, str]) -> Service:
    program("mc", "minio-client")
    (home := state / "minio").mkdir(0o700, exist_ok=True)
    address = f"127.0.0.1:{values['S3_PORT']}"
    user, secret = access.keys(values, "admin").values()
    server = [str(program("minio", "minio-server")), "server", str(home / "data")]
    return Service(
        "minio",
        [*server, "--address", address, "--certs-dir", str(home / "certs")],
        partial(answers, f"http://{address}/minio/health/cluster"),
        values["S3_PORT"],
        {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": secret},
    )


def prefect(state: Path, values: Mapping[str, str]) -> Service:
    (state / "prefect").mkdir(0o700, exist_ok=True)
    client, port = access.variables(values, "worker"), values["PREFECT_PORT"]
    database = f"prefect:{access.password(values, 'postgres')}@127.0.0.1:{values['POSTGRES_PORT']}"
    return Service(
        "prefect",
        [*_PREFECT, "server", "start", "--host=127.0.0.1", f"--port={port}"],
        partial(answers, f"{client['PREFECT_API_URL']}/health"),
        port,
        {
            "PREFECT_API_URL": client["PREFECT_API_URL"],
            "PREFECT_SERVER_API_AUTH_STRING": client["PREFECT_API_AUTH_STRING"],
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{database}/postgres",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(state / "prefect" / "ui"),
        },
    )


def worker(state: Path, values: Mapping[str, str], role: str) -> Service:
    env = access.variables(values, role)
    env["PINFOLD_PROJECT"] = os.environ.get("PINFOLD_PROJECT") or str(Path.cwd())

    def heard_from() -> bool:
        url = f"{env['PREFECT_API_URL']}/work_pools/{POOLS[role]}/workers/filter"
        login = ("pinfold", access.password(values, "prefect"))
        with suppress(httpx.HTTPError):
            found = _HTTP.post(url, auth=login).raise_for_status()
            beats = filter(None, (each["last_heartbeat_time"] for each in found.json()))
            began = (state / f"{role}.pid").stat().st_mtime
            return any(datetime.fromisoformat(each).timestamp() > began for each in beats)
        return False

    options = [f"--pool={POOLS[role]}", "--type=process", "--install-policy=never"]
    return Service(role, [*_PREFECT, "worker", "start", *options], heard_from, env=env)


def up(state: Path, ports: Mapping[str, str]) -> None:
    """Start what is not running. Where that fails, stop again what this call started."""
    if any(running(state, name) for name in NAMES) and ports.items() - access.load(state).items():
        sys.exit("error: the stack is up on other ports; take it down first")
    values = access.configure(state, ports)

    def ready_or_dead(service: Service) -> bool:
        return not running(state, service.name) or service.ready()

    def bring_up(services: list[Service]) -> None:
        for each in services:
            if not running(state, each.name):
                undoing.callback(stop, state, each.name)
                start(state, each)
        for each in services:
            in_time = wait(partial(ready_or_dead, each), _START_SECONDS)
            if not (in_time and running(state, each.name)):
                sys.exit(f"error: {each.name} did not start; see {state / each.name}.log")
            print(f"{each.name} is up" + (f" at 127.0.0.1:{each.port}" if each.port else ""))

    with ExitStack() as undoing:
        bring_up([postgres(state, values), minio(state, values)])
        access.provision(f"http://127.0.0.1:{values['S3_PORT']}", access.STORE, values)
        bring_up([prefect(state, values)])
        bring_up([worker(state, values, role) for role in POOLS])
        undoing.pop_all()
    access.say_exports(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("up", help="start whatever is not running")
    stopping = commands.add_parser("down", help="stop it all, and keep the data")
    access.add_ports(starting, list(access.PORTS))
    for each in starting, stopping:
        default = Path(__file__).resolve().parents[1] / ".pinfold" / "stack"
        each.add_argument("--state", type=Path, default=default, help="default: %(default)s")
    given = parser.parse_args()
    state = given.state.resolve()
    if given.command == "down" and not state.exists():
        return
    state.mkdir(parents=True, exist_ok=True)
    if not (state / ".env").exists() and any(each.name != "lock" for each in state.iterdir()):
        sys.exit(f"error: {state} holds other files; give --state a folder of its own")
    with filelock.FileLock(state / "lock"):
        if given.command == "up":
            # Postgres's own account must be able to pass through.
            state.chmod(0o711)
            up(state, access.chosen_ports(given))
        else:
            for name in reversed(NAMES):
                stop(state, name)


if __name__ == "__main__":
    main()
