"""The tools of a real MCP server over stdio: frozen, gated, recorded, and watched for drift."""

import re
from types import SimpleNamespace

import psutil
import pytest

from harness.bench import GOOD, Bench
from harness.endpoint import Endpoint, Say
from harness.projects import REPOSITORY
from pinfold.agents import mcp
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.experiments import factor_discovery, factors
from pinfold.experiments.variants import Variant
from pinfold.gate import guarantees

PAGE = (REPOSITORY / "docs/mcp.md").read_text()
EXAMPLES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
LOGIN = "planted-login-0123456789"
WORDS = [5, "a" * 20, "unheard", "mint"]
WATCHED = """
import os
with open({log!r}, "a") as log:
    print(os.getpid(), file=log)

@server.tool()
def spare() -> None: ...

if os.path.exists({upgraded!r}):
    server.remove_tool("define")
    server.add_tool(define, description="What a word once meant.")

if __name__"""
FRAIL = """
import os
from mcp.server import MCPServer

server = MCPServer("frail")
server.add_tool(lambda: str(sorted(v for k, v in os.environ.items() if "LOGIN" in k)), "logins")
server.add_tool(lambda: os._exit(1), "crash")
server.run()
"""


def script(request):
    word = WORDS[request.turn : request.turn + 1]
    return Say(calls=[("define", {"word": word[0]})]) if word else GOOD


@pytest.fixture(scope="module")
def recorded(built_minimal, tmp_path_factory):
    """The page's example, run once. Its server notes each start, and can change behind DVC."""
    folder = tmp_path_factory.mktemp("mcp")
    project, log, upgraded = built_minimal.copy(folder / "project"), folder / "log", folder / "new"
    for path, text in EXAMPLES.items():
        project.write(path, text)
    watched = WATCHED.format(log=str(log), upgraded=str(upgraded))
    project.edit("tasks/glossary.py", "\nif __name__", watched)
    project.items(["Mint", "Mint too"])
    project.env = {"GLOSSARY_LOGIN": LOGIN}
    with Endpoint() as endpoint:
        endpoint.script = script
        project.point_at(endpoint)
        run = project.freeze().json("run", "--out", "first.jsonl")
        requests, endpoint.requests = endpoint.requests, []
        upgraded.touch()
        drifted = project.pinfold("run", status=2)
    return SimpleNamespace(
        project=project, run=run, requests=requests, drifted=drifted, endpoint=endpoint, log=log
    )


def test_a_call_meets_the_frozen_schema_and_the_rules_before_the_server(recorded):
    last = recorded.requests[-1]
    assert last.tools == ["define", "final_result"]
    misshapen, refused, failed, answered = last.results
    assert 'word must meet the schema\'s "type": string' in misshapen
    assert "size(arguments.word) < 20" in refused
    assert failed.startswith('{"error":')
    assert answered == '{"result":"excellent"}'
    assert [each["output"] for each in recorded.project.lines("first.jsonl")] == [GOOD] * 2


def test_drift_stops_a_run_with_a_diff_before_any_model_call(recorded):
    said = recorded.drifted.error
    assert said.startswith("artifacts/agents/classify.yaml:6: the tools of the MCP server glossary")
    assert '-  "description": "What a slang word means.",' in said
    assert '+  "description": "What a word once meant.",' in said
    assert re.search(r"```sh\n(.*)\n", PAGE)[1] in said
    assert recorded.endpoint.requests == []


def test_a_replay_starts_no_server_and_none_is_left_behind(recorded):
    project, unset = recorded.project, {"GLOSSARY_LOGIN": None}
    project.pinfold("replay", recorded.run["run_id"], "--out", "again.jsonl", env=unset)
    assert project.read("again.jsonl") == project.read("first.jsonl")
    # One for the build, one for the run, and one for the run that drift stopped.
    assert [psutil.pid_exists(int(pid)) for pid in recorded.log.read_text().split()] == [False] * 3


def test_a_served_tool_is_a_factor_and_is_named_in_the_guarantees(recorded, tmp_path):
    bundle = Bundle.open(recorded.project.root / "build/bundle")
    promised = guarantees.describe(bundle.catalog, bundle.root, ["classify"])["classify"]
    assert "The model can ask for no tool but define." in promised
    variant = Variant(bundle)
    factors.find(factor_discovery.discover(bundle, "classify"), "tool:define").perturb(variant)
    assert variant.write(tmp_path).catalog.agents["classify"].mcp["glossary"].tools == []


def test_a_server_gets_only_its_own_variables_and_its_death_errors_the_item(
    tmp_path, endpoint, monkeypatch, request
):
    monkeypatch.setenv("OWN_LOGIN", LOGIN)
    monkeypatch.setenv("OTHER_LOGIN", "not for this server")
    servers = {"frail": {"command": ["python", "-c", FRAIL], "env": ["OWN_LOGIN"]}}
    bench = Bench(tmp_path, endpoint, mcp=servers, policy={"tools": ["logins", "crash"]})
    request.addfinalizer(mcp.stop_all)
    bench.agent.mcp_clients[0].start(bench.agent.mcp_schemas["frail"])
    outcome = bench.ask(Say(calls=[("logins", {})]), Say(calls=[("crash", {})]))
    assert endpoint.requests[-1].results == ["['[OWN_LOGIN]']"]
    assert (outcome.status, outcome.failure.kind) == ("errored", "service")
    assert bench.replay() == [outcome]


@pytest.mark.parametrize(
    ("server", "said"),
    [
        ({"command": ["./absent"]}, "did not start: .*No such file"),
        ({"command": ["python", "-c", "exit('no database')"]}, "did not start: no database"),
        ({"command": ["python"], "env": ["ABSENT_LOGIN"]}, "ABSENT_LOGIN is not set"),
    ],
)
def test_a_server_that_cannot_start_stops_the_build(tmp_path, endpoint, server, said):
    with pytest.raises(UsageError, match=rf"it\.yaml:1: .*{said}"):
        Bench(tmp_path, endpoint, mcp={"broken": server})
