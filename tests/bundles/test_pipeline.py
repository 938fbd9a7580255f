"""The triage template with stock DVC and a bucket: one project, since building it takes seconds."""

import hashlib
import json

import pytest

from harness import services
from harness.building import build, edit_unseen
from harness.endpoint import Endpoint
from harness.projects import Project
from harness.triage import answer
from pinfold import retrieval
from pinfold.bundles import transfer
from pinfold.store.objects import bundle_keys

KEPT = "artifacts/prompts/tone.md"


@pytest.fixture
def model():
    with Endpoint() as endpoint:
        endpoint.script = answer
        yield endpoint


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.slow
def test_triage_is_reproduced_pushed_pulled_and_outlives_dvc_gc(bucket, model, tmp_path):
    remote = "--remote", bucket.url, "--endpoint-url", bucket.endpoint_url
    project = Project.init(tmp_path / "triage", *remote)
    project.point_at(model)
    project.git("rm", "-q", "--cached", KEPT)
    project.git("commit", "-qm", "Leave a prompt to DVC")
    project.dvc("add", KEPT)
    project.commit()

    # Plain `dvc repro` runs it all, and a second does nothing.
    project.dvc("repro")
    assert [line["status"] for line in project.lines("build/results.jsonl")] == ["accepted"] * 6
    assert "up to date" in project.dvc("repro").stdout
    assert len(model.requests) == 12
    metrics = project.dvc("metrics", "diff", "--json").json["build/metrics.json"]
    assert (metrics["accepted"]["new"], metrics["pass_rate"]["new"]) == (6, 1)
    reproduced = project.json("show", "latest")
    assert not reproduced["dirty"]

    # Every artifact of a run is in the remote and in the store, under its MD5.
    commit = project.commit()
    first = project.json("run")
    assert (first["bundle_id"], first["commit"]) == (reproduced["bundle_id"], commit)
    assert not first["dirty"]
    artifacts = project.json("show", first["run_id"])["artifacts"]
    assert {"prompt", "policy", "model", "index"} <= {each["kind"] for each in artifacts}
    for each in artifacts:
        key = f"files/md5/{each['md5'][:2]}/{each['md5'][2:]}"
        assert bucket.get(key) == bucket.get(f"pinfold/{key}")
        assert hashlib.sha256(bucket.get(key)).hexdigest() == each["sha256"]

    # A second clone fetches them with stock DVC, and builds the same id.
    clone = project.clone(tmp_path / "clone")
    assert not (clone.root / KEPT).exists()
    clone.dvc("pull")
    for each in artifacts:
        assert hashlib.md5((clone.root / each["path"]).read_bytes()).hexdigest() == each["md5"]
    assert build(clone).id == first["bundle_id"]

    # Edits that DVC cannot see still reach the next run.
    edit_unseen(project, "artifacts/prompts/classify.md", "You sort", "You sift")
    edit_unseen(project, "data/examples.csv", "due on Tuesday", "due on Tuesdax")
    model.requests.clear()
    second = project.json("run", "--dry-run")
    assert second["dirty"]
    assert model.requests[0].system.startswith("You sift")
    edited = transfer.materialise(project.store, second["bundle_id"], tmp_path / "second")
    documents = retrieval.Index(edited.root / "build/indexes/examples.zip").documents()
    assert "Tuesdax" in json.dumps(list(documents))

    # `dvc gc` takes the first version from the remote, and the store still has all of it.
    [prompt] = [each for each in artifacts if each["path"] == "artifacts/prompts/classify.md"]
    project.dvc("gc", "--workspace", "--cloud", "--force")
    key = f"files/md5/{prompt['md5'][:2]}/{prompt['md5'][2:]}"
    left = bucket.keys()
    assert key not in left
    manifest = project.store.manifest(first["bundle_id"])
    assert {f"pinfold/{key}" for key in bundle_keys(manifest)} <= set(left)


def test_an_unreachable_bucket_is_one_message_and_costs_no_call(project, endpoint):
    closed = f"http://127.0.0.1:{services.free_port()}"
    project.use(services.Bucket("team", closed, None))
    assert project.pinfold("run", status=4).error == (
        f"cannot reach s3://team/pinfold at {closed}: Could not connect to the endpoint URL: "
        f'"{closed}/team/pinfold/store.json"; '
        "check the network and the endpoint of the DVC remote"
    )
    assert not endpoint.requests
