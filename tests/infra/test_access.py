"""The policies, as MinIO enforces them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness.projects import REPOSITORY
from pinfold.errors import ServiceError
from pinfold.store import Address, decisions

ACCESS = [sys.executable, REPOSITORY / "infra" / "access.py"]
ROLES = ("reader", "worker", "releaser", "approver")
OF_RUNS = {
    "store.json",
    "files/md5/ab/cdef",
    "files/sha256/ab/cdef",
    "bundles/a.json",
    "runs/a/start-1.json",
    "runs/a/work/1/queues/a/0.claim",
    "listings/runs/1-a",
    "ledger/route/a/000001.json",
    "claims/a.json",
    "deliveries/a/1.json",
    "incremental/flow/a.json",
}
OF_RELEASES = {
    "channels/flow/production/000001.json",
    "evals/flow/a/1-a.json",
    "experiments/diagnoses/flow/a/1-a.json",
}
OF_PEOPLE = {f"{decisions.run_prefix('a')}b/000001.json"}
OF_GC = {"sweeps/a.json", "erasing/a", "erasures/1-a.json", "rewriting/commit.json"}


def allowed(operation, keys):
    found = set()
    for key in keys:
        try:
            operation(key)
            found.add(key)
        except ServiceError as error:
            if "AccessDenied" not in str(error):
                raise
    return found


def test_each_role_writes_and_deletes_only_its_keys(minio_bucket):
    if not shutil.which("mc"):
        pytest.skip("needs mc on PATH")
    bucket, keys = minio_bucket, OF_RUNS | OF_RELEASES | OF_PEOPLE | OF_GC
    url = f"{bucket.url}/team/pinfold?endpointurl={bucket.endpoint_url}"
    passwords = {f"{role.upper()}_PASSWORD": f"secret-of-{role}" for role in ROLES} | {
        "ADMIN_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "ADMIN_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = [*ACCESS, "provision", bucket.endpoint_url, "--store", url]
    subprocess.run(command, env=os.environ | passwords, check=True)
    bucket.client.put_object(Bucket=bucket.name, Key="team/other", Body=b"")

    def rights(role):
        login = {"access_key_id": f"{bucket.name}-{role}", "secret_access_key": f"secret-of-{role}"}
        inside = Address.parse(url, login).backend()
        outside = Address.parse(url.replace("/pinfold?", "?"), login).backend()
        assert inside.size("absent") is None
        assert not allowed(lambda key: list(outside.read(key)), ["other"])
        assert not allowed(lambda key: outside.create(key, b""), keys)
        return allowed(lambda key: inside.create(key, b""), keys), allowed(inside.delete, keys)

    assert rights("reader") == (set(), set())
    passing = {"claims/a.json", "runs/a/work/1/queues/a/0.claim", "incremental/flow/a.json"}
    assert rights("worker") == (OF_RUNS, passing)
    assert rights("releaser") == (OF_RUNS | OF_RELEASES, passing)
    assert rights("approver") == ({"store.json", *OF_PEOPLE}, set())


def test_write_once_adds_a_denial_and_nothing_else():
    command = [*ACCESS, "policy", "worker", "--store", "s3://bucket/"]
    plain = json.loads(subprocess.check_output(command))["Statement"]
    *same, denial = json.loads(subprocess.check_output([*command, "--write-once"]))["Statement"]
    assert same == plain
    assert denial["Effect"] == "Deny"
    assert "arn:aws:s3:::bucket/*.json" in denial["Resource"]
