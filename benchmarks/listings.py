"""`runs`, `history` and `rollback` on a store of 10,000 runs and 1 GB, against 100 and 1 MB."""

import sys
from datetime import timedelta
from functools import partial

from rig import Table, alternating, rigged

from pinfold.store import channels, runs
from pinfold.store.objects import in_parallel

ROUNDS = 5


def stocked(rig, count, megabytes):
    """Two releases, and a real run on the second, whose records are stored again under new ids."""
    project = rig.project(f"runs-{count}")
    rig.ballast(project, megabytes)
    for version in "AB":
        project.append("artifacts/prompts/classify.md", version)
        project.build().pinfold("promote", "--force", "--reason", "a benchmark")
    project.pinfold("run", "--channel", "production", "--input", rig.items(1))
    store = project.store
    real = runs.find(store, "latest")

    def add(minutes):
        folder = runs.RunFolder(store, run_id := runs.new_id())
        plan = real.plan.model_copy(update={"run_id": run_id})
        then = real.start.started_at - timedelta(minutes=minutes)
        folder.begin(real.start.model_copy(update={"plan": plan, "started_at": then}))
        folder.finish(plan, real.end.model_copy(update={"run_id": run_id, "ended_at": then}))

    in_parallel(add, range(1, count))
    assert sum(1 for _ in runs.newest(store)) == count
    return project


def rollback(rig, project):
    """The second release is then made again, so that the next rollback has the same work."""
    cost = rig.pinfold(project, "rollback")
    history = channels.history(project.store, "classify", "production")
    assert history[-1].kind == "rollback"
    channels.append(project.store, history[1].model_copy(update={"number": len(history) + 1}))
    return cost


def main():
    table = Table()
    with rigged() as rig:
        stores = {"large": stocked(rig, 10_000, 1000), "small": stocked(rig, 100, 1)}
        for name, command in {
            "runs": lambda project: rig.pinfold(project, "runs"),
            "history": lambda project: rig.pinfold(project, "history"),
            "rollback": partial(rollback, rig),
        }.items():
            costs = alternating({size: partial(command, p) for size, p in stores.items()}, ROUNDS)
            what = f"`{name}` with 10,000 runs and 1 GB, against 100 and 1 MB"
            table.seconds(what, costs, at_most=1.5)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
