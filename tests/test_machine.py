"""Any order of run, promote, rollback, undo and gc, against a plain model of what each means."""

import itertools
import os
import shutil

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from harness import shop
from pinfold.store import Address, Store, audit, channels, gc, runs

VERSIONS = 3
WALK = [
    ("release_and_run",),
    ("promote", 1),
    ("run", {11, 20}, None),
    ("rollback",),
    ("undo", 1),
    ("gc", 1),
]


@pytest.mark.slow
def test_the_store_and_the_world_are_what_the_commands_said(
    project, endpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(gc, "SETTLE_SECONDS", 0)
    endpoint.script = shop.script
    the_shop = shop.Shop(project, tmp_path / "world")
    versions = [the_shop.version(n).copy(tmp_path / f"version-{n}") for n in range(VERSIONS)]
    stores = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            shutil.rmtree(the_shop.world)
            the_shop.world.mkdir()
            self.store = Store(Address(str(tmp_path / f"store-{next(stores)}")))
            self.standing = []
            """The bundles that rollbacks would return to. The last is live."""
            self.released = set()
            self.runs = {}
            """Oldest first, each with its bundle."""
            self.owners = {}
            """For each effect in force, the run that brought it about."""

        def pinfold(self, *arguments, version=0, status=0):
            place = {"PINFOLD_STORE": self.store.address.url}
            return versions[version].json(*arguments, status=status, env=place)

        @initialize()
        def release_and_run(self):
            self.promote(0)
            self.run({10, 11}, None)

        @rule(version=st.integers(0, VERSIONS - 1))
        def promote(self, version):
            bundle = self.pinfold("promote", "--force", "--reason", "x", version=version)[
                "bundle_id"
            ]
            self.standing = [*(each for each in self.standing if each != bundle), bundle]
            self.released.add(bundle)

        @rule()
        def rollback(self):
            if len(self.standing) == 1:
                assert "no earlier release" in self.pinfold("rollback", status=1)["error"]
            else:
                assert self.pinfold("rollback")["previous"] == self.standing.pop()

        @rule(
            orders=st.sets(st.sampled_from([10, 11, 12, 20]), min_size=1),
            version=st.none() | st.integers(0, VERSIONS - 1),
        )
        def run(self, orders, version):
            """On the channel, or on a working tree that may never be released."""
            source = ["--channel", "production"] if version is None else []
            ran = self.pinfold(
                "run", *source, "--input", the_shop.orders(orders), version=version or 0
            )
            assert version is not None or ran["bundle_id"] == self.standing[-1]
            self.runs[ran["run_id"]] = ran["bundle_id"]
            self.owners = dict.fromkeys(shop.effects_of(orders), ran["run_id"]) | self.owners

        @precondition(lambda self: self.runs)
        @rule(which=st.integers(0, 9))
        def undo(self, which):
            run_id = list(self.runs)[which % len(self.runs)]
            self.pinfold("undo", run_id, "--yes")
            self.owners = {effect: by for effect, by in self.owners.items() if by != run_id}

        @rule(last=st.integers(0, 2))
        def gc(self, last):
            retention = gc.Retention(days=0, last=last)
            gc.sweep(self.store, retention, gc.survey(self.store, retention))
            self.runs = dict(list(self.runs.items())[max(len(self.runs) - last, 0) :])
            bundles = {key[8:-5] for key in self.store.keys("bundles/")}
            assert bundles == {*self.released, *self.runs.values()}

        @invariant()
        def all_is_as_the_model_has_it(self):
            assert the_shop.effects() == set(self.owners)
            assert list(runs.newest(self.store)) == list(reversed(self.runs))
            assert (
                channels.current(self.store, "classify", "production").bundle_id
                == self.standing[-1]
            )
            checking = audit.Audit(self.store)
            checking.check_all()
            for bundle in self.released:
                checking.bundle(bundle)
            assert checking.problems == []

    options = settings(
        max_examples=int(os.environ.get("PINFOLD_TESTS_EXAMPLES", 3)),
        stateful_step_count=7,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(Machine), settings=options)

    # So few examples may miss a command, so one fixed walk takes them all.
    machine = Machine()
    for command, *arguments in WALK:
        getattr(machine, command)(*arguments)
        machine.all_is_as_the_model_has_it()
