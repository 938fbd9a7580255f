"""Real invocations of every command, each variant by name, and what each wrote with `--json`."""

import json
import os
import secrets
import signal
from dataclasses import dataclass, field

import httpx

from compatibility import support_desk
from compatibility.stored_release import StoredRelease
from harness.projects import Project
from harness.services import eventually

RELEASE = "release-2816551"

CORRECTING_CHECK = """
def loud(draft):
    draft.correct("answer", draft.output["answer"].upper())
"""


@dataclass
class Recorder:
    project: Project
    finished: dict = field(default_factory=dict)

    def __call__(self, variant, *arguments, status=0, env=None):
        """The variant's first word is the command."""
        command = variant.split()[0].rstrip(",")
        done = self.project.pinfold(command, *arguments, "--json", status=status, env=env)
        self.finished[variant] = done
        return done.json


def late_when_brief(request):
    """The second release's prompt makes the model break a rule."""
    if "Be brief." in request.system:
        return support_desk.BAD_REPLIES["rule"]
    return support_desk.script(request)


def formal(request):
    reply = support_desk.script(request)
    return reply | {"tone": "formal"} if reply == support_desk.GOOD_REPLY else reply


def reading_the_store(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    record, runs = Recorder(old), old.runs
    record("runs")
    record("show", runs["first"])
    record("show, of a fork", runs["fork"])
    record("show, of a failed run", runs["raised"])
    record("show, of a crashed run", runs["crashed"])
    record("show --guarantees", runs["first"], "--guarantees")
    record("show --item, with an action", runs["first"], "--item", "A3")
    record("show --item, rejected", runs["first"], "--item", "A13")
    record("show --item, errored", runs["first"], "--item", "A5")
    record("show --item, unfinished", runs["crashed"], "--item", "C6")
    record("show --item, the flow's own", runs["first"], "--item", "")
    record("show, an error", "0000", status=2)
    record("history")
    record("history --at, before any release", "--at", "2000-01-01")
    record("diff, of runs", runs["first"], runs["second"])
    record("diff, of a channel", runs["first"], "production")
    record("report", runs["second"])
    record("replay", runs["second"])
    record("replay, diverged", runs["second"], status=1, env={"EXTRA_WORDS": 1})
    record("checkout", runs["second"], "audit")
    return record.finished


def looking_after_the_store(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    record, runs = Recorder(old), old.runs
    record("verify")
    next(old.store_folder.glob(f"listings/runs/*-{runs['first']}")).unlink()
    record("verify, with a problem", status=1)
    record("verify --repair", "--repair")
    record("undo, a plan", runs["second"], status=2)
    record("undo --yes", runs["second"], "--yes")

    source = support_desk.write_tickets(old, "doubt", {"D1": "action-raises"})
    run = record("run, failed", "--channel", "production", "--input", source, status=1)["run_id"]
    record("show --item, with a failed call", run, "--item", "D1")
    record("undo --yes, with an action in doubt", run, "--yes", status=1)
    record("settle", "archive", "D1", "--not-in-effect")
    everything = ["--keep-days", 0, "--keep-last", 0]
    record("gc, a plan", *everything, status=2)
    record("gc --yes", *everything, "--yes")
    return record.finished


def experimenting(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    record, run = Recorder(old), old.runs["second"]
    sources = ["--factor", "prompt:reply#sources"]
    endpoint.script = formal
    again = record("rerun", run)["run_id"]
    endpoint.script = support_desk.script
    record("diff, of runs with other packages", run, again)
    record("fork", run, "--without", "rule:reply.soon")
    record("shadow", run, "--share", 1, *sources)
    tone = ["--factor", "prompt:reply#tone"]
    record("ablate --run", "--run", run, "--item", "A1", *sources, *tone, "--seed", 1, "--thorough")
    record("factors", "--run", run)
    return record.finished


def rolling_back(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    record, endpoint.script = Recorder(old), late_when_brief
    record("watch, with nothing to do")
    source = support_desk.write_tickets(old, "late", {f"L{n}": "plain" for n in range(8)})
    old.pinfold("run", "--channel", "production", "--input", source, status=1)
    good = old.json("history")["releases"][0]["bundle_id"]
    manifest = old.store_folder / f"bundles/{good}.json"
    aside = manifest.rename(folder / "aside")
    record("watch, that cannot roll back", status=1)
    aside.rename(manifest)
    record("watch, that rolls back", "--undo", "--reprocess")
    record("rollback, refused", status=1)
    record("rollback --to", "--to", 2)
    record("diagnose", old.runs["raised"])
    return record.finished


def working_in_a_project(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    record = Recorder(old)
    record("init", "new", "--template", "minimal")
    old.write("own/.gitignore", "/notes/\n")
    old.write("own/pyproject.toml", "")
    record("init, among other files", "own", "--template", "minimal")
    record.project = project = support_desk.create_project(folder / "project")
    project.env = old.env
    project.write("tasks/checks.py", CORRECTING_CHECK)
    project.edit(
        "artifacts/policies/reply.yaml", "checks:\n", "checks:\n  loud: tasks.checks:loud\n"
    )
    record("build indexes", "indexes")
    project.freeze()
    record("build bundle", "bundle")
    good = record("run", "--at", "2026-03-01T02:00+00:00", "--out", "var/results.jsonl")["run_id"]
    record("show --item, corrected", good, "--item", "K1")
    record("doctor")
    record("eval", "--seed", 1)
    record("promote", "--reason", "it passed")
    record("promote, live already")

    endpoint.script = late_when_brief
    project.edit("artifacts/prompts/reply.md", "Be kind.", "Be brief.")
    project.freeze()
    record("eval --against", "--against", "production", "--seed", 1, status=1)
    record("eval, failed", "--seed", 1, status=1)
    record("promote, refused", status=1)
    record("promote --force", "--force", "--reason", "a test")
    record("bisect", "--good", good, "--bad", ".", "--seed", 1)
    return record.finished


def scheduling(folder, endpoint):
    old = StoredRelease(RELEASE, folder, endpoint)
    project = support_desk.create_project(folder / "project")
    project.env, record, name = old.env, Recorder(project), f"nightly-{secrets.token_hex(4)}"
    deployment = {
        "name": name,
        "entrypoint": "flows/support.py:support",
        "schedules": [{"cron": "0 2 * * *", "timezone": "UTC"}],
        "work_pool": {"name": name},
    }
    pull = [{"pinfold.pull": {}}]
    project.write("prefect.yaml", json.dumps({"pull": pull, "deployments": [deployment]}))
    record("deploy")
    workers = f"{os.environ['PREFECT_API_URL']}/work_pools/{name}/workers/filter"
    serving = project.start("serve", "--json")
    try:
        eventually(lambda: httpx.post(workers, json={}, trust_env=False).json())
    finally:
        serving.signal(signal.SIGTERM)
    record.finished["serve, interrupted"] = serving.wait(130)
    record("backfill", name, "--from", "2020-03-01", "--until", "2020-03-02")
    return record.finished


SCENARIOS = [
    reading_the_store,
    looking_after_the_store,
    experimenting,
    rolling_back,
    working_in_a_project,
    scheduling,
]
