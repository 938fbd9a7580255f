"""What an item costs each process when a run's agents are on two Dask workers."""

import statistics
from collections import defaultdict
from contextlib import closing

import psutil
from rig import ROUNDS, rigged

from harness import services
from harness.cluster import Cluster

SIZES = (400, 2400)


def cpu(*pids):
    """Seconds so far, with those of their children, living or not."""
    parents = list(map(psutil.Process, pids))
    family = [each for parent in parents for each in (parent, *parent.children(recursive=True))]
    return sum(sum(each.cpu_times()[:4]) for each in family)


def main():
    with rigged() as rig, closing(Cluster(rig.folder / "cluster")) as cluster:
        project = rig.project("workers")
        project.edit(
            "params.yaml", "  run:\n", f"  run:\n    scheduler: {cluster.wait().address}\n"
        )
        project.build().pinfold("run", "--input", rig.items(1))
        parts = {
            "workers": [process.pid for process, _ in cluster.workers],
            "Dask scheduler": [cluster.scheduler.pid],
            "Prefect server": [services.pid_of("prefect")],
            "MinIO": [services.pid_of("s3")],
        }

        def spent(items):
            before = {name: cpu(*pids) for name, pids in parts.items()}
            options = ["--task-runner", "dask", "--input", rig.items(items)]
            cost = rig.pinfold(project, "run", *options, calls=2 * items)
            after = {name: cpu(*pids) - before[name] for name, pids in parts.items()}
            return after | {"flow": cost.cpu, "wall clock": cost.seconds}

        costs = defaultdict(list)
        for _ in range(ROUNDS):
            few, many = map(spent, SIZES)
            for name in few:
                costs[name].append(1000 * (many[name] - few[name]) / (SIZES[1] - SIZES[0]))
    for name, each in costs.items():
        print(f"| {name} | {statistics.median(each):.2f} ms an item |")


if __name__ == "__main__":
    main()
