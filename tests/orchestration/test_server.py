import sys
import threading
from pathlib import Path

from prefect.settings import PREFECT_API_URL, temporary_settings

from harness import services
from pinfold.orchestration import server

PROMPT = "artifacts/prompts/classify.md"

# Prefect reads its settings as it is imported, so these runs fork from a process of their own.
EIGHT_RUNS = """
import json
from harness.projects import Project

started = [Project(".").start("run", "--json") for _ in range(8)]
finished = [each.wait() for each in started]
print(json.dumps([(each.json, each.stderr) for each in finished]))
"""


def test_eight_runs_at_once_share_one_build_and_no_later_edit_reaches_them(project, endpoint):
    project.items(["first", "second"])
    project.write(PROMPT, "As it was.")
    all_running = threading.Barrier(8, lambda: project.write(PROMPT, "Edited."), timeout=300)

    def script(request):
        if request.text == "first":
            all_running.wait()
        return {"label": "positive"}

    endpoint.script = script
    started = [project.start("run", "--json", "--concurrency=1") for _ in range(8)]
    finished = [each.wait() for each in started]
    assert len({each.json["run_id"] for each in finished}) == 8
    assert len({each.json["bundle_id"] for each in finished}) == 1
    assert [each.json["counts"]["accepted"] for each in finished] == [2] * 8
    assert sum("Building the bundle" in each.stderr for each in finished) == 1
    assert project.read(PROMPT) == "Edited."
    assert [request.system for request in endpoint.requests] == ["As it was."] * 16


def test_eight_runs_at_once_share_a_temporary_server_that_then_stops(project, tmp_path):
    project.items(["only"])
    home = tmp_path / "prefect"
    env = {"PREFECT_API_URL": None, "PREFECT_HOME": home, "PYTHONPATH": Path(__file__).parents[1]}
    finished = project.start("-c", EIGHT_RUNS, env=env, program=sys.executable).wait().json
    assert [run["status"] for run, _ in finished] == ["succeeded"] * 8
    assert not [said for _, said in finished if "ERROR" in said or "WARNING" in said]
    services.eventually(lambda: not (home / "pinfold/server.lock").read_text())


def test_a_server_that_does_not_answer_is_named_without_its_login():
    place = f"127.0.0.1:{services.free_port()}/api"
    with temporary_settings({PREFECT_API_URL: f"http://me:password@{place}"}):
        assert server.trouble().startswith(f"the Prefect server at http://{place} does not answer")
