"""The long fault run: python benchmarks/faults.py [SEED]. It stops at the first broken promise."""

import sys

from rig import rigged

from harness import services
from harness.endpoint import Endpoint
from harness.faults import OF_A_RUN, TO_A_PROCESS, FaultRun
from harness.projects import Project

FAULTS = 200


def rounds(faults):
    """Every harm meets a run in each turn, and the other commands meet one by chance."""
    while faults.injected.total() < FAULTS:
        turn = [("run", fault) for fault in faults.chance.sample(OF_A_RUN, len(OF_A_RUN))]
        for command in ("promote", "promote", "rollback", "undo", "gc"):
            turn.append((command, faults.chance.choice([*TO_A_PROCESS, "outage"])))
        for each in turn:
            print(*each, f"after {faults.injected.total()} faults", file=sys.stderr, flush=True)
            yield each


def main(seed=1):
    with rigged(timed=False) as rig, Endpoint() as endpoint:
        folder = rig.folder / "faults"
        project = Project.init(folder / "project", "--template", "minimal")
        project.point_at(endpoint)
        bucket = services.Bucket.create("faults")
        with FaultRun(project.build(), endpoint, bucket, folder, int(seed)) as faults:
            faults.play(rounds(faults))
    for name, count in [*sorted(faults.injected.items()), *faults.seen.items()]:
        print(f"| {name} | {count} |")
    print(f"{faults.injected.total()} faults were injected, and every promise held")


if __name__ == "__main__":
    main(*sys.argv[1:])
