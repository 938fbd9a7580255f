import gzip
import json
import re
from urllib.parse import quote

import httpx
import pytest

from harness import services
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Recorder, Tape
from pinfold.records.recording import VERBATIM, Outcome, Refusal, Violation
from pinfold.secrets import Secrets
from pinfold.specs import Pointer
from pinfold.store import runs

KEY = 'pl/ant+ed"0123456789'


@pytest.mark.parametrize(
    "name", ["CRM_API_KEY", "db_password", "HF_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "THE_MODELS"]
)
def test_a_variable_is_secret_by_its_name_or_because_a_pointer_names_it(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    secrets = Secrets.from_env([Pointer(provider="openai", name="any", api_key_env="THE_MODELS")])
    assert secrets.found_in(f"key: {KEY}") == name


def test_ordinary_values_and_stand_ins_are_left_alone(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "customer_number")
    monkeypatch.setenv("VLLM_API_KEY", "none")
    assert Secrets.from_env().scrub("customer_number: none") == "customer_number: none"


def test_a_secret_is_replaced_at_any_depth_and_however_it_is_quoted():
    value = {KEY: [{"json": json.dumps(KEY), "url": f"?k={quote(KEY, safe='')}"}, 1, None]}
    assert Secrets({"K": KEY}).clean(value) == {
        "[K]": [{"json": '"[K]"', "url": "?k=[K]"}, 1, None]
    }


def test_a_secret_that_holds_another_is_replaced_whole():
    assert Secrets({"SHORT": KEY, "LONG": f"{KEY}-tail"}).scrub(f"{KEY}-tail") == "[LONG]"


def test_what_is_cleaned_can_be_stored_as_utf_8():
    assert Secrets({}).clean("half \ud83d").encode() == b"half ?"


def test_a_variable_that_may_be_a_key_is_judged_by_its_value(monkeypatch):
    monkeypatch.setenv("STRIPE_KEY", "sk_live_4eC39HqLyjWDarj")
    monkeypatch.setenv("SORT_KEY", "customer_identifier")

    scrubbed = Secrets.from_env().scrub("sk_live_4eC39HqLyjWDarj by customer_identifier")

    assert scrubbed == "[STRIPE_KEY] by customer_identifier"


@pytest.mark.parametrize("name", ["DB_PASS", "MYSQL_PWD", "SMTP_PASSWD", "GPG_PASSPHRASE"])
def test_a_password_is_known_by_the_short_forms_of_its_name(monkeypatch, name):
    monkeypatch.setenv(name, "hunter2!")
    monkeypatch.setenv("CACHE_BYPASS", "static_files_only")
    assert Secrets.from_env().scrub("hunter2! static_files_only") == f"[{name}] static_files_only"


def test_the_password_in_a_variables_url_is_secret_on_its_own_and_decoded(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://app:s3cret%2Fword@db/x")
    monkeypatch.setenv("QUEUE", "amqp://app:a/b@queue")
    monkeypatch.setenv("CACHE", "redis://app:PASSWORD@cache")
    text = "s3cret/word, amqp://app:a/b@queue, redis://app:PASSWORD@cache: PASSWORD for app, a/b"
    assert Secrets.from_env().scrub(text) == (
        "[DATABASE_URL], amqp://app:[REDACTED]@queue, redis://app:[REDACTED]@cache: "
        "PASSWORD for app, a/b"
    )


def test_keys_that_differ_only_in_a_secret_both_stay():
    cleaned = Secrets({}).clean({"pg://a:hunter2@db": 1, "pg://a:hunter3@db": 2})
    assert list(cleaned.values()) == [1, 2]


@pytest.mark.parametrize("stored", ["hunter2", "[DB_PASSWORD]", "[REDACTED]"])
def test_an_outcome_replays_to_its_bytes_however_much_was_redacted_then(stored):
    def outcome(password, host="db"):
        return Outcome(step="s", item="1", status="accepted", output=f"pg://a:{password}@{host}")

    def replay(now):
        return Tape("s", "1", [], None, outcome(stored)).finish(now, Secrets({}))

    assert replay(outcome("hunter2")) == outcome(stored)
    with pytest.raises(Diverged):
        replay(outcome("hunter2", host="other"))


@pytest.mark.parametrize("code", [VERBATIM, "some_code"])
def test_a_repair_request_that_quotes_a_credential_is_the_same_in_a_replay(code):
    faults = [Violation(rule="r", message="must be pg://a:hunter2@db", code=code)]
    live = Tape("s", "1", [], Recorder(lambda call: None, Secrets({})))
    sent = live.record_refusal("text", faults)
    new = live.finish(Outcome(step="s", item="1", status="accepted"), Secrets({}))
    old = new.model_copy(update={"refusals": [Refusal(text="text", violations=faults)]})

    assert "hunter2" not in new.model_dump_json()
    assert Tape("s", "1", [], None, new).record_refusal("text", faults) == sent
    assert Tape("s", "1", [], None, old).record_refusal("text", faults) == faults


def test_a_tool_whose_result_is_redacted_is_named_once(capsys):
    tape = Tape("s", "1", [], Recorder(lambda call: None, Secrets({})))
    for number in range(2):
        got = tape.call("tool", "sign", number, lambda: "https://a.example/?sig=a1b2c3d4")
    assert got == "https://a.example/?sig=[REDACTED]"
    assert capsys.readouterr().err.count('the tool call "sign" holds a credential') == 1


LEAKY_FLOW = """
import os

import prefect
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export

import pinfold

if path := os.environ.get("SPANS"):
    trace.set_tracer_provider(provider := TracerProvider())
    exporter = export.ConsoleSpanExporter(out=open(path, "a"))
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))


def fail():
    values = [os.environ[name] for name in ("DATABASE_URL", "DB_PASS", "CRM_LOGIN")]
    last = "plant4"
    raise OSError(f"no luck with {values} or host=db password={last}")


def look_up(text: str) -> str:
    fail()


@prefect.task
def own_task():
    prefect.get_run_logger().warning("trying %s", os.environ["DATABASE_URL"])
    fail()


@pinfold.flow
def classify(items: pinfold.Items) -> pinfold.Results:
    if os.environ.get("SPANS"):
        try:
            own_task()
        except OSError:
            pass
    return pinfold.agent("classify").map(items)
"""
PLANTED = {"DATABASE_URL": "postgresql://app:plant1@db/x", "DB_PASS": "plant2-word"}


@pytest.mark.parametrize("runner", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_quoted_password_reaches_no_store_page_terminal_span_or_prefect(
    project, prefect_server, tmp_path, runner
):
    project.write("flows/classify.py", LEAKY_FLOW)
    project.write("artifacts/secrets.yaml", "variables: [CRM_LOGIN]\n")
    lookup = 'lookups: {it: {tool: "flows.classify:look_up", arguments: {text: a}}}\n'
    project.append("artifacts/agents/classify.yaml", lookup)
    project.append("artifacts/policies/classify.yaml", "tools: [look_up]\n")
    project.freeze().items(["one"])
    env = PLANTED | {"CRM_LOGIN": "plant3", "SPANS": tmp_path / "spans"}

    ran = project.pinfold("run", "--task-runner", runner, "--out", "out.jsonl", status=1, env=env)
    project.pinfold("report", "latest", "--out", "page.html")

    run = runs.find(project.store, "latest")
    mine = {"flow_runs": {"id": {"any_": [run.start.prefect_run_id]}}}

    def in_prefect():
        logs = {"logs": {"flow_run_id": mine["flow_runs"]["id"]}}
        asked = {"flow_runs": mine, "logs": logs}
        said = [httpx.post(f"{prefect_server}/{k}/filter", json=v).text for k, v in asked.items()]
        return all("no luck" in each for each in said) and "".join(said)

    segments = (project.root / ".pinfold").rglob("*.gz")
    places = {
        "terminal": ran.stdout + ran.stderr,
        "results": project.read("out.jsonl"),
        "report": project.read("page.html"),
        "recording": "".join(gzip.decompress(each.read_bytes()).decode() for each in segments),
        "spans": env["SPANS"].read_text(),
        "prefect": services.eventually(in_prefect, 60),
    }
    for name, text in places.items():
        assert re.findall(r"plant\d", text) == [], name
        assert "postgresql://app:[REDACTED]@db/x" in text, name
    assert project.json("replay", "latest")["identical"]
