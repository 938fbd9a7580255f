"""The project that a release's fixture is made from, and the model that answers it.

Every stored fixture is resumed and forked against `script`, so only add to what it answers.
"""

import json
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import services
from harness.endpoint import Endpoint, Say
from harness.projects import Project

GOOD_REPLY = {"answer": "It is on its way.", "article": "delivery", "days": 3, "tone": "warm"}
BAD_REPLIES = {
    "schema": GOOD_REPLY | {"days": "soon"},
    "not-json": Say(calls=[("final_result", '{"answer": ')]),
    "rule": GOOD_REPLY | {"days": 30},
    "own-message": GOOD_REPLY | {"answer": "Wait, fool."},
    "unanswerable": GOOD_REPLY | {"days": 0},
    "check": GOOD_REPLY | {"article": "invented"},
    "choices": GOOD_REPLY | {"tone": "icy"},
    "bytes": GOOD_REPLY | {"answer": "Wait. " * 40},
    "tool-rule": Say(calls=[("track", {"ticket": "another"})]),
}
BAD_LABELS = {"label-schema": {"topic": "weather"}, "label-rule": {"topic": "other"}}


def is_for_label(request):
    return request.system.startswith("Label")


def script(request):
    """A ticket's text names a mistake or a tool, and whether it comes `once` or `always`."""
    if is_for_label(request):
        what, _, how_often = request.text.partition(" ")
        wrong = what in BAD_LABELS and (how_often == "always" or len(request.said) == 1)
        return BAD_LABELS[what] if wrong else {"topic": "delivery"}
    ticket, _, text = request.text.partition(": ")
    what, _, how_often = text.partition(" ")
    if "Cite" not in request.system:
        return BAD_REPLIES["check"]
    if request.turn and how_often != "always":
        return GOOD_REPLY
    if what in ("track", "refund"):
        return Say(calls=[(what, {"ticket": ticket})])
    return BAD_REPLIES.get(what, GOOD_REPLY)


def create_project(root):
    project = Project.init(root, "--template", "minimal")
    for path in [*root.glob("*/classify.*"), *root.glob("artifacts/*/classify.*")]:
        path.unlink()
    source, caches = Path(__file__).with_name("project"), shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, root, ignore=caches, dirs_exist_ok=True)
    # The lock says which folder Pinfold was installed from, and a fixture must name none.
    project.write(
        "requirements.lock", re.sub(r"pinfold.*\n", "", project.read("requirements.lock"))
    )
    project.commit("Answer support tickets")
    return project


def write_tickets(project, name, tickets):
    """The relative path of a new input, from texts by id."""
    rows = [json.dumps({"id": ticket, "text": text}) + "\n" for ticket, text in tickets.items()]
    project.write(path := f"var/{name}.jsonl", "".join(rows))
    return path


def variables(store, world_log, endpoint=None):
    """For a command. The pointer's address is fixed, so the endpoint acts as its proxy.

    The pointer says `localhost`, and Prefect is at 127.0.0.1, which needs no proxy.
    """
    proxies = {"http_proxy": endpoint and endpoint.url, "no_proxy": "127.0.0.1", "all_proxy": None}
    proxies |= {name.upper(): value for name, value in proxies.items()}
    return proxies | {"PINFOLD_STORE": store, "WORLD_LOG": world_log}


@contextmanager
def outside_pytest(*, warm):
    """A scratch folder and an endpoint, beside a Prefect server, as conftest.py gives a test."""
    with tempfile.TemporaryDirectory() as folder, Endpoint() as endpoint:
        services.isolate(Path(folder), warm=warm)
        try:
            services.prefect()
            yield Path(folder), endpoint
        finally:
            services.stop_all()
