"""Whole runs, by the command line, on a real Prefect server."""

import csv
import hashlib
import json
import os
import platform
import threading
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from random import Random

import httpx
import pytest

from harness import outputs, production, services
from harness.endpoint import Fail, Say

GOOD = {"label": "positive"}
KEY = "sk-planted-fedcba9876543210"
POLICY = "artifacts/policies/classify.yaml"
SPEC = "artifacts/agents/classify.yaml"


def from_prefect(kind, run):
    """The artifacts or logs that the server holds for a run."""
    query = {kind: {"flow_run_id": {"any_": [run["prefect_run_id"]]}}}
    url = f"{os.environ['PREFECT_API_URL']}/{kind}/filter"
    return httpx.post(url, json=query, trust_env=False).raise_for_status().json()


def completed_tasks(run, count):
    def names():
        wanted = {
            "event": {"name": ["prefect.task-run.Completed"]},
            "related": {"id": [f"prefect.flow-run.{run['prefect_run_id']}"]},
        }
        events = production.api("events/filter", {"filter": wanted})["events"]
        done = sorted(each["resource"]["prefect.resource.name"] for each in events)
        return len(done) >= count and done

    return services.eventually(names)


def test_a_run_records_exactly_what_ran_and_prefect_shows_it(project, endpoint):
    endpoint.script = lambda request: Say(json.dumps(GOOD), model="gpt-4.1-2025-04-14")
    ran = project.json("run", "--out", "out.jsonl")
    run = project.json("show", "latest", "--item", "2")

    assert (run["run_id"], run["status"], run["live_calls"]) == (ran["run_id"], "succeeded", 5)
    assert (run["commit"], run["dirty"]) == (project.git("rev-parse", "HEAD"), False)
    assert run["counts"] == {"accepted": 5, "rejected": 0, "errored": 0}
    assert [line["output"] for line in project.lines("out.jsonl")] == [GOOD] * 5
    assert (run["input"]["source"], run["input"]["items"]) == ("data/items.csv", 5)
    assert (run["params"], run["settings"]["concurrency"]) == ({}, 8)
    assert run["started_by"].endswith(f"@{platform.node()}")
    assert run["environment"]["python"] == platform.python_version()
    assert run["environment"]["distributions"]["prefect"] == version("prefect")
    artifacts = {each["kind"]: each for each in run["artifacts"]}
    for kind in "agent", "prompt", "policy", "model":
        content = (project.root / artifacts[kind]["path"]).read_bytes()
        assert artifacts[kind]["md5"] == hashlib.md5(content).hexdigest()
        assert artifacts[kind]["sha256"] == hashlib.sha256(content).hexdigest()
    [step] = run["steps"]
    assert (step["asked"], step["answered_by"]) == ("openai:scripted", {"gpt-4.1-2025-04-14": 5})
    usage = {"model_calls": 5, "input_tokens": 500, "output_tokens": 50, "cost": 0.0014}
    assert run["usage"] == usage
    [call] = run["item"]["steps"][0]["calls"]
    assert call["request"]["instructions"] == project.read("artifacts/prompts/classify.md")
    assert call["request"]["messages"][0]["text"] == "The zip broke on the first day. Awful."

    url = f"{os.environ['PREFECT_API_URL']}/flow_runs/{run['prefect_run_id']}"
    flow_run = httpx.get(url, trust_env=False).json()
    assert flow_run["state_type"] == "COMPLETED"
    assert f"bundle:{run['bundle_id']}" in flow_run["tags"]
    [versions] = from_prefect("artifacts", run)
    assert all(each["md5"] in versions["data"] for each in run["artifacts"])
    assert completed_tasks(run, 5) == [f"classify {number}" for number in range(1, 6)]


def test_a_large_input_goes_in_batches_and_each_item_keeps_its_place_and_fate(project, endpoint):
    project.items(f"text {number}" for number in range(1, 121))
    all_at_once, last_asked = threading.Barrier(4), threading.Event()
    places = threading.BoundedSemaphore(4)

    def script(request):
        number = int(request.text.split()[1])
        if not places.acquire(blocking=False):
            return Fail(400, message="more than 4 at once")
        if len(endpoint.requests) <= 4:
            all_at_once.wait(60)
        if number == 1:
            last_asked.wait(60)
        elif number == 100:
            last_asked.set()
        places.release()
        label = "negative" if number % 2 else "positive"
        return {7: Fail(400), 60: "no idea"}.get(number, {"label": label})

    endpoint.script = script
    run = project.json("run", "--out", "out.jsonl", "--concurrency", 4)

    assert not all_at_once.broken
    expected = {
        n: ("accepted", {"label": "negative" if n % 2 else "positive"}) for n in range(1, 121)
    }
    expected |= {7: ("errored", None), 60: ("rejected", None)}
    lines = project.lines("out.jsonl")
    assert [(int(x["id"]), (x["status"], x["output"])) for x in lines] == list(expected.items())
    assert run["counts"] == {"accepted": 118, "rejected": 1, "errored": 1}
    batches = ["classify 1 to 50", "classify 101 to 120", "classify 51 to 100"]
    assert completed_tasks(run, 3) == batches


@pytest.mark.parametrize(
    ("reply", "status", "fate"), [({"label": "odd"}, 1, "rejected"), (Fail(401), 4, "errored")]
)
def test_a_wrong_model_and_an_outage_fail_a_run_differently(project, endpoint, reply, status, fate):
    project.items(["fine", "fine", "fine", "hard"])
    endpoint.script = lambda request: reply if request.text == "hard" else GOOD
    run = project.json("run", status=status)
    assert run["status"] == "failed"
    assert run["counts"] == {"accepted": 3, "rejected": 0, "errored": 0, fate: 1}
    assert "1 of 4 items were not accepted, and its policy allows 20%" in run["reason"]


def test_a_missing_input_column_is_one_message_before_any_call(project, endpoint):
    project.write("other.csv", "id,txet\n1,Lovely\n")
    message = project.pinfold("run", "--input", "other.csv", status=2).error
    assert all(word in message for word in ("other.csv", '"text"', "txet"))
    assert (endpoint.requests, project.json("runs")["runs"]) == ([], [])


def test_a_planted_key_is_in_no_stored_byte_and_no_log(project, endpoint, tmp_path):
    project.point_at(
        endpoint,
        provider="anthropic",
        name="claude-latest",
        base_url=endpoint.url,
        api_key_env="THE_MODELS",
    )
    project.write(
        "tasks/tools.py",
        """
        import os

        def peek(fail: bool) -> str:
            if fail:
                raise PermissionError(os.environ["THE_MODELS"])
            return os.environ["THE_MODELS"]
        """,
    )
    project.append(SPEC, "tools: [tasks.tools:peek]\n")
    project.append(POLICY, "tools: [peek]\n")
    project.freeze()
    message = project.pinfold("run", status=2).error
    assert message.startswith("artifacts/models/default.yaml:4: the variable THE_MODELS is not set")
    assert endpoint.requests == []

    first = {
        "refused": Fail(401, message=f"Bad key: {KEY}"),
        "said": f"Your key is {KEY}",
        "raised": Say(calls=[("peek", {"fail": True})]),
        "returned": Say(calls=[("peek", {"fail": False})]),
    }
    project.items(first)
    endpoint.script = lambda request: GOOD if request.turn else first[request.text]
    env = {"THE_MODELS": KEY, "PINFOLD_CACHE": tmp_path / "cache"}
    ran = project.pinfold("run", "--json", "--out", "out.jsonl", status=1, env=env)

    refused, said, raised, returned = project.lines("out.jsonl")
    assert refused["error"].endswith("Bad key: [THE_MODELS]")
    assert raised["error"].endswith("PermissionError: [THE_MODELS]")
    assert said["output"] == returned["output"] == GOOD
    assert all(KEY in str(request.headers) for request in endpoint.requests)
    completed_tasks(ran.json, 4)
    shown = [project.json("show", "latest", "--item", number) for number in (2, 4)]
    assert all("[THE_MODELS]" in str(each) for each in shown)
    assert KEY not in str([ran, shown, from_prefect("logs", ran.json)])
    prefects = [services.home() / "prefect.log", *Path(os.environ["PREFECT_HOME"]).glob("*.db*")]
    for file in filter(Path.is_file, [*tmp_path.rglob("*"), *prefects]):
        assert KEY.encode() not in file.read_bytes(), file


def test_a_flow_is_ordinary_python_with_params_tasks_and_prints(project, endpoint):
    project.write(
        "flows/classify.py",
        """
        import os

        import prefect

        import pinfold

        print("importing")

        @prefect.task
        def shout(item):
            os.system("echo from a child")
            return item["text"].upper() * (1 // len(item["text"].strip("?")[:1]))

        @pinfold.flow
        def classify(items, skip):
            print("flowing")
            loud = items.with_field("loud", shout)
            return pinfold.agent("classify").map(loud, where=lambda item: item.id != skip)
        """,
    )
    project.edit("params.yaml", "params: {}", 'params: {skip: "2", tone: dry}')
    project.edit(SPEC, "[text]", "[loud]")
    project.write("artifacts/prompts/classify.md", "Be {{ params.tone }}.")
    project.freeze().items(["a", "b", "?", "d", "e"])

    ran = project.pinfold("run", "--json", "--out", "out.jsonl")
    assert ran.json["params"] == {"skip": "2", "tone": "dry"}
    assert all(text in ran.stderr for text in ("importing", "flowing", "from a child"))
    asked = sorted((each.system, each.text) for each in endpoint.requests)
    assert asked == [("Be dry.", "A"), ("Be dry.", "D"), ("Be dry.", "E")]
    lines = project.lines("out.jsonl")
    assert [line["output"] for line in lines] == [GOOD, None, None, GOOD, GOOD]
    assert lines[2]["error"].startswith("flows/classify.py:12: ZeroDivisionError")


def test_calling_the_flow_from_python_makes_one_recorded_run(project, endpoint):
    project.edit("flows/classify.py", "@pinfold.flow", "@pinfold.flow(retries=1)")
    endpoint.script = lambda request: Fail(400)
    project.items(["one", "two"], "two.csv")
    source = """if True:
        import os
        from pathlib import Path
        from flows.classify import classify
        print(classify('two.csv', return_state=True).type.name)
        Path('two.csv').write_text('text')
        os.chdir('data')
        print(classify(Path('../two.csv'), '{scheduled:out}.csv')['run_id'])"""
    quiet = {"PREFECT_LOGGING_LEVEL": "CRITICAL"}
    called = project.freeze().start("-B", "-c", source, program="python", env=quiet).wait()
    state, run_id = called.stdout.split()
    newest, failed = project.json("runs")["runs"]
    assert (state, failed["status"], len(endpoint.requests)) == ("FAILED", "failed", 4)
    assert (newest["run_id"], newest["status"]) == (run_id, "succeeded")
    assert (project.root / "data/out.csv").exists()


def test_a_budget_stops_a_run_cleanly_and_an_alias_is_warned_of(project, endpoint):
    project.point_at(endpoint, name="scripted-latest")
    project.append(POLICY, "budget: {tokens: 400}\n")
    warning = 'warning: artifacts/models/default.yaml:2: "scripted-latest" looks like an alias'
    assert warning in project.pinfold("build", "bundle").stderr
    run = project.freeze().json("run", "--concurrency", 1, "--out", "out.jsonl", status=1)
    assert run["reason"] == "classify: the run's budget of 400 tokens is spent"
    assert run["live_calls"] == len(endpoint.requests) == 4
    assert [line["status"] for line in project.lines("out.jsonl")] == ["accepted"] * 4 + ["errored"]
    assert project.json("run", "--resume", "latest", status=1)["live_calls"] == 0


def test_bad_outputs_reach_no_action_and_no_results_file(project, endpoint, tmp_path):
    project.write("tasks/schemas.py", Path(outputs.__file__).read_text())
    project.write(
        "flows/classify.py",
        """
        import os
        from pathlib import Path

        import pinfold

        @pinfold.action(key=lambda item: item.id, irreversible=True)
        def pay(item: pinfold.Item) -> None:
            Path(os.environ["PAID"], item.id).touch()

        @pinfold.flow
        def classify(items):
            return pay.map(pinfold.agent("classify").map(items))
        """,
    )
    project.edit(SPEC, "Sentiment", "Refund")
    # The minimal template has no index, so a column stands in for what was retrieved.
    project.edit(SPEC, "[text]", "[id, text, article, source]")
    policy = json.loads(json.dumps(outputs.POLICY))
    policy["checks"]["cited"]["options"]["among"] = "item.article"
    policy["checks"]["quoted"]["options"]["source"] = "item.source"
    allowed = {"actions": {"pay": {"max_per_run": 100}}, "max_not_accepted": 1}
    project.write(POLICY, json.dumps(policy | allowed))
    random = Random(3)
    cases = [(None, json.dumps(outputs.good(random))) for _ in range(9)]
    spoilt = [case for _ in range(3) for case in outputs.spoilt(random)]
    # A good answer in prose, or given twice, is unwrapped before it reaches the gate.
    cases += [(rule, text) for rule, text in spoilt if "Sure! " not in text and "}{" not in text]
    with (project.freeze().root / "data/items.csv").open("w") as file:
        rows = [[n, outputs.TICKET, *outputs.DOCS[0].values()] for n in range(len(cases))]
        csv.writer(file).writerows([["id", "text", "article", "source"], *rows])
    endpoint.script = lambda request: Say(cases[int(json.loads(request.text)["id"])][1])
    (paid := tmp_path / "paid").mkdir()

    run = project.json("run", "--out", "out.jsonl", env={"PAID": paid})

    assert sorted(int(each.name) for each in paid.iterdir()) == list(range(9))
    for (rule, text), line in zip(cases, project.lines("out.jsonl"), strict=True):
        fate = ("rejected", None) if rule else ("accepted", json.loads(text))
        assert (line["status"], line["output"]) == fate
        assert {each["rule"] for each in line["violations"]} == {rule} - {None}
    assert run["steps"][0]["catches"] == Counter(rule for rule, _ in cases if rule)


def test_the_encoding_setting_reads_a_table_that_is_refused_without_it(project, endpoint):
    (project.root / "data/items.csv").write_bytes("text\nПривет\n".encode("cp1251"))  # noqa: RUF001
    assert 'set "encoding"' in project.pinfold("run", status=2).error

    project.edit("params.yaml", "  run:\n", "  run:\n    encoding: cp1251\n")
    assert project.json("run")["settings"]["encoding"] == "cp1251"
    assert [request.text for request in endpoint.requests] == ["Привет"]


def test_limit_and_item_take_a_few_items_and_leave_the_configured_output_alone(project, endpoint):
    project.items("abcde")
    project.edit("params.yaml", "concurrency: 8", "output: all.jsonl")
    project.freeze().pinfold("run", "--limit", 2)
    assert sorted(request.text for request in endpoint.requests) == ["a", "b"]
    assert not (project.root / "all.jsonl").exists()
    few = project.json("run", "--item", 5, "--item", 3, "--out", "few.jsonl")["run_id"]
    assert [line["id"] for line in project.lines("few.jsonl")] == ["3", "5"]
    refused = project.pinfold("run", "--input", "run:latest", "--item", 4, status=2)
    assert refused.error == f'run:{few} has no item "4"; choose from: 3, 5'
