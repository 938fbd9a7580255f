"""A short fault run, with each harm once. benchmarks/faults.py makes a long one."""

from harness.faults import OF_A_RUN, FaultRun


def test_nothing_is_lost_or_done_twice_under_faults(project, endpoint, minio_bucket, tmp_path):
    # The tests of workers kill one, on the cluster that they have anyway.
    harms = [each for each in OF_A_RUN if each != "Dask worker killed"]
    rounds = [("run", fault) for fault in harms]
    rounds += [("promote", "SIGKILL"), ("rollback", "SIGTERM"), ("undo", "SIGKILL")]
    with FaultRun(project, endpoint, minio_bucket, tmp_path, seed=1) as faults:
        faults.play([*rounds, ("gc", "SIGKILL")])
    assert {*harms} - {"outage"} <= faults.injected.keys()
    assert faults.injected.total() >= 20
    assert faults.seen["runs resumed"] >= 2
