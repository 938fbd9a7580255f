"""Batches under kills and at scale: python benchmarks/batches.py [kills|sending|command] [N].

`kills` ends the process that drives a run with SIGKILL, and goes on from an empty cache each time.
N is its seed. `sending` has N recorded requests go out, to each provider. `command` is the whole of
`pinfold run --batch --no-wait` on N items, which also builds each request.
"""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from rig import rigged

from harness import services
from harness.batch_endpoint import DROPPED, LOST, BatchEndpoint

KILLS, REQUESTS, MEGABYTES = 30, 120_000, 500
TEXTS = [f"{'wrong ' * (n % 3 == 0)}{n}" for n in range(1, 7)]
_EXITS_WITH_5 = ["sh", "-c", '"$@"; test $? = 5', "-"]


class Killer:
    """Kills a child at the n-th thing that it does to the provider or to the store."""

    def __init__(self, chance):
        self.chance, self.points = chance, Counter()
        self._pid, self._left, self._lock = 0, 0, threading.Lock()
        self._kind = "any"

    def on_request(self, kind, moment):
        with self._lock:
            if self._kind not in (kind, "any"):
                return
            self._left -= 1
            if self._left == 0 and self._pid:
                self.points[f"{moment} {'a read' if kind == 'other' else kind}"] += 1
                os.kill(self._pid, signal.SIGKILL)

    def run(self, work, *, kill):
        """Whether the child lived to the end."""
        kind = self.chance.choice(["create", "any", None])
        at_provider, most = kind is not None, 2 if kind == "create" else 12
        writes = self.chance.randint(1, 14) if kill and not at_provider else -1
        with tempfile.TemporaryDirectory() as cache:
            with self._lock:
                self._kind = kind
                self._left = self.chance.randint(1, most) if kill and at_provider else -1
                if not (pid := os.fork()):
                    _child(work, cache, writes)
                self._pid = pid
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Its id is ours until it is reaped.
            with self._lock:
                self._pid = 0
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status not in (0, -signal.SIGKILL):
            sys.exit(f"a child failed with {status}")
        self.points["before a write to the store"] += bool(status and not at_provider)
        return not status


def _child(work, cache, writes):
    from pinfold.store.local import LocalBackend

    create, count = LocalBackend.create, itertools.count(1)

    def counted(backend, key, content):
        if key.startswith("runs/") and next(count) == writes:
            os.kill(os.getpid(), signal.SIGKILL)
        return create(backend, key, content)

    LocalBackend.create, os.environ["PINFOLD_CACHE"] = counted, cache
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kills(seed=1):
    """Runs are forks of this process, with a folder as their store and no Prefect server."""
    with tempfile.TemporaryDirectory() as name, BatchEndpoint() as provider:
        services.isolate(folder := Path(name), warm=False)
        from harness.batched import PROVIDERS, Batched
        from pinfold.engine.batches import collecting
        from pinfold.flows import waiting

        with Batched(folder, provider) as project:
            collecting.SETTLE, waiting.FIRST_POLL_SECONDS = timedelta(seconds=2), 0.2
            killer = Killer(random.Random(seed))
            survived = [_survives(project, api, killer) for api in PROVIDERS]
    print(f"{killer.points.total()} kills:", dict(+killer.points))
    return all(survived)


def _survives(project, api, killer):
    from harness.erasure import problems
    from pinfold.recording.reader import Recording
    from pinfold.store import runs

    provider, before = project.endpoint, killer.points.total()
    project.reset(project.scratch())
    expected = project.start("two", TEXTS, api)  # It also imports what the children will need.
    requests, lost = provider.bought.total(), 0
    while killer.points.total() < before + KILLS // 3:
        project.reset(project.scratch())
        provider.on_request = killer.on_request
        provider.faults["create"] = faults = killer.chance.choices([LOST, LOST, DROPPED, None], k=8)
        provider.faults["upload"] = killer.chance.choices([LOST, None, None], k=8)
        job, planned = project.job("two", TEXTS, api), faults.count(LOST)

        def work(job=job):
            folder = runs.RunFolder(job.store, job.plan.run_id)
            if folder.attempts():
                project.resume(runs.load(job.store, folder.run_id))
            else:
                project.drive(job)

        while not killer.run(work, kill=killer.points.total() < before + KILLS // 3):
            pass
        run, lost = runs.load(job.store, job.plan.run_id), lost + planned - faults.count(LOST)
        checks = {
            "each request bought once": list(provider.bought.values()) == [1] * requests,
            "the results of an unharmed run": run.end.results == expected.end.results,
            "its cost": Recording.of(run).usage().cost == expected.end.usage.cost,
            "nothing left at the provider": not provider.leftovers,
            "a sound store": not problems(job.store),
        }
        if failed := [name for name, holds in checks.items() if not holds]:
            print(f"{api}: BROKEN: {', '.join(failed)}")
            return False
    print(
        f"{api}: {killer.points.total() - before} kills, {lost} lost replies to creates:",
        *checks,
        sep="\n  ",
    )
    return True


def _serve(line):
    with BatchEndpoint() as provider:
        provider.hold = True
        line.send(provider.url)
        while line.recv():
            line.send(_describe(provider))
            provider.batches.clear()


def _describe(provider):
    """Each batch's requests, megabytes and status. The mock fails one that is not lawful."""
    sent = provider.batches.values()
    return [(each.size, round(each.bytes / 1e6), each.status) for each in sent]


def _is_lawful(sent, requests):
    print(*(f"  {n:,} requests, {size} MB, {status}" for n, size, status in sent), sep="\n")
    accepted = sum(size for size, _, status in sent if status == "in_progress")
    return accepted == requests


def sending(requests=REQUESTS):
    """One item's real question is recorded so many times, each with an id and a text of its own."""
    line, theirs = multiprocessing.Pipe()
    (server := multiprocessing.Process(target=_serve, args=[theirs], daemon=True)).start()
    with tempfile.TemporaryDirectory() as name:
        services.isolate(folder := Path(name), warm=False)
        from harness.batched import Batched
        from pinfold.engine.batches import rounds
        from pinfold.recording.journal import Journal
        from pinfold.store import Address, Store

        def copies(journal, entry, append=Journal.append):
            if entry.entry != "question":
                append(journal, entry)
                return
            for n in range(requests):
                body = entry.request["body"] | {"user": str(n)}
                own = {"id": f"{n:024x}", "item": str(n), "request": entry.request | {"body": body}}
                append(journal, entry.model_copy(update=own))

        lawful = True
        with Batched(folder, SimpleNamespace(url=line.recv())) as project:
            project.store = Store(Address(str(folder / "store")))
            for api in "responses", "messages":
                job = project.job("read", ["Lorem ipsum. " * 200], api, batch_probe=0)
                with mock.patch.object(Journal, "append", copies):
                    run = project.attempt(job)
                began = time.process_time()
                rounds.advance(job, run)
                print(f"{api}: sent in {time.process_time() - began:.0f} s of CPU", flush=True)
                line.send(True)
                lawful &= _is_lawful(line.recv(), requests)
    line.send(False)
    server.join()
    print(f"peak: {(peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024):.0f} MB")
    return lawful and peak < MEGABYTES


def command(items=REQUESTS):
    with rigged() as rig, BatchEndpoint() as provider:
        provider.hold = True
        project = rig.project("batches")
        project.point_at(provider)
        arguments = ["pinfold", "run", "--batch", "--no-wait", "--input", rig.items(items)]
        cost = rig.measure([*_EXITS_WITH_5, *arguments], project.build().root)
        print(f"{items:,} items: peak {cost.megabytes:.0f} MB, {cost.cpu:.0f} s of CPU")
        lawful = _is_lawful(_describe(provider), items - len(provider.live))
    return lawful and cost.megabytes < MEGABYTES


if __name__ == "__main__":
    parts = {"kills": kills, "sending": sending, "command": command}
    if sys.argv[1:]:
        sys.exit(not parts[sys.argv[1]](*map(int, sys.argv[2:])))
    # Each in a process of its own, since peak memory is the process's.
    sys.exit(max(subprocess.call([sys.executable, __file__, name]) for name in parts))
