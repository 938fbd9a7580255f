"""A command that is told to stop does so at once, and so does all that it has started."""

import signal
import threading

import psutil
import pytest

from harness.endpoint import Fail
from harness.services import eventually
from pinfold.store import runs


@pytest.fixture
def stall(endpoint):
    """Makes the model answer nothing until the test is over, and gives an event for its asking."""
    asked, over = threading.Event(), threading.Event()

    def begin():
        endpoint.script = lambda request: (asked.set(), over.wait(), {"label": "neutral"})[-1]
        return asked

    yield begin
    over.set()


@pytest.fixture
def cold(tmp_path):
    """Variables with which a command's children are its own, and no warm forks."""
    return {"PINFOLD_TESTS_HOME": tmp_path}


def test_a_diagnosis_does_not_wait_for_its_trials(project, endpoint, stall):
    project.append("artifacts/policies/classify.yaml", "limits: {seconds: 3600}\n")
    project.edit("params.yaml", "concurrency: 8", "timeout: 3600")
    endpoint.script = lambda request: Fail(400)
    project.freeze().pinfold("run", status=4)
    asked = stall()
    command = project.start("diagnose", "latest")
    assert asked.wait(120)

    command.signal(signal.SIGTERM)

    assert command.wait(130).error == "interrupted"


def test_a_build_ends_with_the_command_that_began_it(project, cold, tmp_path):
    pid = tmp_path / "pid"
    tell = f"print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True)"
    project.append("flows/classify.py", f"import os, time\n{tell}\ntime.sleep(600)\n")
    command = project.start("run", env=cold)
    building = psutil.Process(int(eventually(lambda: pid.exists() and pid.read_text())))

    command.signal(signal.SIGTERM)

    command.wait(130)
    eventually(lambda: not building.is_running() or building.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_a_run_called_from_python_is_interrupted_and_not_killed(project, stall, cold):
    source = """if True:
        import signal
        from contextlib import suppress
        from flows.classify import classify
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        with suppress(KeyboardInterrupt):
            classify()"""
    asked, quiet = stall(), {"PREFECT_LOGGING_LEVEL": "CRITICAL"}
    caller = project.start("-B", "-c", source, program="python", env=cold | quiet)
    assert asked.wait(120)

    caller.signal(signal.SIGINT)

    caller.wait()
    assert runs.find(project.store, "latest").status == "interrupted"
