"""Pinfold beside what a team would use instead: live, replayed, and for a single item.

With the argument `bare`, only the live run against bare Pydantic AI.
"""

import os
import secrets
import sys
from contextlib import closing
from functools import partial
from unittest import mock

from rig import Table, alternating, rigged

from harness import services

ITEMS = 2000


def durable(rig, items):
    """On a server of its own: it leaves a backlog there, which would slow whoever came next."""
    folder = rig.folder / f"prefect-{secrets.token_hex(4)}"
    with closing(services.OwnPrefect(folder)) as server:
        server.wait()
        with mock.patch.dict(os.environ, PREFECT_API_URL=server.url):
            return rig.peer("durability", items, calls=2 * ITEMS)


def against_bare_pydantic_ai(rig, table, run, items):
    bare = partial(rig.peer, "pydantic_ai", items, calls=2 * ITEMS)
    costs = alternating({"live": partial(run, items, calls=2 * ITEMS), "bare": bare})
    rates = [ITEMS / each.seconds for each in costs.values()]
    table.row("live, against bare Pydantic AI", *rates, "items/s", at_least=1.44)
    return table.exit_status


def main():
    table = Table()
    with rigged() as rig:
        project, one, items = rig.project("throughput").build(), rig.items(1), rig.items(ITEMS)
        run = partial(rig.pinfold, project, "run", "--out", rig.folder / "results.jsonl", "--input")
        run(one)  # The first pushes the bundle.
        if sys.argv[1:] == ["bare"]:
            return against_bare_pydantic_ai(rig, table, run, items)

        single = alternating(
            {
                "Pinfold": partial(run, one, calls=2),
                "Prefect": partial(rig.peer, "prefect", one, calls=2),
            },
            rounds=7,
        )
        table.seconds("a run of one item, against a bare Prefect flow", single, at_most=1.5)

        cassettes = rig.folder / "cassettes"
        rig.peer("vcr", items, cassettes, calls=2 * ITEMS)
        peer = partial(rig.peer, calls=2 * ITEMS)
        costs = alternating(
            {
                "live": partial(run, items, calls=2 * ITEMS),
                "replay": partial(rig.pinfold, project, "replay", "latest", calls=0),
                "bare Pydantic AI": partial(peer, "pydantic_ai", items),
                "vcrpy": partial(peer, "vcr", items, cassettes, calls=0),
                "Inspect AI": partial(peer, "inspect", items),
                "LangGraph": partial(peer, "langgraph", items),
                "`PrefectDurability`": partial(durable, rig, items),
            }
        )
    for ours, theirs, target in [
        ("live", "bare Pydantic AI", 1.44),
        ("live", "`PrefectDurability`", 4),
        ("live", "Inspect AI", None),
        ("live", "LangGraph", None),
        ("replay", "bare Pydantic AI", 1.5),
        ("replay", "vcrpy", 1),
    ]:
        rates = [ITEMS / costs[name].seconds for name in (ours, theirs)]
        table.row(f"{ours}, against {theirs}", *rates, "items/s", at_least=target)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
