"""Who may do what in a store: the S3 policies, the passwords, and MinIO's users.

It needs only the standard library, since it also runs in the store's container.
"""

import argparse
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

STORE = "s3://pinfold/store"

_RUNS = ["store.json", "files/*", "bundles/*", "runs/*", "listings/*", "ledger/*", "claims/*"]
_RUNS += ["deliveries/*", "incremental/*"]
WRITES = {
    "reader": [],
    "worker": [*_RUNS, "experiments/shadows/*"],
    # The watcher acts on a stored diagnosis, so writing one is as good as moving a channel.
    "releaser": [*_RUNS, "evals/*", "experiments/*", "channels/*"],
    # No role that runs a bundle's code may write a decision. Every writer probes `store.json`.
    "approver": ["store.json", "decisions/*"],
}
_RUN_CODE = ("worker", "releaser")
# Objects, inputs and results are left out: a copy or a multipart upload carries no condition.
_ALWAYS_CONDITIONAL = ["*.json", "runs/*/recording/*", "listings/*"]

PORTS = {"POSTGRES_PORT": 5433, "PREFECT_PORT": 4200, "S3_PORT": 9000}
_ACCOUNTS = ["postgres", "prefect", "admin", *WRITES]


def _split(store: str) -> tuple[str, str]:
    if not store.startswith("s3://"):
        sys.exit(f"error: {store} is not an s3:// URL")
    place = store.removeprefix("s3://").partition("?")[0].rstrip("/")
    return place.partition("/")[0], place


def policy(role: str, store: str, *, write_once: bool = False) -> dict[str, Any]:
    bucket, place = _split(store)

    def on(keys: Sequence[str]) -> list[str]:
        return [f"arn:aws:s3:::{place}/{key}" for key in keys]

    def allow(actions: list[str], resources: list[str]) -> dict[str, Any]:
        return {"Effect": "Allow", "Action": actions, "Resource": resources}

    # Without the right to list the bucket, S3 answers 403 for a key that is merely absent.
    statements = [
        allow(["s3:ListBucket"], [f"arn:aws:s3:::{bucket}"]),
        allow(["s3:GetObject"], on(["*"])),
    ]
    if WRITES[role]:
        statements.append(allow(["s3:PutObject", "s3:AbortMultipartUpload"], on(WRITES[role])))
    if role in _RUN_CODE:
        passing = ["claims/*", "runs/*/work/*", "incremental/*"]
        statements.append(allow(["s3:DeleteObject"], on(passing)))
    if WRITES[role] and write_once:
        statements.append(
            {
                "Effect": "Deny",
                "Action": ["s3:PutObject"],
                "Resource": on(_ALWAYS_CONDITIONAL),
                "Condition": {"Null": {"s3:if-none-match": "true"}},
            }
        )
    return {"Version": "2012-10-17", "Statement": statements}


def password(values: Mapping[str, str], account: str) -> str:
    name = f"{account.upper()}_PASSWORD"
    return values.get(name) or sys.exit(f"error: {name} is not set")


def keys(values: Mapping[str, str], role: str, store: str = STORE) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": f"{_split(store)[0]}-{role}",
        "AWS_SECRET_ACCESS_KEY": password(values, role),
    }


def variables(values: Mapping[str, str], role: str) -> dict[str, str]:
    """The environment in which a program on this machine has the role."""
    found = keys(values, role) | {
        "PINFOLD_STORE": f"{STORE}?endpointurl=http://127.0.0.1:{values['S3_PORT']}",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    # Whoever has Prefect's password can have the releaser's pool run a command.
    if role in (*_RUN_CODE, "admin"):
        found["PREFECT_API_URL"] = f"http://127.0.0.1:{values['PREFECT_PORT']}/api"
        found["PREFECT_API_AUTH_STRING"] = f"pinfold:{password(values, 'prefect')}"
    if role in ("releaser", "admin"):
        found |= {f"PINFOLD_WORKER_{name}": each for name, each in keys(values, "worker").items()}
    return found


def write_private(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".env", delete=False) as draft:
        draft.write(text)
    Path(draft.name).replace(path)


def load(folder: Path) -> dict[str, str]:
    lines = (folder / ".env").read_text().splitlines() if (folder / ".env").exists() else []
    return dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))


def configure(folder: Path, ports: Mapping[str, str]) -> dict[str, str]:
    """Write `.env`, keeping the passwords that it has, and a file of exports for each role."""
    values = {f"{account.upper()}_PASSWORD": secrets.token_hex(20) for account in _ACCOUNTS}
    values |= {name: str(port) for name, port in PORTS.items()} | load(folder) | dict(ports)
    write_private(folder / ".env", "".join(f"{name}={each}\n" for name, each in values.items()))
    stale = " ".join(["AWS_PROFILE", "AWS_SESSION_TOKEN", *variables(values, "admin")])
    for role in [*WRITES, "admin"]:
        given = variables(values, role).items()
        exports = "".join(f"export {name}={shlex.quote(each)}\n" for name, each in given)
        write_private(folder / f"{role}.env", f"unset {stale}\n{exports}")
    return values


def say_exports(folder: Path) -> None:
    print("To export a role's variables in this shell:")
    for role in WRITES:
        print(f"  . {shlex.quote(str(folder / f'{role}.env'))}")


def provision(endpoint: str, store: str, values: Mapping[str, str]) -> None:
    """Give MinIO the bucket, and a user and a policy for each role. Safe to repeat."""
    bucket, admin = _split(store)[0], values.get("ADMIN_USER") or f"{_split(store)[0]}-admin"
    alias = endpoint.replace("://", f"://{admin}:{password(values, 'admin')}@")
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"MC_HOST_store": alias, "MC_CONFIG_DIR": scratch, "MC_UPDATE": "off"}

        def mc(*arguments: str, typed: str = "") -> None:
            done = subprocess.run(
                ["mc", *arguments], input=typed, env=env, text=True, capture_output=True
            )
            if done.returncode:
                sys.exit(f"error: mc {' '.join(arguments)}: {done.stderr.strip()}")

        mc("mb", "--ignore-existing", f"store/{bucket}")
        for role in WRITES:
            if role == "approver" and not values.get("APPROVER_PASSWORD"):
                print("APPROVER_PASSWORD is not set, so there is no user for approvers")
                continue
            user, secret = keys(values, role, store).values()
            (file := Path(scratch, "policy.json")).write_text(json.dumps(policy(role, store)))
            mc("admin", "policy", "create", "store", user, str(file))
            mc("admin", "user", "add", "store", typed=f"{user}\n{secret}\n")
            mc("admin", "policy", "attach", "store", user, "--user", user)


def port(text: str) -> int:
    if not 0 < int(text) < 65536:
        raise ValueError(text)
    return int(text)


def add_ports(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    for name in names:
        flag = f"--{name.lower().replace('_', '-')}"
        parser.add_argument(flag, type=port, help=f"as last time, and at first {PORTS[name]}")


def chosen_ports(given: argparse.Namespace) -> dict[str, str]:
    return {name: str(each) for name in PORTS if (each := vars(given).get(name.lower()))}


def main() -> None:
    parser = argparse.ArgumentParser(description="Passwords, S3 policies and MinIO's users.")
    commands = parser.add_subparsers(dest="command", required=True)
    generating = commands.add_parser("passwords", help="generate what Compose needs")
    generating.add_argument("--folder", type=Path, default=Path(__file__).parent)
    add_ports(generating, ["PREFECT_PORT", "S3_PORT"])
    printing = commands.add_parser("policy", help="print a role's S3 policy")
    printing.add_argument("role", choices=WRITES)
    printing.add_argument("--write-once", action="store_true", help="for AWS; MinIO refuses it")
    making = commands.add_parser("provision", help="make the bucket and the users on MinIO")
    making.add_argument("endpoint")
    for each in printing, making:
        each.add_argument("--store", default=STORE, help="default: %(default)s")
    given = parser.parse_args()
    if given.command == "passwords":
        configure(given.folder, chosen_ports(given))
        say_exports(given.folder)
    elif given.command == "policy":
        print(json.dumps(policy(given.role, given.store, write_once=given.write_once), indent=2))
    else:
        provision(given.endpoint, given.store, os.environ)


if __name__ == "__main__":
    main()
