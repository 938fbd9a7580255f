"""A short fault run, beside the long one in benchmarks/. The tests of workers kill a Dask one."""

import pytest

from harness.faults import FaultRun
from harness.races import RaceRun, short_heartbeat


def rounds(faults):
    for harm in "SIGKILL", "full disk", "Prefect restart":
        # A fault on the wire may end a run before the harm's moment has come.
        while not faults.injected[harm]:
            yield "run", harm
    yield "promote", "SIGKILL"
    yield "rollback", "SIGTERM"
    yield "undo", "SIGTERM"
    yield "gc", "SIGKILL"


@pytest.mark.slow
def test_nothing_is_lost_or_done_twice_under_faults(project, endpoint, minio_bucket, tmp_path):
    with FaultRun(project, endpoint, minio_bucket, tmp_path, seed=1) as faults:
        faults.play(rounds(faults))
    assert any(name.startswith("S3") for name in faults.injected)
    assert faults.seen["runs resumed"] >= 1


@pytest.mark.slow
def test_no_effect_is_doubled_or_differs_from_its_result_in_a_race(
    project, endpoint, minio_bucket, tmp_path
):
    race = RaceRun(project, endpoint, minio_bucket, tmp_path, seed=1)
    with short_heartbeat():
        race.play([("resume", "SIGSTOP"), ("undo and resume", "SIGSTOP")])
    assert race.injected["a PID namespace"]
    assert race.seen["effects compared with results"] >= 20
