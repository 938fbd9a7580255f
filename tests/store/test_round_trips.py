"""Many small records are read and deleted in few rounds. A barrier shows what is concurrent."""

import threading
from contextlib import closing

import pytest

from harness.proxy import Proxy
from harness.stock import copy_run
from pinfold.records.encoding import Record
from pinfold.store import Address, Store, audit, gc, runs

RUNS = 16


@pytest.fixture(scope="module")
def one_run(built_minimal, shared_endpoint, tmp_path_factory):
    shared_endpoint.reset()
    project = built_minimal.copy(tmp_path_factory.mktemp("rounds") / "project")
    project.pinfold("run")
    return project.store


@pytest.fixture
def proxy(bucket):
    with closing(Proxy(bucket.endpoint_url)) as proxy:
        yield proxy


@pytest.fixture
def run(one_run, bucket, proxy):
    store = Store(Address(bucket.url, {"endpointurl": proxy.url}))
    for key in one_run.keys(""):
        store.backend.create(key, one_run.get(key))
    return runs.find(store, "latest")


def hold_until_all_ask(proxy, *kinds):
    """Each kind of request, a method and a part of its path, waits until `RUNS` are in flight."""
    barriers = {kind: threading.Barrier(RUNS, timeout=30) for kind in kinds}

    def spoil(method, path):
        for (held, part), barrier in barriers.items():
            if method == held and part in path:
                barrier.wait()

    proxy.requests.clear()
    proxy.spoil = spoil


def test_verify_reads_the_runs_together_and_each_key_once(run, proxy):
    copy_run(run, RUNS - 1)
    keys = list(run.folder.store.keys(""))
    parts = ("/start-1", "/end-1", "/input", "/results-1", "/listings/ended/")
    hold_until_all_ask(proxy, *(("GET", part) for part in parts))
    (examination := audit.Audit(run.folder.store)).check_all()
    assert (examination.problems, examination.checked) == ([], len(keys))
    reads = [count for (_, path), count in proxy.requests.items() if "?" not in path]
    assert reads == [1] * len(keys)


def test_a_replay_reads_the_records_of_its_actions_together(run, proxy):
    names = [f"{run.folder.prefix}actions/ship/{number:08d}.json" for number in range(RUNS)]
    for name in names:
        run.folder.store.create(name, Record())
    hold_until_all_ask(proxy, ("GET", "/actions/"))
    assert set(names) < set(audit.check_replayable(run))


def test_gc_reads_each_run_once_and_deletes_in_batches(run, proxy):
    copy_run(run, RUNS - 1)
    store, everything = run.folder.store, gc.Retention(days=0, last=0)
    hold_until_all_ask(proxy, ("GET", "/start-1"), ("PUT", "/erasing/"))
    assert len(gc.sweep(store, everything, gc.survey(store, everything)).runs) == RUNS
    assert proxy.requests.total() <= 3 * RUNS + 40
    assert [key.partition("/")[0] for key in store.keys("")] == ["deliveries", "store.json"]
