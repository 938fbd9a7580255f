"""`verify`, `gc`, `replay` and `undo` with 30 ms added to each S3 request, against commit 2816551.

An argument scales the work: `round_trips.py 0.1` takes a tenth of the runs and actions.
"""

import shutil
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import partial

from rig import Cost, Table, alternating, rigged

from harness import production, services
from harness.projects import REPOSITORY
from harness.proxy import Proxy
from harness.stock import copy_run
from pinfold.store import runs

RELEASE = "2816551"
DELAY_SECONDS = 0.03
SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
RUNS, ACTIONS = round(100 * SCALE), round(300 * SCALE)


class Distance:
    """MinIO behind a proxy, which is slow only while a command is being timed."""

    def __init__(self, proxy):
        self._proxy, self.url, self.first_request = proxy, proxy.url, None

    @contextmanager
    def far(self):
        self._proxy.requests.clear()
        self._proxy.spoil, self.first_request = self._delay, None
        yield
        self._proxy.spoil = lambda method, path: None
        print(f"  {self._proxy.requests.total():,} requests", end=",", file=sys.stderr)

    def _delay(self, method, path):
        self.first_request = self.first_request or time.perf_counter()
        time.sleep(DELAY_SECONDS)


def versions(folder):
    """The command that starts each Pinfold. Both are compiled first."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    found = {}
    for name, source in {"this code": REPOSITORY / "src", RELEASE: folder / "src"}.items():
        subprocess.run([sys.executable, "-m", "compileall", "-q", "-x", "templates", source])
        python = ["env", f"PYTHONPATH={source}", sys.executable, "-P"]
        where = subprocess.check_output([*python, "-c", "import pinfold; print(pinfold.__file__)"])
        assert where.decode().startswith(str(source))
        found[name] = [*python, "-m", "pinfold"]
    return found


def many_runs(rig, s3, pinfolds, table):
    project = rig.project("many-runs", s3.url)
    rig.measure([*pinfolds[RELEASE], "run", "--input", rig.items(1)], project.root)
    store = project.store
    real = runs.find(store, "latest")

    def verify(pinfold):
        with s3.far():
            return rig.measure([*pinfold, "verify"], project.root)

    def gc(pinfold):
        # It keeps the newest. That is the real run, since the copies begin a moment before it.
        copy_run(real, RUNS + 1 - len([*runs.newest(store)]))
        with s3.far():
            options = ["--keep-days", 0, "--keep-last", 1, "--yes"]
            cost = rig.measure([*pinfold, "gc", *options], project.root)
        assert [*runs.newest(store)] == [real.id]
        return cost

    copy_run(real, RUNS - 1)
    costs = alternating({name: partial(verify, each) for name, each in pinfolds.items()}, 1)
    table.seconds(f"`verify` of {RUNS} runs", costs, at_most=0.2)
    costs = alternating({name: partial(gc, each) for name, each in pinfolds.items()})
    table.seconds(f"`gc` of {RUNS} runs", costs, at_most=0.2)


def many_actions(rig, s3, pinfolds, table):
    project = rig.project("many-actions", s3.url)
    production.add_action(project)
    project.edit(production.POLICY, "max_per_run: 100", f"max_per_run: {ACTIONS}")
    after_first_request = {name: [] for name in pinfolds}

    def run(pinfold):
        rig.measure([*pinfold, "run", "--input", rig.items(ACTIONS)], project.root)
        assert len(production.filed(project)) == ACTIONS

    def start_replay(name):
        """Until it says that it is replaying, which is when the flow's code begins."""
        shutil.rmtree(services.home() / "cache", ignore_errors=True)
        command, began = [*pinfolds[name], "replay", "latest"], time.perf_counter()
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with s3.far(), subprocess.Popen(command, cwd=project.root, **pipes) as process:
            [started] = [time.perf_counter() for line in process.stderr if "Replaying" in line]
        assert process.returncode == 0
        after_first_request[name].append(started - s3.first_request)
        return Cost(started - began, 0, 0)

    def undo(pinfold):
        if not production.filed(project):
            run(pinfold)
        with s3.far():
            cost = rig.measure([*pinfold, "undo", "latest", "--yes"], project.root)
        assert not production.filed(project)
        return cost

    run(pinfolds[RELEASE])
    costs = alternating({name: partial(start_replay, name) for name in pinfolds})
    table.seconds(f"the start of a replay with {ACTIONS} actions", costs, at_most=0.2)
    medians = map(statistics.median, after_first_request.values())
    table.row("the same, from its first request to S3", *medians, "s")
    costs = alternating({name: partial(undo, each) for name, each in pinfolds.items()}, 1)
    table.seconds(f"`undo` of {ACTIONS} actions", costs, at_most=0.5)


def main():
    table = Table()
    with rigged() as rig, closing(Proxy(services.s3())) as proxy:
        pinfolds = versions(rig.folder)
        for measure in many_runs, many_actions:
            measure(rig, Distance(proxy), pinfolds, table)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
