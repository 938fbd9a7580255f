import pytest


@pytest.fixture(scope="module")
def flows(built_minimal, tmp_path_factory):
    from harness.flows import Flows, write_project  # Not Prefect, before its variables are set.

    folder = tmp_path_factory.mktemp("flows")
    with Flows(write_project(built_minimal.copy(folder / "project")), folder) as flows:
        yield flows
