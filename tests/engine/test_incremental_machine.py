"""Whatever has happened, one more night leaves the output table as a full run would."""

import os
import secrets
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pinfold.databases import output_table
from pinfold.engine import attempts, planner
from pinfold.history import gc, undo
from pinfold.store import deliveries, runs
from pinfold.store.gc import Retention
from pinfold.store.local import LocalBackend

TEXTS = st.sampled_from(["one", "two", "bad", "boom"])
OPTIONS = st.sampled_from([{}, {}, {"channel": "staging"}, {"incremental": False}])
KILL_POINTS = {
    "before its end": (runs.RunFolder, "finish"),
    "before the table": (output_table, "write"),
    "before the log": (deliveries, "record_delivery"),
    "beside the old checkpoint": (LocalBackend, "delete"),
}
COMPARED = "SELECT id, status, output, violations, error, output_label FROM {} ORDER BY id"


class Killed(BaseException):
    pass


def machine(nights, database, folder):
    class NightlyJob(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            nights.reset(folder / secrets.token_hex(4))
            for table in database.tables:
                database.sql(f"DROP TABLE {table}")
            database.put_tickets(dict.fromkeys("abc", "one"))
            self.begun, self.ran = [], []

        @rule(texts=st.dictionaries(st.sampled_from("abcd"), TEXTS, min_size=1))
        def edit(self, texts):
            database.put_tickets(texts)

        @rule(options=OPTIONS)
        def run(self, options):
            self.ran.append(nights.night(**options).id)

        @rule(options=OPTIONS)
        def begin_a_slow_run(self, options):
            self.begun.append(nights.plan(**options))

        @precondition(lambda self: self.begun)
        @rule()
        def end_a_slow_run(self):
            self.ran.append(nights.execute(self.begun.pop()).id)

        @rule(options=OPTIONS, point=st.sampled_from(list(KILL_POINTS)))
        def kill(self, options, point):
            job, (owner, name) = nights.plan(**options), KILL_POINTS[point]
            real = getattr(owner, name)

            def die(*arguments):
                if name == "delete" and not arguments[1].startswith("incremental/"):
                    return real(*arguments)
                raise Killed

            with suppress(Killed), mock.patch.object(owner, name, die):
                nights.execute(job)
            self.ran.append(job.plan.run_id)

        @precondition(lambda self: self.ran)
        @rule(which=st.integers(0, 9))
        def resume(self, which):
            run = runs.load(nights.store, self.ran[which % len(self.ran)])
            nights.execute(planner.resume_job(run, {}, folder / secrets.token_hex(4)))

        @precondition(lambda self: self.ran)
        @rule(which=st.integers(0, 9))
        def undo(self, which):
            run = runs.load(nights.store, self.ran.pop(which % len(self.ran)))
            undo.undo_run(run, lambda _: True)

        @rule(checkpoints_too=st.booleans())
        def collect_garbage(self, checkpoints_too):
            gc.collect_garbage(nights.store, Retention(days=0, last=0), lambda _: True)
            for key in list(nights.store.keys("incremental/")) if checkpoints_too else ():
                nights.store.backend.delete(key)
            self.ran.clear()

        def teardown(self):
            nights.night(retry_errored=0)
            assert nights.night(retry_errored=0).asked == []
            nights.night(output="db:DW/whole", incremental=False, actions=False)
            assert database.sql(COMPARED.format("labels")) == database.sql(COMPARED.format("whole"))
            accepted = database.sql("SELECT id FROM whole WHERE status = 'accepted'")
            assert nights.hooks.filed >= {item for (item,) in accepted}

    return NightlyJob


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_the_output_table_ends_up_as_a_full_run_s(nights, database, tmp_path, monkeypatch):
    monkeypatch.setattr("pinfold.store.gc.SETTLE_SECONDS", 0)
    # The process that stands for a killed one is still here.
    monkeypatch.setattr(attempts.liveness, "probe", lambda process: "gone")
    chosen = settings(
        max_examples=int(os.environ.get("PINFOLD_TESTS_EXAMPLES", 6)),
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(16)(machine(nights, database, tmp_path)), settings=chosen)
