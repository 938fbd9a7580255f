"""The long fault runs: python benchmarks/faults.py [commands|races] [SEED].

Each goes on for a fixed time, or stops at the first broken promise.
"""

import itertools
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from rig import rigged

from harness import services
from harness.endpoint import Endpoint
from harness.faults import OF_A_RUN, TO_A_PROCESS, FaultRun
from harness.projects import Project
from harness.races import RIVALS, RaceRun, short_heartbeat

SECONDS = 400
LANES = 4
"""Races at once, each in its own store. They mostly wait for leases to lapse."""


def timed(rounds, faults):
    deadline = time.monotonic() + SECONDS
    for each in itertools.takewhile(lambda _: time.monotonic() < deadline, rounds):
        print(*each, f"after {faults.injected.total()} faults", file=sys.stderr, flush=True)
        yield each


def set_up(rig, name):
    project = Project.init(rig.folder / name / "project", "--template", "minimal")
    return project, services.Bucket.create(name), rig.folder / name


def commands(rig, endpoint, seed):
    """Every harm meets a run in each turn, and the other commands meet one by chance."""

    def rounds(chance):
        while True:
            yield from (("run", fault) for fault in chance.sample(OF_A_RUN, len(OF_A_RUN)))
            for command in ("promote", "promote", "rollback", "undo", "gc"):
                yield command, chance.choice([*TO_A_PROCESS, "outage"])

    project, bucket, folder = set_up(rig, "commands")
    project.point_at(endpoint)
    with FaultRun(project.build(), endpoint, bucket, folder, seed) as faults:
        faults.play(timed(rounds(faults.chance), faults))
    return [faults]


def races(rig, endpoint, seed):
    def rounds(chance):
        while True:
            for rival in chance.sample(RIVALS, len(RIVALS)):
                yield rival, chance.choice(["SIGSTOP", "SIGSTOP", "SIGSTOP", "SIGKILL"])

    def play(race):
        race.play(timed(rounds(race.chance), race))
        return race

    lanes = []
    for number in range(LANES):
        project, bucket, folder = set_up(rig, f"races-{number}")
        lanes.append(RaceRun(project, endpoint, bucket, folder, seed * LANES + number))
    with short_heartbeat(), ThreadPoolExecutor(LANES) as pool:
        return list(pool.map(play, lanes))


def main(*arguments):
    parts = [each for each in (commands, races) if each.__name__ in arguments]
    seed = next((int(each) for each in arguments if each.isdigit()), 1)
    for part in parts or (commands, races):
        with rigged(timed=False) as rig, Endpoint() as endpoint:
            played = part(rig, endpoint, seed)
        injected = sum((each.injected for each in played), Counter())
        seen = sum((each.seen for each in played), Counter())
        for name, count in [*sorted(injected.items()), *sorted(seen.items())]:
            print(f"| {name} | {count} |")
        print(f"{injected.total()} faults were injected, and every promise held")


if __name__ == "__main__":
    main(*sys.argv[1:])
