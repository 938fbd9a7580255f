"""What the benchmarks share: real services on loopback, the workload, and alternating runs."""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import services
from harness.endpoint import Endpoint, Say
from harness.projects import Project

PEERS = Path(__file__).parent / "peers"
ROUNDS = 3
CONCURRENCY = 32

_LAUNCHER = """
import os, sys

_, status, used = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=file)
sys.exit(bool(status))
"""
"""A small parent, since on Linux a process's peak memory starts at that of its parent."""

_TOOLS = '''
import pinfold


@pinfold.tool
def plan_of(customer: str) -> str:
    """The plan that a customer is on."""
    return f"{customer} is on the basic plan"
'''


def script(request):
    """Two model calls and a tool call, or as many turns as an item's text begins with."""
    first = request.text.split()[0]
    if request.turn < (int(first) - 1 if first.isdigit() else 1):
        return Say(calls=[("plan_of", {"customer": request.text})])
    return {"label": "positive"}


def _serve(line, served):
    def counting(request):
        with served.get_lock():
            served.value += 1
        return script(request)

    with Endpoint() as endpoint:
        endpoint.script, endpoint.requests = counting, deque(maxlen=1)
        line.send(endpoint.url)
        line.recv()


class Model:
    """The scripted endpoint, in a process of its own."""

    def __init__(self):
        self._served = multiprocessing.Value("q")
        self._line, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=_serve, args=[theirs, self._served], daemon=True).start()
        self.url = self._line.recv()

    @property
    def requests(self):
        return self._served.value


@dataclass
class Rig:
    folder: Path
    model: Model

    def project(self, name, endpoint_url=None):
        """The workload as a project whose store is a new bucket. It is not yet built."""
        bucket = services.Bucket.create(name)
        bucket.endpoint_url = endpoint_url or bucket.endpoint_url
        project = Project.init(self.folder / name, "--template", "minimal").use(bucket)
        project.point_at(self.model)
        project.write("artifacts/prompts/classify.md", (PEERS / "prompt.txt").read_text())
        project.write("tasks/tools.py", _TOOLS)
        project.append("artifacts/agents/classify.yaml", "tools: [tasks.tools:plan_of]\n")
        project.write(
            "artifacts/policies/classify.yaml",
            """
            max_not_accepted: 0
            tools: [plan_of]
            limits: {model_calls: 100, tool_calls: 100}
            rules: {looked-up: size(calls) > 0}
            """,
        )
        project.edit("params.yaml", "concurrency: 8", f"concurrency: {CONCURRENCY}")
        return project

    def ballast(self, project, megabytes):
        """Random bytes in the bundle. They stand for an index, which is copied like any file."""
        with (project.root / "index.bin").open("wb") as file:
            file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
        project.append(".gitignore", "/index.bin\n")
        project.edit("dvc.yaml", "      - flows\n", "      - flows\n      - index.bin\n")

    def items(self, count):
        path = self.folder / f"items-{count}.csv"
        rows = (f"{n},Customer {n} says that the parcel came a day early.\n" for n in range(count))
        path.write_text("id,text\n" + "".join(rows))
        return path

    def pinfold(self, project, *arguments, calls=None):
        return self.measure(["pinfold", *arguments], project.root, calls)

    def peer(self, name, items, *arguments, calls):
        """Each starts in an empty folder, unless it is given one."""
        command = [PEERS / ".venv/bin/python", PEERS / f"with_{name}.py", self.model.url, items]
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            return self.measure([*command, *arguments], folder, calls)

    def measure(self, command, cwd, calls=None):
        """A whole process, from a cold start. It must succeed, and make so many model calls."""
        before = self.model.requests
        with (self.folder / "output").open("w+") as output:
            began = time.perf_counter()
            launcher = [sys.executable, "-S", "-c", _LAUNCHER, used := self.folder / "used"]
            arguments = list(map(str, [*launcher, *command]))
            status = subprocess.call(arguments, cwd=cwd, stdout=output, stderr=output)
            seconds = time.perf_counter() - began
            output.seek(0)
            if status or calls not in (None, self.model.requests - before):
                sys.exit(f"{output.read()[-3000:]}\n{command} failed, or made other calls")
        return Cost(seconds, *map(float, used.read_text().split()))


@dataclass
class Cost:
    seconds: float
    cpu: float
    megabytes: float


@contextmanager
def rigged(*, timed=True):
    """Where nothing is timed, commands start from warm forks, as in the tests."""
    if not shutil.which("minio"):
        sys.exit("The benchmarks need minio on PATH; see docs/performance.md")
    folder = Path(tempfile.mkdtemp(prefix="pinfold-bench-"))
    services.isolate(folder, warm=not timed)
    model = Model()
    try:
        services.prefect()
        yield Rig(folder, model)
    finally:
        services.stop_all()
        shutil.rmtree(folder, ignore_errors=True)


def alternating(contenders, rounds=ROUNDS):
    """By name, the median cost of each function, all of which take a turn in each round."""
    costs = defaultdict(list)
    for _ in range(rounds):
        for name, contender in contenders.items():
            costs[name].append(contender())
            print(f"  {name}: {costs[name][-1].seconds:.2f} s", file=sys.stderr, flush=True)
    return {
        name: Cost(*map(statistics.median, zip(*(vars(c).values() for c in each), strict=True)))
        for name, each in costs.items()
    }


class Table:
    """Prints each ratio beside its target, as a row of Markdown."""

    def __init__(self):
        self.missed = 0

    def row(self, what, ours, theirs, unit, *, at_least=None, at_most=None):
        ratio = ours / theirs
        met = (at_least or 0) <= ratio <= (at_most or ratio)
        target = f"≥ {at_least}" if at_least else f"≤ {at_most}" if at_most else ""
        self.missed += not met
        figures = " | ".join(f"{each:,.{0 if each > 99 else 2}f} {unit}" for each in (ours, theirs))
        print(
            f"| {what} | {figures} | {ratio:.2f} | {target}{'' if met else ' MISSED'} |", flush=True
        )

    def seconds(self, what, costs, **target):
        self.row(what, *(cost.seconds for cost in costs.values()), "s", **target)

    @property
    def exit_status(self):
        return int(bool(self.missed))
