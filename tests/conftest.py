"""Real services on loopback, started on first use and shared by all the test processes."""

import os
import secrets
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from harness import services
from harness.endpoint import Endpoint
from harness.projects import Project
from pinfold import gc_tuning, log
from pinfold.artifacts import code

pytest.register_assert_rewrite("harness.faults")

STRICT = bool(os.environ.get("PINFOLD_TESTS_STRICT"))


def pytest_addoption(parser):
    parser.addoption(
        "--cold", action="store_true", help="start each command afresh, with a random hash seed"
    )


def pytest_configure(config):
    gc_tuning.tune()
    log.to_stderr()
    if not hasattr(config, "workerinput"):
        home = Path(tempfile.mkdtemp(prefix="pinfold-tests-"))
        services.isolate(home, warm=not config.getoption("cold"))


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        services.stop_all()
        shutil.rmtree(services.home(), ignore_errors=True)


def pytest_collection_modifyitems(items):
    """Files of a few whole runs come first, so that quick ones fill the workers' last seconds."""
    tests_in = Counter(item.path for item in items)
    slow = {item.path for item in items if "prefect_server" in item.fixturenames}
    items.sort(key=lambda item: (item.path not in slow, tests_in[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if STRICT and report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def no_active_bundle(monkeypatch):
    """A process remembers the last bundle that it ran, and here that would be another test's."""
    monkeypatch.setattr(code, "_root", None)


@pytest.fixture(scope="session")
def prefect_server():
    return services.prefect()


@pytest.fixture
def bucket():
    """A new, empty bucket on MinIO where that is on PATH, and else on moto's server."""
    return services.Bucket.create(f"test-{secrets.token_hex(6)}")


@pytest.fixture
def minio_bucket(request):
    """For races, which moto cannot judge since it takes no lock."""
    if not shutil.which("minio"):
        pytest.skip("needs minio on PATH")
    return request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def shared_endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def endpoint(shared_endpoint):
    """The scripted model that `project` points at. It says `positive` until given a script."""
    shared_endpoint.reset()
    return shared_endpoint


@pytest.fixture(scope="session")
def built_minimal(tmp_path_factory, shared_endpoint, prefect_server):
    project = Project.init(tmp_path_factory.mktemp("built") / "minimal", "--template", "minimal")
    project.point_at(shared_endpoint)
    return project.build()


@pytest.fixture
def project(built_minimal, endpoint, tmp_path):
    """The minimal template, committed and already built, so that a run of it is quick."""
    return built_minimal.copy(tmp_path / "project")


@pytest.fixture(scope="module")
def built_ledgers(tmp_path_factory, shared_endpoint):
    from harness.ledgers import Ledgers

    with Ledgers(tmp_path_factory.mktemp("ledgers"), shared_endpoint) as ledgers:
        yield ledgers


@pytest.fixture
def ledgers(built_ledgers, tmp_path):
    """Flows that split, group and escalate, whose runs and trials stay in this process."""
    return built_ledgers.reset(tmp_path)


@pytest.fixture(scope="module")
def built_reviews(tmp_path_factory, shared_endpoint):
    from harness.reviews import Reviews

    with Reviews(tmp_path_factory.mktemp("reviews"), shared_endpoint) as reviews:
        yield reviews


@pytest.fixture
def reviews(built_reviews, tmp_path):
    """A flow that labels reviews, with the shares of its labels monitored."""
    return built_reviews.reset(tmp_path)


@pytest.fixture(scope="module")
def built_desk(tmp_path_factory, shared_endpoint):
    from harness.desk import Desk

    with Desk(tmp_path_factory.mktemp("desk"), shared_endpoint) as desk:
        yield desk


@pytest.fixture
def desk(built_desk, tmp_path, monkeypatch):
    """A support desk with a channel, a table and actions, whose commands stay in this process."""
    monkeypatch.setenv("DW", f"sqlite:///{tmp_path}/desk.db")
    return built_desk.reset(tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path, monkeypatch):
    """An empty one, whose URL is in the variable `DW`."""
    from harness.databases import Database

    if request.param == "postgres" and not shutil.which("initdb"):
        pytest.skip("needs Postgres on PATH")
    made = Database.postgres() if request.param == "postgres" else Database.sqlite(tmp_path)
    monkeypatch.setenv("DW", made.url)
    return made


@pytest.fixture(scope="module")
def built_nights(built_minimal, tmp_path_factory):
    from harness.nights import Nights

    folder = tmp_path_factory.mktemp("nights")
    with Nights(built_minimal.copy(folder / "project"), folder) as nights:
        yield nights


@pytest.fixture
def nights(built_nights, database, tmp_path):
    """A job from the table `tickets` to the table `labels`, whose runs stay in this process."""
    return built_nights.reset(tmp_path / "store")
