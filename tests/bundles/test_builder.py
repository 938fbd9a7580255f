import hashlib

import pytest

from harness.building import add_index, build, refusal
from pinfold import hashes

KEY = "sk-planted-0123456789abcdef"


def test_any_change_to_what_decides_behaviour_changes_the_id(project):
    add_index(project)
    project.edit("params.yaml", "params: {}", "params: {shop: a}")
    project.append("requirements.lock", "spare==1\n")
    ids = [build(project).id]
    for path, old, new in [
        ("artifacts/prompts/classify.md", "pleased.", "pleased!"),
        ("artifacts/policies/classify.yaml", "repairs: 1", "repairs: 2"),
        ("artifacts/models/default.yaml", "scripted", "scripter"),
        ("artifacts/agents/classify.yaml", "item.text }}", "item.text  }}"),
        ("artifacts/indexes/examples.yaml", "source: ", "source:  "),
        ("data/examples.csv", "lovely", "lively"),
        ("tasks/schemas.py", "\n\n\n", "\n\n"),
        ("flows/classify.py", "each text.", "each text!"),
        ("params.yaml", "shop: a", "shop: b"),
        ("requirements.lock", "spare==1", "spare==2"),
    ]:
        project.edit(path, old, new)
        ids.append(build(project).id)
        assert ids[-1] not in ids[:-1], path


def test_nothing_else_changes_the_id(project):
    before = build(project).id
    project.append("README.md", "More.\n")
    project.edit("params.yaml", "concurrency: 8", "concurrency: 2")
    project.items(["other input"])
    project.write("tasks/__pycache__/schemas.cpython-311.pyc", "stale")
    project.write("artifacts/prompts/.DS_Store", "litter")
    (project.root / "dvc.lock").unlink()
    project.commit()
    assert build(project).id == before


def test_a_clone_elsewhere_builds_the_same_id_whatever_its_line_endings(project, tmp_path):
    add_index(project)
    project.commit()
    clone = project.clone(tmp_path / "other place", "--depth=1", "--config=core.autocrlf=true")
    assert build(clone).id == build(project).id


def test_the_id_is_the_hash_of_a_manifest_that_lists_every_file(project):
    manifest, folder = build(project), project.root / "build/bundle"
    stored = (folder / "_frozen/manifest.json").read_bytes()
    assert manifest.id == hashlib.sha256(stored).hexdigest()
    assert [(file.kind, file.name) for file in manifest.artifacts] == [
        ("output", "classify"),
        ("agent", "classify"),
        ("model", "default"),
        ("policy", "classify"),
        ("prompt", "classify"),
    ]
    on_disk = {path for path in folder.rglob("*") if path.is_file()}
    assert len(on_disk) == len(manifest.files) + 1
    for file in manifest.files:
        assert file.md5 == hashlib.md5((folder / file.path).read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("tasks/.env", "A=1", "tasks/.env would be stored in the bundle; list it in .dvcignore"),
        ("tasks/.aws/credentials", "", "tasks/.aws/credentials would be stored"),
        ("tasks/client.py", f'KEY = "{KEY}"', "tasks/client.py:1 holds the value of ACME"),
        (
            "tasks/big.txt",
            "x\n" * (hashes.CHUNK // 2 - 2) + KEY,
            f"tasks/big.txt:{hashes.CHUNK // 2 - 1} holds",
        ),
        ("data/examples.csv", f"id,text\n1,{KEY}\n", "build/indexes/examples.zip holds the value"),
        (
            "params.yaml",
            f"classify:\n  params: {{key: {KEY}}}\n  run: {{input: data/items.csv}}",
            "params.yaml:2 holds the value of",
        ),
        (
            "tasks/account.json",
            '{"key": "-----BEGIN ' + "PRIVATE KEY-----\\n" + "A" * 64 + '"}',
            "tasks/account.json:1 holds a private key",
        ),
        (
            "tasks/schemas.py",
            "import os, pydantic\nclass Sentiment(pydantic.BaseModel):\n"
            "    label: str = os.environ['ACME_LOGIN']\n",
            "the output schema of classify holds the value of",
        ),
    ],
    ids=["env", "aws", "code", "across-chunks", "index", "param", "private-key", "schema"],
)
def test_a_secret_cannot_enter_a_bundle(project, endpoint, monkeypatch, path, text, message):
    monkeypatch.setenv("ACME_LOGIN", KEY)
    project.point_at(endpoint, api_key_env="ACME_LOGIN")
    add_index(project)
    project.write(path, text)
    said = refusal(project)
    assert said.startswith(message)
    assert KEY not in said
    assert not (project.root / "build/bundle").exists()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("requirements.lock", "a==1\nb @ git+https://me:{}@git.example/b\n"),
        ("uv.lock", '[[package]]\nsource = {{ git = "https://{}@git.example/b" }}\n'),
        ("tasks/db.py", '# The database.\nDSN = "host=db password={}"\n'),
        ("params.yaml", "classify:\n  params: {{db: 'pg://app:{}@db'}}\n  run: {{input: a.csv}}\n"),
    ],
)
def test_a_credential_is_refused_by_its_line_and_a_placeholder_is_not(project, path, text):
    if path == "uv.lock":
        project.edit("dvc.yaml", "- requirements.lock", "- uv.lock")
    project.write(path, text.format("t0ken0123456789abc"))
    said = refusal(project)
    assert said.startswith(f"{path}:2 holds a credential")
    assert "t0ken" not in said
    project.write(path, text.format("${TOKEN}"))
    build(project)


def test_a_secret_file_that_dvc_ignores_stays_out(project):
    before = build(project).id
    project.write("tasks/.env", "A=1")
    project.append(".dvcignore", ".env\n")
    assert build(project).id == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("- classify.params", "- classify", 'list "classify.params"'),
        ("- classify.params", "- other.params", 'params.yaml has no "other.params"'),
        (
            "    params:\n      - classify.params\n",
            "",
            "the params of classify would not be pinned",
        ),
        ("- tasks", "- taks", "depends on taks, which does not exist"),
        ("    outs:\n      - build/bundle\n", "", "no stage has the output build/bundle"),
        ("indexes, data/examples.csv]", "indexes]", "examples.yaml:1: DVC would not notice"),
        ("      - build/indexes\n", "      - data\n", "examples.zip is not in the bundle"),
        ("    metrics:", "    metrix:", "DVC cannot read the pipeline"),
    ],
)
def test_a_pipeline_that_would_not_pin_everything_is_refused(project, old, new, message):
    add_index(project)
    project.edit("params.yaml", "params: {}", "params: {shop: a}")
    project.edit("dvc.yaml", old, new)
    assert message in refusal(project)
