"""A project's own logging works as it does in plain Python, beside Pinfold's logger."""

import pytest

TOOLS = """
import logging
import os

from prefect import get_run_logger

logger = logging.getLogger(__name__)
if path := os.environ.get("LOG_FILE"):
    logging.basicConfig(filename=path, level=logging.INFO, format="%(name)s %(message)s")


def size(text: str) -> int:
    logger.info("some detail")
    logger.warning("the cache is stale")
    get_run_logger().info("told %s", os.environ["SHOP_API_KEY"])
    return len(text)
"""
LOOKUP = 'lookups: {size: {tool: "tasks.tools:size", arguments: {text: "{{ item.text }}"}}}\n'


@pytest.fixture
def logging_project(project):
    project.write("tasks/tools.py", TOOLS)
    project.append("artifacts/agents/classify.yaml", LOOKUP)
    project.append("artifacts/policies/classify.yaml", "tools: [size]\n")
    project.freeze().items(["one"])
    project.env = {"SHOP_API_KEY": "sk-planted-0123456789"}
    return project


def test_a_tools_warning_is_shown_and_prefects_own_lines_are_not(logging_project):
    running, *shown = logging_project.pinfold("run").stderr.splitlines()
    assert running.startswith("Running classify on 1 item")
    assert shown == [
        "warning: tasks.tools: the cache is stale",
        "info: prefect.task_runs: told [SHOP_API_KEY]",
    ]


def test_a_projects_own_configuration_takes_effect(logging_project, tmp_path):
    ran = logging_project.pinfold("run", env={"LOG_FILE": tmp_path / "log"})
    logged = (tmp_path / "log").read_text().splitlines()
    assert [line for line in logged if line.startswith(("tasks", "prefect", "pinfold"))] == [
        "tasks.tools some detail",
        "tasks.tools the cache is stale",
    ]
    assert "stale" not in ran.stderr
