import random
import shutil
from collections import Counter

import pytest

from harness import busy, packages
from harness.endpoint import Endpoint, Fail
from harness.projects import REPOSITORY

NAMED = ["parallel", "repeat repeat repeat", "raise", "refuse", "hang", "wrong wrong", "cut"]
NOTHING_LIVE = {"TOOLS_ARE_DOWN": "1", "BUSY_KEY": None}


@pytest.fixture(scope="module")
def recorded(built_minimal, tmp_path_factory):
    """One streamed run of the named cases and 120 generated ones. Its endpoint is then stopped."""
    project = built_minimal.copy(tmp_path_factory.mktemp("recorded") / "project")
    generator = random.Random(3)
    moves = ["parallel", "repeat"] * 3 + [move for move in busy.MOVES if move != "hang"]
    generated = [
        " ".join([*generator.choices(moves, k=generator.randrange(7)), "."]) for _ in range(120)
    ]
    with Endpoint() as endpoint:
        endpoint.script = busy.script
        busy.make(project, endpoint, stream=True, api_key_env="BUSY_KEY")
        project.items([*NAMED, *generated])
        project.run = project.json("run", "--out", "live.jsonl", env={"BUSY_KEY": "k" * 20})
        assert all(request.body["stream"] for request in endpoint.requests)
    return project


def test_the_recorded_run_has_every_kind_of_ending(recorded):
    lines = recorded.lines("live.jsonl")
    assert [line["status"] for line in lines[:7]] == [
        *("accepted", "accepted", "errored", "errored", "errored", "rejected", "accepted")
    ]
    assert "the limit of 4 seconds ran out" in lines[4]["error"]
    assert min(Counter(line["status"] for line in lines[7:]).values()) >= 10


@pytest.mark.cold
@pytest.mark.parametrize("concurrency", [1, 32])
def test_any_conversation_replays_to_the_same_bytes_with_nothing_live(recorded, concurrency):
    out = f"replayed-{concurrency}.jsonl"
    options = ["--out", out, "--concurrency", concurrency]
    report = recorded.json("replay", recorded.run["run_id"][:6], *options, env=NOTHING_LIVE)

    assert (report["identical"], report["live_calls"], report["divergence"]) == (True, 0, None)
    assert (recorded.root / out).read_bytes() == (recorded.root / "live.jsonl").read_bytes()


def test_a_replay_needs_no_project_and_writes_nothing(recorded, tmp_path):
    store = recorded.root / ".pinfold/store"
    before = sorted(store.rglob("*"))
    elsewhere = type(recorded)(tmp_path)
    env = {"PINFOLD_STORE": store, "PINFOLD_CACHE": tmp_path / "cache"}

    elsewhere.pinfold("replay", "latest", "--out", "again.jsonl", env=env | NOTHING_LIVE)

    assert elsewhere.read("again.jsonl") == recorded.read("live.jsonl")
    assert sorted(store.rglob("*")) == before


IMPURE = """
import os
import sys

import pinfold


def hook(flow, flow_run, state):
    print("paged someone", file=sys.stderr)


@pinfold.flow(on_completion=[hook])
def classify(items):
    mood = os.environ.get("MOOD")
    if mood != "skips the clock":
        pinfold.now()
    if mood == "draws":
        pinfold.random()
    if mood == "raises":
        raise KeyError("surprise")

    def text(item):
        return item["text"].upper() if mood == "shouts" and item.id in "34" else item["text"]

    return pinfold.agent("classify").map(
        items.with_field("text", text), where=lambda item: mood != "skips an item" or item.id != "2"
    )
"""


def test_a_replay_that_strays_says_where_and_how_and_never_goes_live(project, endpoint):
    project.write("flows/classify.py", IMPURE)
    project.edit(
        "tasks/schemas.py",
        '"neutral"]',
        '"neutral"]\n    if __import__("os").environ.get("MOOD") == "is strict":\n        why: str',
    )
    assert "paged someone" in project.freeze().pinfold("run").stderr
    endpoint.reset()

    def strays(mood):
        report = project.json("replay", "latest", "--out", "no.jsonl", env={"MOOD": mood}, status=1)
        assert report["identical"] is False
        return report["divergence"]

    shouting = strays("shouts")
    assert (shouting["item"], shouting["step"]) == ("3", "text")
    assert '+ "output": "THE PARCEL ARRIVED ON TUESDAY."' in shouting["difference"]
    assert strays("is strict")["reason"] == 'the model call "default" is not in the recording'
    assert strays("skips the clock")["reason"] == "the recorded now call was never asked for"
    assert strays("draws")["reason"] == "the random call is not in the recording"
    assert strays("skips an item")["item"] == "2"
    assert "flows/classify.py:19: KeyError" in strays("raises")["difference"]
    assert endpoint.requests == []
    assert not (project.root / "no.jsonl").exists()
    assert "paged someone" not in project.pinfold("replay", "latest").stderr


@pytest.mark.cold
def test_a_flow_that_depends_on_the_hash_seed_diverges(project):
    shuffled = 'items.with_field("text", lambda _: "".join(set("abcdefghijklmnop")))'
    project.edit("flows/classify.py", ".map(items)", f".map({shuffled})")
    project.freeze().pinfold("run")
    assert project.json("replay", "latest", status=1)["divergence"]["step"] == "text"


def test_the_note_on_the_environment_names_only_packages_that_the_run_had(project, tmp_path):
    without = project.json("run")["run_id"]
    stamper = {"PYTHONPATH": packages.install(tmp_path, "1.0")}
    project.pinfold("run", env=stamper)

    replay = project.pinfold("replay", without, "--json", env=stamper)
    assert (replay.json["environment_changes"], "differs" in replay.stderr) == ([], False)
    changes = project.json("replay", "latest")["environment_changes"]
    assert changes == ["stamper was 1.0 and is absent"]


def test_a_run_replays_with_its_old_code_and_a_failed_flow_fails_alike(project, endpoint):
    first = project.json("run", "--out", "first.jsonl")
    project.edit(
        "flows/classify.py",
        "    return ",
        "    pinfold.agent('classify').map(items)\n    1 / 0\n    return ",
    )
    failed = project.freeze().json("run", status=1)
    assert failed["reason"] == "flows/classify.py:8: ZeroDivisionError: division by zero"
    shutil.rmtree(project.root / "flows")
    endpoint.script = lambda request: Fail(500)

    project.pinfold("replay", first["run_id"], "--out", "again.jsonl")
    assert project.read("again.jsonl") == project.read("first.jsonl")
    assert "It failed as the run did" in project.pinfold("replay", failed["run_id"]).stdout


def test_a_rerun_is_live_on_the_old_bundle_and_says_how_far_it_agrees(project, endpoint):
    first = project.json("run")
    project.write("artifacts/prompts/classify.md", "Another prompt")
    project.items(["another input"])
    endpoint.reset()
    endpoint.script = lambda request: {"label": "negative" if "zip" in request.text else "positive"}

    again = project.json("rerun", first["run_id"])

    assert (again["bundle_id"], again["parent"]) == (first["bundle_id"], first["run_id"])
    assert (again["live_calls"], again["actions"]) == (5, False)
    assert (again["agreement"]["compared"], again["agreement"]["same"]) == (5, 4)
    assert again["agreement"]["changed"][0]["after"]["output"] == {"label": "negative"}
    assert all(request.system.startswith("You label") for request in endpoint.requests)


@pytest.mark.slow
def test_a_run_that_needed_an_older_package_replays_in_its_recorded_environment(project, tmp_path):
    old, new = packages.install(tmp_path, "1.0"), packages.install(tmp_path, "2.0")
    (old / "homemade-0.3.dist-info").mkdir()
    (old / "homemade-0.3.dist-info/direct_url.json").write_text(
        '{"url": "file:///home/someone/homemade", "dir_info": {"editable": true}}'
    )
    project.edit(
        "flows/classify.py",
        '    return pinfold.agent("classify").map(items)',
        "    import stamper\n\n"
        '    items = items.with_field("text", lambda _: stamper.STAMP)\n'
        '    return pinfold.agent("classify").map(items)',
    )
    project.freeze().pinfold("run", "--out", "live.jsonl", env={"PYTHONPATH": old})
    # Every other package is in uv's cache, from the install that these tests run in.
    today = {"PYTHONPATH": new, "UV_OFFLINE": "1", "UV_FIND_LINKS": tmp_path / "wheels"}

    here = project.pinfold("replay", "latest", env=today, status=1)
    assert "stamper was 1.0 and is 2.0" in here.stderr
    assert "--env recorded" in here.stdout

    options = ["--env", "recorded", "--out", "again.jsonl", "--json"]
    rebuilt = project.pinfold("replay", "latest", *options, env=today)
    assert rebuilt.json["identical"]
    assert "another build" not in rebuilt.stderr
    assert project.read("again.jsonl") == project.read("live.jsonl")
    assert "homemade 0.3 was an editable install of /home/someone/homemade" in rebuilt.stderr


THREADS = """
import os
from concurrent.futures import ThreadPoolExecutor

import prefect

import pinfold


@prefect.task(cache_policy=None)
def total(numbers, names):
    pinfold.now()
    return sum(numbers)


@pinfold.flow
def classify(items):
    assert total((n for n in range(4)), {"a", "b", "c"}) == 6
    if os.environ.get("STRAY"):
        ThreadPoolExecutor().submit(pinfold.random).result()
    return pinfold.agent("classify").map(items, where=lambda item: pinfold.random() < 2)
"""


def test_a_call_from_a_stray_thread_is_refused_and_where_is_asked_once(project):
    project.write("flows/classify.py", THREADS)
    run = project.freeze().json("run")
    calls = project.json("show", run["run_id"], "--item", "")["item"]["steps"][0]["calls"]
    assert Counter(call["kind"] for call in calls) == {"now": 1, "random": 5}

    assert "not part of the run" in project.json("run", env={"STRAY": "1"}, status=2)["reason"]


@pytest.mark.slow
def test_a_run_on_the_real_local_model_replays_without_it(project, tmp_path):
    project.write(
        "artifacts/models/default.yaml", (REPOSITORY / "artifacts/models/default.yaml").read_text()
    )
    project.freeze().items(["I love it!", "It broke at once. Awful."])
    run = project.json("run", "--out", "live.jsonl")
    assert (run["counts"]["accepted"], run["live_calls"], run["usage"]["cost"]) == (2, 2, 0)
    assert run["steps"][0]["answered_by"] == {"HuggingFaceTB/SmolLM2-360M-Instruct": 2}

    bare = {"HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": "1", "PINFOLD_CACHE": tmp_path / "cache"}
    project.pinfold("replay", "latest", "--out", "again.jsonl", env=bare)

    assert project.read("again.jsonl") == project.read("live.jsonl")
    assert not (tmp_path / "cache/gguf").exists()
