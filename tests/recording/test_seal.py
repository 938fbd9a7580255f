"""A replay refuses the connections of a project's code, and a live run counts them."""

import http.client
import re
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import other_pinfold
from pinfold.artifacts import code
from pinfold.environments import virtualenvs
from pinfold.recording import scope, seal
from pinfold.recording.divergence import Diverged
from pinfold.recording.seal import Seal
from pinfold.recording.tape import Recorder, Tape
from pinfold.secrets import Secrets
from pinfold.store import runs


@pytest.fixture
def server():
    """Answers `ok`, keeps connections alive, and lists the requests that it got."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            server.requests.append(self.path)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


IMPORTS = """\
import asyncio, queue, socket, subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen
import httpx2, openai, pinfold
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch, server):
    """Compiles source as the project's `tasks/a.py`, and gives the place of its line `# here`."""
    monkeypatch.setattr(code, "_root", tmp_path)
    monkeypatch.setattr(seal, "_warned", set())

    def prepare(source, **names):
        source = IMPORTS + textwrap.dedent(source)
        line = source.partition("# here")[0].count("\n") + 1
        names |= {"URL": server.url, "PORT": server.server_port, "__name__": "tasks.a"}
        compiled = compile(source, str(tmp_path / "tasks/a.py"), "exec")
        return lambda: exec(compiled, names), f"tasks/a.py:{line}"

    return prepare


ASYNC = """
    async def idle():
        await asyncio.sleep(0.05)
    async def get():
        async with httpx2.AsyncClient(verify=False) as client:
            await client.get({url})  # here
    async def main():
        await asyncio.gather(idle(), get(), idle())
    asyncio.run(main())
"""
CLIENTS = {
    "urllib": "urlopen(URL).close()  # here",
    "httpx": "httpx2.get(URL, verify=False)  # here",
    "async": ASYNC.format(url="URL"),
    "async-by-name": ASYNC.format(url="URL.replace('127.0.0.1', 'localhost')"),
    "thread": """
        def get():
            urlopen(URL).close()  # here
        (thread := threading.Thread(target=get)).start()
        thread.join()
    """,
    "pool-with-no-line-of-its-own": """
        with ThreadPoolExecutor() as pool:
            pool.submit(urlopen, URL).result().close()  # here
    """,
    "lookup": "socket.gethostbyname('localhost')  # here",
    "datagram": """
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.sendto(b'', ('127.0.0.1', PORT))  # here
    """,
}
STUBBORN = {
    "caught": """
        try:
            urlopen(URL)  # here
        except BaseException:
            pass
    """,
    "sdk-retries": """
        client = openai.OpenAI(base_url=URL, api_key='none', max_retries=10**6)
        client.models.list()  # here
    """,
    "retries-for-ever": """
        while True:
            try:
                urlopen(URL)  # here
            except BaseException:
                time.sleep(1)
    """,
    "waits-for-its-thread": """
        answers = queue.Queue()
        threading.Thread(target=lambda: answers.put(urlopen(URL))).start()  # here
        answers.get()
    """,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CLIENTS | STUBBORN)
def test_a_replay_refuses_and_names_the_line(own_code, server, name):
    run, place = own_code((CLIENTS | STUBBORN)[name])
    with pytest.raises(Diverged, match=f"^{place} "), Seal(replay=True).applied():
        run()
    assert server.requests == []


@pytest.mark.parametrize("name", CLIENTS)
def test_a_live_run_warns_once_for_a_line_and_counts_each_time(own_code, capsys, name):
    run, place = own_code(CLIENTS[name])
    with (live := Seal(replay=False)).applied():
        run()
        run()
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"warning: {place} ")
    assert "@pinfold.tool" in warning
    # A name may have two addresses, and then each is tried.
    right = {"lookup": [1], "datagram": [1], "async-by-name": [2, 4]}.get(name, [2])
    assert live.unrecorded_connections in right


def test_a_request_on_a_connection_that_was_open_already_is_refused(own_code, server):
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
    connection.connect()
    run, place = own_code("connection.request('GET', '/')  # here", connection=connection)
    with pytest.raises(Diverged, match=f"^{place} sends to"), Seal(replay=True).applied():
        run()
    connection.close()
    assert server.requests == []


@pytest.mark.parametrize("name", CLIENTS)
def test_nothing_that_a_recorded_call_does_is_counted(own_code, name):
    run, _ = own_code(CLIENTS[name])
    tape = Tape("step", "1", [], Recorder(lambda call: None, Secrets({})))
    with (live := Seal(replay=False)).applied(), scope.enter(tape=tape):
        tape.call("tool", "get", None, run)
    assert live.unrecorded_connections == 0


def test_a_shared_pool_is_judged_by_who_gave_it_the_work(own_code):
    tape = Tape("step", "1", [], Recorder(lambda call: None, Secrets({})))
    with ThreadPoolExecutor(1) as pool, (live := Seal(replay=False)).applied():
        run, _ = own_code("pool.submit(urlopen, URL).result().close()", pool=pool)
        tape.call("tool", "get", 1, run)
        run()
        tape.call("tool", "get", 2, run)
    assert live.unrecorded_connections == 1


def test_the_store_is_reached_from_a_sealed_flow(own_code, bucket):
    run, _ = own_code("store.backend.create('a', b'1')", store=bucket.store())
    with Seal(replay=True).applied():
        run()
    assert bucket.store().get("a") == b"1"


def test_a_process_is_let_through_with_a_warning(own_code, capsys):
    run, place = own_code("subprocess.run(['true'])  # here")
    with Seal(replay=True).applied():
        run()
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"warning: {place} starts a process")


def test_asking_about_this_machine_is_no_access(own_code):
    run, _ = own_code("socket.getaddrinfo('127.0.0.1', 80); asyncio.run(asyncio.sleep(0))")
    with Seal(replay=True).applied():
        run()


AGENT = """
from openai import OpenAI

import pinfold


def classify(item: dict) -> str:
    model = pinfold.model()
    with OpenAI(base_url=model.base_url, api_key=model.api_key) as client:
        messages = [{"role": "user", "content": pinfold.prompt("classify") + item["text"]}]
        client.chat.completions.create(model=model.name, messages=messages)
    return '{"label": "positive"}'
"""


@pytest.fixture
def bare_sdk(project):
    """A function agent whose SDK lacks `http_client=`."""
    project.write("tasks/own.py", AGENT)
    spec = "function: tasks.own:classify\nsees: [text]\noutput: tasks.schemas:Sentiment\n"
    project.write("artifacts/agents/classify.yaml", spec)
    project.items(["a", "b", "c"])
    return project.freeze()


@pytest.mark.parametrize("runner", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_an_sdk_without_pinfolds_client_is_counted_and_then_refused(bare_sdk, endpoint, runner):
    ran = bare_sdk.pinfold("run", "--task-runner", runner, "--json")
    assert ran.json["unrecorded_connections"] == len(endpoint.requests) == 3
    assert ran.stderr.count("warning: tasks/own.py:10 connects to 127.0.0.1:") == 1
    assert runs.find(bare_sdk.store, "latest").end.unrecorded_connections == 3
    assert "3 unrecorded connections" in bare_sdk.pinfold("show").stdout

    replay = bare_sdk.json("replay", "latest", status=1)

    assert (replay["identical"], replay["divergence"]["step"]) == (False, "classify")
    assert replay["divergence"]["reason"].startswith("tasks/own.py:10 connects to 127.0.0.1:")
    assert len(endpoint.requests) == 3


@pytest.mark.slow
def test_a_fork_counts_an_eval_warns_and_such_a_run_is_not_reused(bare_sdk):
    first = bare_sdk.json("run")
    again = bare_sdk.json("run", "--reuse")
    assert (again["reused"], again["unrecorded_connections"]) == (False, 3)
    factor = re.findall(r"prompt:\S+", bare_sdk.pinfold("factors").stdout)[0]
    fork = bare_sdk.json("fork", first["run_id"], "--without", factor, "--item", "1")
    assert fork["unrecorded_connections"] == 1
    assert bare_sdk.pinfold("eval", status=None).stderr.count("tasks/own.py:10 connects to") == 1


def test_a_run_whose_connection_went_uncounted_is_not_reused_either(bare_sdk):
    first = runs.find(bare_sdk.store, bare_sdk.json("run")["run_id"])
    uncounted = first.end.model_copy(update={"unrecorded_connections": 0})
    bare_sdk.store.backend.delete(f"{first.folder.prefix}end-1.json")
    bare_sdk.store.backend.delete(runs.end_marker(first.plan, 1))
    first.folder.finish(first.plan, uncounted)
    again = bare_sdk.pinfold("run", "--reuse", "--json")
    assert "cannot be replayed offline" in again.stderr
    assert not again.json["reused"]


EVERYWHERE = """
import os
from urllib.request import urlopen

import pinfold


def get(where):
    if where in os.environ["CONNECT_IN"]:
        try:
            urlopen(os.environ["URL"]).close()
        except BaseException:
            pass
    return True


def check(draft):
    return get("check")


get("import")


@pinfold.tool
def recorded():
    return urlopen(os.environ["URL"]).read().decode()


@pinfold.flow(on_completion=[lambda *_, **__: urlopen(os.environ["URL"]).close()])
def classify(items: pinfold.Items) -> pinfold.Results:
    get("flow")
    recorded()
    items = items.with_field("extra", lambda item: get("field"))
    return pinfold.agent("classify").map(items, where=lambda item: get("where"))
"""
PLACES = ["import", "flow", "field", "where", "check"]


@pytest.fixture
def everywhere(project, server):
    project.write("flows/classify.py", EVERYWHERE)
    project.append("artifacts/policies/classify.yaml", 'checks: {own: "flows.classify:check"}\n')
    project.env = {"URL": server.url, "CONNECT_IN": ""}
    project.items(["a"])
    return project.freeze()


@pytest.mark.slow
def test_each_kind_of_project_code_is_sealed(everywhere, server):
    ran = everywhere.json("run", env={"CONNECT_IN": PLACES})
    assert (ran["unrecorded_connections"], len(server.requests)) == (5, 7)
    assert everywhere.json("replay", "latest")["identical"]
    for place in PLACES:
        replay = everywhere.json("replay", "latest", status=1, env={"CONNECT_IN": place})
        assert replay["divergence"]["reason"].startswith("flows/classify.py:10 connects to")
    assert len(server.requests) == 7


@pytest.mark.slow
def test_the_runs_own_unsealed_pinfold_is_sealed_too(everywhere, server, tmp_path):
    """Today's Pinfold diverges before the connection, so only the earlier one comes to it."""
    hook = "recording/connections.py", "sys.addaudithook(hook)", "pass"
    earlier = other_pinfold.edited(tmp_path / "earlier", *hook)
    ran = everywhere.json("run", env=earlier | {"CONNECT_IN": "check"})
    assert (ran["unrecorded_connections"], len(server.requests)) == (0, 3)
    key = "recording/tape.py", "hashes.digest([kind,", "hashes.digest([1, kind,"
    later = other_pinfold.edited(tmp_path / "later", *key)

    for env in {}, later:
        replay = everywhere.json("replay", "latest", status=1, env=env | {"CONNECT_IN": "check"})
        assert replay["divergence"]["reason"].startswith("flows/classify.py:10 connects to")
    assert len(server.requests) == 3


def test_the_recorded_environment_of_a_release_with_no_seal_is_sealed_from_outside(tmp_path):
    (tmp_path / "_frozen").mkdir()
    (tmp_path / "_frozen/manifest.json").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        (tmp_path / "asks.py").write_text(f"import socket\nsocket.create_connection({address})")
        variables = virtualenvs.variables(tmp_path / "venv/bin/python", sealed=True)
        script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import asks"
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert done.returncode == 1
    assert done.stderr.startswith(b"error: asks.py:2 connects to 127.0.0.1:%d outside" % address[1])
