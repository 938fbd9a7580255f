"""The policies, as MinIO enforces them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import pinfold
from harness import production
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
BANK = """
import os


class BANK:
    def do(*effect):
        with open(os.environ["BANK"], "a") as file:
            print(*effect, file=file)
"""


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


def provision(bucket, url):
    if not shutil.which("mc"):
        pytest.skip("needs mc on PATH")
    passwords = {f"{role.upper()}_PASSWORD": f"secret-of-{role}" for role in ROLES} | {
        "ADMIN_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "ADMIN_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = [*ACCESS, "provision", bucket.endpoint_url, "--store", url]
    subprocess.run(command, env=os.environ | passwords, check=True)


def test_each_role_writes_and_deletes_only_its_keys(minio_bucket):
    bucket, keys = minio_bucket, OF_RUNS | OF_RELEASES | OF_PEOPLE | OF_GC
    url = f"{bucket.url}/team/pinfold?endpointurl={bucket.endpoint_url}"
    provision(bucket, url)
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


@pytest.mark.slow
def test_a_worker_waits_for_a_decision_that_only_an_approver_can_store(
    project, endpoint, prefect_server, minio_bucket, tmp_path, monkeypatch
):
    from harness import refunds

    store = f"{minio_bucket.url}/store?endpointurl={minio_bucket.endpoint_url}"
    provision(minio_bucket, store)

    def become(role):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{minio_bucket.name}-{role}")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"secret-of-{role}")

    refunds.write_project(project)
    project.edit("flows/refunds.py", 'BANK = sys.modules.get("pinfold_test_bank")', BANK)
    endpoint.script = refunds.answer
    monkeypatch.setenv("PINFOLD_STORE", store)
    monkeypatch.setenv("BANK", str(bank := tmp_path / "bank"))
    become("worker")
    client = pinfold.Client(project.root)
    amounts = {"ann": 20, "bo": 500, "cy": 600}
    rows = [{"id": x, "text": f"{x} wants {n}", "flagged": False} for x, n in amounts.items()]

    run = client.run("refunds", rows, wait=False, batch=False)

    assert (run.status, bank.read_text()) == ("waiting", "pay ann 20.0\n")
    with pytest.raises(pinfold.PinfoldError, match="AccessDenied"):
        client.approve(run.id, "bo")
    become("approver")
    project.pinfold("approve", run.id, "--item=bo", "--set=amount=80")
    pinfold.Client(store).deny(run.id, "cy", reason="a duplicate")
    become("worker")

    assert client.run(resume=run.id).status == "succeeded"
    assert bank.read_text() == "pay ann 20.0\npay bo 80.0\n"
    assert production.event_about("pinfold.approval.requested", run_id=run.id, new=2)
    assert production.event_about("pinfold.approval.decided", run_id=run.id, denied=1)
