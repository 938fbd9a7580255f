"""Store what this checkout's Pinfold writes, for every later release to open.

    PYTHONPATH=tests .venv/bin/python -m compatibility.make_fixture \\
        tests/fixtures/release-COMMIT

Run it once, on a release's commit. Then write the folder's README.
"""

import getpass
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

from compatibility import support_desk
from compatibility.stored_release import LONG_AGO
from harness import services
from harness.projects import REPOSITORY, Project

FIRST = [
    *("plain", "track once", "refund once", "track always", "function-raises"),
    *("rule once", "schema once", "check once", "tool-rule once", "label-schema once"),
    *(f"{mistake} always" for mistake in [*support_desk.BAD_REPLIES, *support_desk.BAD_LABELS]),
]
BEFORE_THE_CRASH = ["refund once", "rule once", "schema once", "check always", "label-rule once"]
AT_THE_CRASH = "unanswerable once"
AFTER_THE_CRASH = ["plain", "refund once", "not-json once"]

ANONYMOUS = """
import platform, socket, psutil
socket.gethostname = platform.node = lambda: "fixture"
psutil.Process.username = lambda self: "fixture"
platform.platform = lambda: "Linux"
"""


def numbered(prefix, texts):
    return {f"{prefix}{number}": text for number, text in enumerate(texts, 1)}


def install_anonymously(venv):
    """Pinfold with no extras, which knows neither its source folder nor this machine's names."""
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, venv], check=True)
    install = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", venv]
    subprocess.run([*install, "-c", "requirements.lock", "."], cwd=REPOSITORY, check=True)
    [packages] = venv.glob("lib/*/site-packages")
    next(packages.glob("pinfold-*.dist-info/direct_url.json")).unlink()
    (packages / "anonymous.py").write_text(ANONYMOUS)
    (packages / "anonymous.pth").write_text("import anonymous\n")
    return {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def crash(project, endpoint, store):
    """Kill a run while it waits for a repair, once all that came before is in the store."""
    tickets = numbered("C", [*BEFORE_THE_CRASH, AT_THE_CRASH, *AFTER_THE_CRASH])
    waiting, killed = threading.Event(), threading.Event()

    def stalling(request):
        if request.text.endswith(AT_THE_CRASH) and request.turn:
            waiting.set()
            killed.wait()
        return support_desk.script(request)

    def refused_reply_is_stored():
        segments = store.glob(f"runs/{run}/recording/*")
        lines = b"".join(gzip.decompress(each.read_bytes()) for each in segments).splitlines()
        wanted = {"step": "reply", "item": f"C{len(BEFORE_THE_CRASH) + 1}", "kind": "model"}
        return any(wanted.items() <= json.loads(line).items() for line in lines)

    endpoint.script = stalling
    source = support_desk.write_tickets(project, "crashed", tickets)
    process = project.start("run", "--input", source, "--concurrency", 1)
    services.eventually(waiting.is_set)
    run = project.json("runs")["runs"][0]["run_id"]
    services.eventually(refused_reply_is_stored)
    services.kill(process.pid)
    process.wait(status=None)
    killed.set()
    return run


def backdate(store, run):
    """Move a start into the past, so that the run has long been silent by any machine's clock."""

    def reseal(path, **changes):
        record = json.loads(path.read_bytes())["record"] | changes
        text = json.dumps(record, separators=(",", ":"), ensure_ascii=False)
        path.unlink()
        path.write_text(f'{{"sha256":"{sha256(text.encode())}","record":{text}}}\n')

    start = store / f"runs/{run}/start-1.json"
    reseal(start, started_at=f"{LONG_AGO:%Y-%m-%dT%H:%M:%SZ}")
    for marker in list(store.glob(f"listings/**/*-{run}")):
        reseal(marker, sha256=sha256(start.read_bytes()))
        marker.rename(marker.with_name(f"{10**17 - int(LONG_AGO.timestamp()) * 10**6}-{run}"))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def make_runs(project, endpoint, store):
    """Their ids, by name."""

    def run(name, tickets, *options, **how):
        source = support_desk.write_tickets(project, name, tickets)
        return project.json("run", "--input", source, *options, **how)["run_id"]

    endpoint.script = support_desk.script
    project.pinfold("eval", "--seed", 1)
    project.commit("Build")
    project.pinfold("promote", "--reason", "the first release")
    runs = {"first": run("first", numbered("A", FIRST), "--channel", "production")}

    project.edit("artifacts/prompts/reply.md", "Be kind.", "Be brief.")
    project.edit("data/articles.csv", "hours,We open at nine.", "gifts,We wrap gifts.")
    project.edit("data/articles.csv", "a month", "a week")
    project.pinfold("promote", "--force", "--reason", "the second release")
    project.commit("Be brief")
    tickets = {"A1": "plain", "A2": "rule always", "B1": "refund once"}
    premium = {"CUSTOMER_PLAN": "premium"}
    runs["second"] = run("second", tickets, "--channel", "production", env=premium)
    runs["fork"] = project.json("fork", runs["second"], "--without", "rule:reply.soon")["run_id"]
    runs["raised"] = run("raised", {"R1": "label-rule once", "R2": "flow-raises"}, status=1)
    only = ["--factor", "prompt:reply#sources", "--budget", 12, "--seed", 1, "--concurrency", 1]
    project.pinfold("ablate", "--run", runs["second"], "--item", "A1", *only, status=None)
    runs["crashed"] = crash(project, endpoint, store)
    backdate(store, runs["crashed"])
    return runs


def unpacked(data):
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return b"\n".join(map(archive.read, archive.namelist()))
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def check_names_nothing_here(folder, scratch):
    user, host = getpass.getuser(), socket.gethostname()
    paths = [REPOSITORY, scratch, sys.base_prefix, f"{Path.home()}/"]
    private = [*map(str, paths), f'"{host}"', f"@{host}", f'"{user}@', f'"user":"{user}"']
    for path in filter(Path.is_file, folder.rglob("*")):
        content = unpacked(path.read_bytes())
        found = [each for each in private if each.encode() in content]
        assert not found, f"{path} holds {found}"


def bare_project(scratch, endpoint, flow, files):
    """A project of one flow and these files, whose commands use an anonymous Pinfold."""
    project = Project.init(scratch / "project", "--template", "minimal")
    for path in [*project.root.glob("*/classify.*"), *project.root.glob("artifacts/*/classify.*")]:
        path.unlink()
    for path, text in files.items():
        project.write(path, text)
    project.edit("dvc.yaml", "classify", flow)
    project.write(
        "requirements.lock", re.sub(r"pinfold.*\n", "", project.read("requirements.lock"))
    )
    project.env = support_desk.variables(scratch / "store", scratch / "world.log", endpoint)
    project.env |= install_anonymously(scratch / "venv")
    return project


def keep_one_run(target, scratch, name, run, attempt=1):
    """Make a fixture of the store of a bare project."""
    store = scratch / "store"
    shutil.copytree(store, target / "store", ignore=shutil.ignore_patterns(".drafts"))
    (target / "runs.json").write_text(json.dumps({name: run}, indent=2) + "\n")
    shutil.copyfile(store / f"runs/{run}/results-{attempt}.jsonl", target / f"results/{run}.jsonl")
    check_names_nothing_here(target, scratch)


def main(target):
    (target / "results").mkdir(parents=True)
    with support_desk.outside_pytest(warm=False) as (scratch, endpoint):
        project, store = support_desk.create_project(scratch / "project"), scratch / "store"
        project.env = support_desk.variables(store, scratch / "world.log", endpoint)
        project.env |= install_anonymously(scratch / "venv")
        runs = make_runs(project, endpoint, store)
        shutil.copytree(store, target / "store", ignore=shutil.ignore_patterns(".drafts"))
        (target / "runs.json").write_text(json.dumps(runs, indent=2) + "\n")

        # The crashed run's expected results are what this release makes of it on a resume.
        for segment in store.glob("runs/*/recording/*"):
            os.utime(segment, (LONG_AGO.timestamp(),) * 2)
        project.pinfold("run", "--resume", runs["crashed"])
        for results in store.glob("runs/*/results-*.jsonl"):
            shutil.copyfile(results, target / f"results/{results.parent.name}.jsonl")
        check_names_nothing_here(target, scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
