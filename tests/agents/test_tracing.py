"""Spans say what ran and for which run, and never what was said."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from harness import building
from harness.bench import GOOD
from harness.endpoint import Fail, Say
from harness.projects import REPOSITORY
from pinfold.agents import tracing

PAGE = (REPOSITORY / "docs/tracing.md").read_text()
EXAMPLES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
EXPORTER = "opentelemetry.exporter.otlp.proto.http.trace_exporter"


def script(request):
    if "dreadful" in request.text:
        return Fail(400, message="private complaint")
    return GOOD if request.results else Say(calls=[("echo", {"word": "private argument"})])


def spans_in(path):
    spans = map(json.loads, path.read_text().splitlines())
    return [each for each in spans if "gen_ai.operation.name" in each["attributes"]]


def test_a_run_is_traced_without_content_and_its_replay_not_at_all(project, endpoint, tmp_path):
    for path, text in EXAMPLES.items():
        project.write(path, text)
    building.add_index(project)
    project.write("tasks/tools.py", "def echo(word: str) -> str:\n    return word\n")
    project.append("artifacts/agents/classify.yaml", "tools: [tasks.tools:echo]\n")
    project.write("artifacts/policies/classify.yaml", "tools: [echo]\nmax_not_accepted: 1\n")
    project.items(["private and lovely", "private and dreadful"])
    building.build(project)
    endpoint.script = script
    run = project.freeze().json("run", env={"SPANS": tmp_path / "run"})

    spans = spans_in(tmp_path / "run")
    assert "private" not in json.dumps(spans)
    ids = {(s["attributes"]["pinfold.run.id"], s["attributes"]["pinfold.bundle.id"]) for s in spans}
    assert ids == {(run["run_id"], run["bundle_id"])}
    *calls, agent = [each for each in spans if each["attributes"]["pinfold.item.id"] == "1"]
    names = ["retrieval examples", "chat scripted", "execute_tool echo", "chat scripted"]
    assert ([each["name"] for each in calls], agent["name"]) == (names, "invoke_agent classify")
    assert {each["parent_id"] for each in calls} == {agent["context"]["span_id"]}
    chat = calls[1]["attributes"]
    assert chat["gen_ai.response.model"] == "scripted-2026-01-01"
    assert (chat["gen_ai.usage.input_tokens"], chat["gen_ai.usage.output_tokens"]) == (100, 10)
    failed = [each["name"] for each in spans if each["status"]["status_code"] == "ERROR"]
    assert failed == ["chat scripted", "invoke_agent classify"]
    assert all(f"`{name}`" in PAGE for each in spans for name in each["attributes"])

    project.pinfold("replay", "latest", env={"SPANS": tmp_path / "replay"})
    assert spans_in(tmp_path / "replay") == []


@pytest.fixture
def otlp(monkeypatch, endpoint):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.url)
    yield
    tracing._exporting.cache_clear()


def test_there_is_no_tracer_unless_one_is_asked_for(monkeypatch):
    for name in "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT":
        monkeypatch.delenv(name, raising=False)
    assert tracing.provider() is None


def test_an_otlp_endpoint_alone_turns_tracing_on(otlp, monkeypatch):
    sent = InMemorySpanExporter()
    monkeypatch.setitem(sys.modules, EXPORTER, SimpleNamespace(OTLPSpanExporter=lambda: sent))
    provider = tracing.provider()
    provider.get_tracer("test").start_span("one").end()
    provider.shutdown()
    assert [each.name for each in sent.get_finished_spans()] == ["one"]


def test_an_otlp_endpoint_without_its_exporter_says_what_to_install(otlp, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, EXPORTER, None)
    assert tracing.provider() is None
    assert "opentelemetry-exporter-otlp-proto-http" in capfd.readouterr().err
