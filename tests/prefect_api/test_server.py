import threading

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from harness import services
from pinfold.prefect_api import server

PROMPT = "artifacts/prompts/classify.md"


@pytest.mark.slow
def test_eight_runs_at_once_share_a_build_and_a_temporary_server(project, endpoint, tmp_path):
    before = project.json("run")["run_id"]
    endpoint.reset()
    project.items(["first", "second"])
    project.write(PROMPT, "As it was.")
    all_running = threading.Barrier(8, lambda: project.write(PROMPT, "Edited."), timeout=300)

    def script(request):
        if request.text == "first":
            all_running.wait()
        return {"label": "positive"}

    endpoint.script = script
    home, down = tmp_path / "prefect", f"http://127.0.0.1:{services.free_port()}/api"
    project.env = {"PREFECT_API_URL": None, "PREFECT_HOME": home}
    started = [project.start("run", "--json", "--concurrency=1") for _ in range(8)]
    # A replay falls back to a temporary server where the configured one is down.
    assert project.json("replay", before, env={"PREFECT_API_URL": down})["identical"]
    finished = [each.wait() for each in started]
    assert len({each.json["run_id"] for each in finished}) == 8
    assert len({each.json["bundle_id"] for each in finished}) == 1
    assert [each.json["counts"]["accepted"] for each in finished] == [2] * 8
    assert sum("Building the bundle" in each.stderr for each in finished) == 1
    assert project.read(PROMPT) == "Edited."
    assert [request.system for request in endpoint.requests] == ["As it was."] * 16
    assert not [each for each in finished if "ERROR" in each.stderr or "WARNING" in each.stderr]
    services.eventually(lambda: not (home / "pinfold/server.lock").read_text())


def test_a_server_that_does_not_answer_is_named_without_its_login():
    place = f"127.0.0.1:{services.free_port()}/api"
    with temporary_settings({PREFECT_API_URL: f"http://me:password@{place}"}):
        assert server.connection_problem().startswith(
            f"the Prefect server at http://{place} does not answer"
        )
