"""A seeded fault run of processes that race for one run's actions.

Each round starts a run and pauses or kills it. Rivals then resume it, undo it, or run the same
orders, and it is woken among them. Any of these may be in a container, or have a wrong clock.
"""

import itertools
import random
import re
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from datetime import timedelta
from unittest import mock

import psutil

from harness import services, shop
from harness.proxy import Proxy
from pinfold.actions.ledger import KeyHistory
from pinfold.store import liveness, runs

HEARTBEAT_SECONDS = 6
"""In place of 90, so that a round takes seconds."""
RIVALS = ["resume", "same orders", "undo", "undo and resume"]
ORDERS = 20
_REQUESTS = {"run": 170, "undo": 70}
"""About as many as each command makes of S3."""


def short_heartbeat():
    """For this process, which watches the runs too."""
    return mock.patch.object(liveness, "HEARTBEAT_TIMEOUT", timedelta(seconds=HEARTBEAT_SECONDS))


class Racer:
    """One command, with a proxy of its own at whose requests things happen to it."""

    def __init__(self, race, command, out=None):
        self._race, self.command, self.out, chance = race, command, out, race.chance
        self._events, self._numbers = {}, itertools.count()
        self._proxy, self._started = Proxy(race.bucket.endpoint_url), threading.Event()
        self._proxy.spoil, self.held, self.finished = self._spoil, False, None
        self._clock = race.folder / f"clock-{next(race.numbers)}"
        self._clock.touch()
        self._set_clock(skew := chance.choice([0, 0, 120, -120, 600]))
        self._env = race.variables(self._proxy.url) | {"PINFOLD_TESTS_CLOCK": self._clock}
        if contained := chance.random() < 0.7:
            self._env["PINFOLD_TESTS_CONTAINER"] = 1
        race.injected.update({"a skewed clock": int(bool(skew)), "a PID namespace": int(contained)})
        self.at_any_point("a stepped clock", self._set_clock, chance.uniform(-600, 600))
        self.at_any_point("SIGSTOP, and SIGCONT at once", self._pause, chance.uniform(0.05, 1))
        self._events[self._any_request()] = chance.choice(["lost reply", "reset", "stall"])

    def at_any_point(self, name, harm, *arguments):
        def do():
            if self.is_running():
                harm(*arguments)
                self._race.injected[name] += bool(name)

        delay = self._race.chance.uniform(0, self._race.chance.choice([0.02, 0.2]))
        self._events[self._any_request()] = threading.Timer(delay, do)

    def start(self):
        options = ["--json", *(["--out", self.out] if self.out else [])]
        self._process = self._race.project.start(*self.command, *options, env=self._env)
        self._tree = psutil.Process(self._process.pid)
        self._started.set()
        return self

    def hold(self):
        self.held = True
        self.signal(signal.SIGSTOP)

    def wake(self):
        self.held = False
        self.signal(signal.SIGCONT)

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            for each in [*self._tree.children(recursive=True), self._tree]:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)

    def is_running(self):
        with suppress(psutil.NoSuchProcess):
            return self._tree.is_running() and self._tree.status() != "zombie"
        return False

    def wait(self):
        with closing(self._proxy):
            self.finished = self._process.wait(None)
        return self.finished

    def _any_request(self):
        free = set(range(_REQUESTS[self.command[0]])) - set(self._events)
        return self._race.chance.choice(sorted(free))

    def _spoil(self, method, path):
        self._started.wait()
        event = self._events.get(next(self._numbers))
        if isinstance(event, threading.Timer):
            return event.start()
        if event:
            self._race.injected[f"S3: {event}"] += 1
        return event

    def _pause(self, seconds):
        self.signal(signal.SIGSTOP)
        time.sleep(seconds)
        if not self.held:
            self.signal(signal.SIGCONT)

    def _set_clock(self, ahead):
        with self._clock.open("r+") as file:
            file.write(f"{ahead:12.3f}")


class RaceRun:
    def __init__(self, project, endpoint, bucket, folder, seed):
        self.project, self.bucket, self.folder = project, bucket, folder
        self.chance, self.numbers = random.Random(seed), itertools.count()
        self.injected, self.seen, self.store = Counter(), Counter(), bucket.store()
        endpoint.script = shop.script
        project.point_at(endpoint)
        project.env |= self.variables(bucket.endpoint_url)
        self.shop = shop.Shop(project, folder / "world")
        self.shop.version(0).pinfold("promote", "--force", "--reason", "the first")

    def variables(self, endpoint_url):
        store = f"{self.store.address.url}?endpointurl={endpoint_url}"
        return {"PINFOLD_STORE": store, "PINFOLD_TESTS_HEARTBEAT": HEARTBEAT_SECONDS}

    def play(self, rounds):
        """Each is one of `RIVALS`, and the harm that the first run meets."""
        for rival, harm in rounds:
            self._round(rival, harm)
            self.seen["rounds"] += 1
        assert self.project.json("verify")["problems"] == []

    def _round(self, rival, harm):
        first = ORDERS * self.seen["rounds"]
        orders, before = range(first, first + ORDERS), self._runs()
        command = ["run", "--channel", "production", "--input", self.shop.orders(orders)]
        victim = self._racer(command)
        if harm == "SIGKILL":
            victim.at_any_point(harm, victim.signal, signal.SIGKILL)
        else:
            victim.at_any_point("SIGSTOP until rivals have come", victim.hold)
        victim.start()
        services.eventually(lambda: victim.held or not victim.is_running())
        rivals = self._rivals(rival, command, self._runs() - before)
        if rivals and self.chance.random() < 0.6:
            rivals[0].at_any_point("", victim.wake)
        for each in rivals:
            each.start()
            time.sleep(self.chance.uniform(0, 1))
        # A rival that can see the victim waits for it, however long it is paused.
        patience = time.monotonic() + 3 * HEARTBEAT_SECONDS
        while any(each.is_running() for each in rivals) and time.monotonic() < patience:
            time.sleep(0.1)
        victim.wake()
        for each in victim, *rivals:
            each.wait()
        self._count(victim, harm)
        self._check(orders, self._runs() - before, [victim, *rivals])

    def _racer(self, command):
        out = self.folder / f"out-{next(self.numbers)}.jsonl" if command[0] == "run" else None
        return Racer(self, command, out)

    def _rivals(self, rival, command, begun):
        if rival == "same orders" or not begun:
            return [self._racer(command)]
        [run_id] = begun
        if self._wait_until_stopped(run_id).status == "succeeded" and rival == "resume":
            return []
        commands = {"resume": ["run", "--resume", run_id], "undo": ["undo", run_id, "--yes"]}
        names = rival.split(" and ")
        self.injected["undo racing resume"] += len(names) > 1
        return [self._racer(commands[name]) for name in self.chance.sample(names, len(names))]

    def _wait_until_stopped(self, run_id):
        services.eventually(lambda: runs.load(self.store, run_id).status != "running")
        return runs.load(self.store, run_id)

    def _count(self, victim, harm):
        said = victim.finished.stdout
        self.seen["attempts that found themselves superseded"] += "resumed elsewhere" in said
        self.seen["attempts that found their run being undone"] += "being undone" in said
        died = harm != "SIGKILL" and not said
        self.seen["paused in mid-effect, and killed by the watchdog"] += died

    def _check(self, orders, run_ids, racers):
        wanted = shop.effects_of(orders)
        for each in racers:
            if each.command[0] == "undo" and not each.finished.status:
                left = self.shop.effects() & wanted if each.finished.json["planned"] else ()
                assert not left, f"undo exited 0, and left {left}"
        results = {}
        for run_id in run_ids:
            if self._wait_until_stopped(run_id).folder.undo_begun():
                self._until_done("undo", run_id, "--yes")
                wanted = set()
                continue
            if runs.load(self.store, run_id).status != "succeeded":
                self._until_done("run", "--resume", run_id, "--out", self.folder / "resumed.jsonl")
            replay = self.shop.when_prefect_answers(
                "replay", run_id, "--out", self.folder / "replayed.jsonl"
            )
            assert not replay.status, replay.stdout + replay.stderr
            results[run_id] = self.project.lines(self.folder / "replayed.jsonl")
        assert self.shop.effects() == (wanted if run_ids else set())
        for action, key in shop.effects_of(orders):
            last = KeyHistory.of(self.store, action, key).last
            assert bool(last and last.state == "done") == ((action, key) in self.shop.effects())
        for key, (run_id, label) in self.shop.shipments().items():
            [result] = (each for each in results[run_id] if each["id"] == key)
            assert result["output"]["label"] == label, "an effect differs from its run's result"
            self.seen["effects compared with results"] += 1
        for each in racers:
            if each.out and not each.finished.status and each.finished.json["run_id"] in results:
                assert self.project.lines(each.out) == results[each.finished.json["run_id"]]
        shutil.rmtree(self.shop.world)
        self.shop.world.mkdir()

    def _until_done(self, *command):
        self.seen["keys in doubt"] += self.shop.until_done(*command)

    def _runs(self):
        found = (re.match(r"runs/(\w+)/start-", key) for key in self.store.keys("runs/"))
        return {each[1] for each in found if each}
