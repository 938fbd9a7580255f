"""Nothing that a release made public goes. A snapshot must never change; a release adds one."""

import json
from pathlib import Path

import pytest

from compatibility import surface

SNAPSHOTS = {
    path.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("surface-*.json"))
}

CHANGED_ON_PURPOSE = {
    # Without `--env`, a bundle now gets its lock's packages. `--env current` is as it was.
    f'pinfold {command}: lost --env defaults to "current"'
    for command in ("run", "replay", "rerun")
} | {
    # A judge is one more form of a check or an expectation. The others need neither key.
    f"{place}.*: now requires .{key}"
    for place in ("policy.checks", "suite.expect")
    for key in ("judge", "require")
}


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("section", sorted({name for each in SNAPSHOTS.values() for name in each}))
def test_all_that_a_release_made_public_is_still_there(section, tmp_path, endpoint):
    current = surface.SECTIONS[section](tmp_path, endpoint)
    broken = [
        f"{name}: {each}"
        for name, snapshot in SNAPSHOTS.items()
        for each in surface.breaks(snapshot.get(section, {}), current)
        if each not in CHANGED_ON_PURPOSE
    ]
    assert not broken, "\n".join(broken)


def test_each_released_command_has_its_json_keys_in_the_snapshot():
    assert SNAPSHOTS
    for snapshot in SNAPSHOTS.values():
        commands = {name.split()[-1] for name in snapshot["commands"]} - {"pinfold", "-h", "--help"}
        variants = [name for key in snapshot if key.startswith("json_") for name in snapshot[key]]
        assert {name.split()[0].rstrip(",") for name in variants} == commands


def test_a_loss_or_a_new_demand_is_a_break_and_an_addition_is_none():
    frozen = {"f": ["takes a", "takes b", "requires a"], "g": []}
    grown = {"f": ["takes a", "takes b", "takes c"], "g": [], "h": ["requires a"]}
    assert surface.breaks(frozen, grown) == []
    assert surface.breaks(frozen, {"f": ["takes a", "takes c", "requires c"]}) == [
        "f: now requires c",
        "f: lost takes b",
        "g: is gone",
    ]
