"""Time and peak memory for 20,000 items against 2,000, live and replayed."""

import sys
from functools import partial

from rig import Table, alternating, rigged

SIZES = (20_000, 2000)


def main():
    table = Table()
    with rigged() as rig:
        project = rig.project("growth").build()
        project.pinfold("run", "--input", rig.items(1))  # The first pushes the bundle.
        command = partial(rig.pinfold, project)
        out, contenders = ["--out", rig.folder / "results.jsonl"], {}
        for size in SIZES:
            live = partial(command, "run", "--input", rig.items(size), *out, calls=2 * size)
            contenders["run", size] = live
            contenders["replay", size] = partial(command, "replay", "latest", *out, calls=0)
        costs = alternating(contenders)
    for name in ("run", "replay"):
        many, few = (costs[name, size] for size in SIZES)
        what = f"`{name}` of 20,000 items against 2,000"
        table.row(f"{what}: time", many.seconds, few.seconds, "s", at_most=11)
        table.row(f"{what}: peak memory", many.megabytes, few.megabytes, "MB", at_most=1.3)
        print(f"  {name}: {1000 * (many.cpu - few.cpu) / (SIZES[0] - SIZES[1]):.1f} ms CPU an item")
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
