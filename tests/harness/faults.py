"""A seeded fault run: each round does one thing under faults, recovers, and checks the store.

The seed fixes what is done and which requests are spoilt. Which thread makes the nth request, it
does not fix.
"""

import itertools
import os
import random
import resource
import signal
import threading
from collections import Counter
from contextlib import ExitStack, closing, suppress

import psutil

from harness import services, shop
from harness.cluster import Cluster
from harness.proxy import Proxy
from pinfold.records.bundles import Claim
from pinfold.store import Address, Store, channels, runs

NETWORK = ["5xx", "reset", "lost reply", "cut reply", "stall"]
ON_THE_WIRE = {"S3": [*NETWORK, "throttling", "full store"], "model": [*NETWORK, "rate limit"]}
TO_A_PROCESS = ["SIGKILL", "SIGTERM", "full disk"]
OF_A_RUN = [*TO_A_PROCESS, "Dask worker killed", "Prefect restart", "outage"]
ORDERS = 30
_OUTAGE = 14
"""So many requests in a row that some sender runs out of retries."""


class FaultRun(ExitStack):
    def __init__(self, project, endpoint, bucket, folder, seed):
        super().__init__()
        self.project, self.folder, self.chance = project, folder, random.Random(seed)
        self.injected, self.seen = Counter(), Counter()
        self.finished, self.in_force = {}, set()
        self._versions, self._first_order = itertools.count(1), 0
        self._lock, self._running, self._cluster = threading.Lock(), None, None
        self.store = Store(Address(f"{bucket.url}/pinfold", {"endpointurl": bucket.endpoint_url}))
        self.proxies = {"S3": Proxy(bucket.endpoint_url), "model": Proxy(endpoint.url)}
        for proxy in self.proxies.values():
            self.enter_context(closing(proxy))
        self.prefect = self.enter_context(closing(services.OwnPrefect(folder / "prefect")))
        project.env["PREFECT_API_URL"] = self.prefect.url
        endpoint.script = shop.script
        project.point_at(self.proxies["model"])
        project.use(services.Bucket(bucket.name, self.proxies["S3"].url, bucket.client))
        project.append(".dvc/config", "read_timeout = 1\n")
        self.shop = shop.Shop(project, folder / "world")
        self.shop.version(0).pinfold("promote", "--force", "--reason", "the first")
        self.prefect.wait()

    def play(self, rounds):
        """Each is a command's name and a fault, to which faults on the wire are added."""
        for command, fault in rounds:
            getattr(self, command)(fault)
            self.seen[command] += 1
            self._check()
        assert self.project.json("verify")["problems"] == []
        for run_id, results in self.finished.items():
            self.project.pinfold("replay", run_id, "--out", self.folder / "replayed.jsonl")
            assert (self.folder / "replayed.jsonl").read_bytes() == results

    def run(self, fault):
        # A third of them were in the last run too.
        self._first_order += ORDERS * 2 // 3
        orders = range(self._first_order, self._first_order + ORDERS)
        on_dask = fault == "Dask worker killed" or (self._cluster and self.chance.random() < 0.25)
        self._settle_on(self._workers().address if on_dask else None)
        before = set(self._runs())
        command = ["run", "--channel", "production", "--input", self.shop.orders(orders)]
        status = self._under(fault, command, requests=240 if on_dask else 195).status
        self._settle_on(None)
        if not set(self._runs()) - before:
            assert status, "a run that succeeded is not in the store"
            self.seen["runs that never began"] += 1
            self.project.pinfold(*command)
        [run_id] = set(self._runs()) - before
        if runs.load(self.store, run_id).status != "succeeded":
            assert status, "a run said that it succeeded, and the store does not"
            self.seen["runs resumed"] += 1
            self._until_done("run", "--resume", run_id, "--task-runner", "threads")
        runs.load(self.store, run_id).download_results(self.folder / "results.jsonl")
        self.finished[run_id] = (self.folder / "results.jsonl").read_bytes()
        self.in_force |= shop.effects_of(orders)

    def promote(self, fault):
        self.shop.version(next(self._versions))
        self._move(fault, ["promote", "--force", "--reason", "a test"], requests=30)

    def rollback(self, fault):
        self._move(fault, ["rollback"], requests=12)

    def undo(self, fault):
        run_id = self.chance.choice(list(self.finished))
        own = self.project.json("undo", run_id, status=None)["planned"]
        self._under(fault, ["undo", run_id, "--yes"], requests=10 + 4 * len(own))
        self._until_done("undo", run_id, "--yes")
        self.in_force -= {(each["action"], each["key"]) for each in own}

    def gc(self, fault):
        """It is asked to delete the oldest run, and so may delete no other."""
        command = ["gc", "--keep-days", 0, "--keep-last", len(self.finished) - 1, "--yes"]
        self._under(fault, command, requests=60 + 12 * len(self.finished))
        self.project.pinfold(*command)
        oldest = next(iter(self.finished))
        if oldest in self._runs():
            self._let_claims_lapse(runs.RunFolder(self.store, oldest).input_key)
            self.project.pinfold(*command)
        del self.finished[oldest]

    def _let_claims_lapse(self, key):
        """As a day would. A process that dies while it starts a run leaves one."""
        claims = [c for c in self.store.keys("claims/") if key in self.store.read(c, Claim).keys]
        assert claims, "gc kept a run that nothing claims"
        for claim in claims:
            self.store.backend.delete(claim)
        self.seen["runs that a claim kept from gc"] += 1

    def _move(self, fault, command, requests):
        before = len(channels.history(self.store, "classify", "production"))
        status = self._under(fault, command, requests).status
        moves = len(channels.history(self.store, "classify", "production")) - before
        assert moves == 1 if status == 0 else moves in (0, 1)

    def _runs(self):
        return {key.split("/")[1] for key in self.store.keys("runs/") if "/start-" in key}

    def _workers(self):
        if not self._cluster:
            self._cluster = self.enter_context(closing(Cluster(self.folder / "cluster")))
        while len(self._cluster.workers) < 2:
            self._cluster.add_worker()
        return self._cluster.wait()

    def _settle_on(self, scheduler):
        runner = f"task_runner: dask, scheduler: '{scheduler}', " if scheduler else ""
        run = f"{{{runner}input: data/items.csv, timeout: 1, retries: 2}}"
        self.project.write("params.yaml", f"classify: {{params: {{}}, run: {run}}}")

    def _under(self, fault, command, requests):
        """Give a command, which makes about so many requests of S3, and do it harm on the way."""
        on_the_wire = {
            service: {self.chance.randrange(most): self.chance.choice(ON_THE_WIRE[service])}
            for service, most in [("S3", requests), ("model", ORDERS)]
        }
        on_the_wire["S3"][self.chance.randrange(requests)] = "lost reply"
        hit = "model" if fault == "Dask worker killed" else "S3"
        at = self.chance.randrange(ORDERS if hit == "model" else requests)
        if fault == "outage":
            service = self.chance.choice(["S3", "model"]) if command[0] == "run" else "S3"
            kind = self.chance.choice(["5xx", "reset", "lost reply"])
            first = at if service == "S3" else at % ORDERS
            on_the_wire[service] |= dict.fromkeys(range(first, first + _OUTAGE), f"outage/{kind}")
        harm = {(hit, at): self._harm(fault)} if fault != "outage" else {}
        for service, proxy in self.proxies.items():
            proxy.spoil = self._spoiler(service, on_the_wire[service], harm)
        with self._lock:
            self._running = self.project.start(*command)
        try:
            return self._running.wait(None)
        finally:
            for proxy in self.proxies.values():
                proxy.spoil = lambda method, path: None
            self.prefect.wait()

    def _spoiler(self, service, faults, harm):
        numbers, outage = itertools.count(), itertools.count()

        def spoil(method, path):
            with self._lock:
                if do := harm.pop((service, number := next(numbers)), None):
                    do()
                if not (fault := faults.get(number)):
                    return None
                name, _, kind = fault.partition("/")
                if fault == "lost reply" and service == "S3" and method != "PUT":
                    faults.setdefault(number + 1, fault)  # It waits for a write.
                    return None
                # An outage counts as one fault, however many requests it spoils.
                self.injected[f"{service}: {name}"] += not (kind and next(outage))
                return kind or name

        return spoil

    def _harm(self, fault):
        room = self.chance.choice([1000, 4000])

        def do():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if fault == "full disk":
                    # No file of the process can grow past this. It takes no root, as a mount would.
                    psutil.Process(self._running.pid).rlimit(resource.RLIMIT_FSIZE, (room, room))
                elif fault == "Prefect restart":
                    self.prefect.restart()
                elif fault == "Dask worker killed":
                    self._cluster.kill_worker()
                else:
                    os.kill(self._running.pid, getattr(signal, fault))
                self.injected[fault] += 1

        return do

    def _until_done(self, *command):
        self.seen["keys in doubt"] += self.shop.until_done(*command)

    def _check(self):
        assert self.shop.effects() == self.in_force
        assert self._runs() == set(self.finished)
        for run_id, results in self.finished.items():
            runs.load(self.store, run_id).download_results(self.folder / "results.jsonl")
            assert (self.folder / "results.jsonl").read_bytes() == results
        for bundle_id in {each.bundle_id for each in channels.all_releases(self.store)}:
            for file in self.store.manifest(bundle_id).files:
                self.store.download(file.key, file.sha256, self.folder / "object")
