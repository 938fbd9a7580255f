"""Each private part of Prefect that Pinfold uses. One that fails after an upgrade names it."""

import asyncio
import inspect
import logging
import pkgutil
from datetime import UTC, datetime

import prefect
import pytest
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.configuration import DEFAULT_LOGGING_SETTINGS_PATH, load_logging_config
from prefect.logging.handlers import APILogWorker

from pinfold.prefect_api import internals


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("prefect.context:serialize_context", []),
        ("prefect.context:hydrated_context", ["serialized_context"]),
        ("prefect.context:SyncClientContext.get_or_create", []),
        ("prefect.events.worker:EventsWorker._drain", []),
        ("prefect.logging.handlers:APILogWorker._drain", []),
        ("prefect._internal.concurrency.services:_active_services.add", []),
        ("prefect.client.base:PrefectHttpxSyncClient._send_with_retry", ["send"]),
        ("prefect.client.base:PrefectHttpxAsyncClient._send_with_retry", ["send"]),
        ("prefect.utilities.timeout:timeout", ["seconds"]),
        ("prefect.server.api.server:create_app", ["ephemeral", "final"]),
    ],
)
def test_the_function_is_there_with_its_parameters(name, parameters):
    assert set(parameters) <= set(inspect.signature(pkgutil.resolve_name(name)).parameters)


def test_the_terminals_log_handlers_are_named_console_and_debug():
    handlers = load_logging_config(DEFAULT_LOGGING_SETTINGS_PATH)["handlers"]
    assert {name for name, each in handlers.items() if "stream" in each} == {"console", "debug"}
    internals.detach_console_logs()
    assert "console" not in [each.name for each in logging.root.handlers]


def test_the_background_services_log_nothing_to_the_terminal(capsys, monkeypatch):
    internals.detach_console_logs()
    monkeypatch.setattr(logging.root, "handlers", [])
    for service in EventsWorker(NullEventsClient, ()), APILogWorker():
        service._logger.warning("Still processing items")
    assert capsys.readouterr().err == ""


def test_a_flows_fn_hooks_and_timeout_can_be_replaced_on_a_copy():
    hooks = [name for name in inspect.signature(prefect.Flow).parameters if name.startswith("on_")]
    options = {name: [print] for name in hooks} | {"retries": 2, "timeout_seconds": 9}
    flow = prefect.Flow(lambda text="": "own", **options)

    plain = internals.without_side_effects(flow)
    assert (plain.retries, plain.timeout_seconds) == (0, None)
    assert [getattr(plain, f"{name}_hooks") for name in hooks] == [[]] * 5
    bound = internals.with_function(flow, lambda: "other")
    assert (bound.fn("x"), bound.retries, bound.on_failure_hooks) == ("other", 2, [print])
    assert flow.fn() == "own"


def test_parameter_schema_describes_a_function():
    def function(text: str): ...

    assert internals.openapi_schema(function)["required"] == ["text"]


def test_the_servers_schedules_give_their_dates():
    start, end = (datetime(2025, 1, day, tzinfo=UTC) for day in (1, 3))
    dates = asyncio.run(internals.schedule_dates(CronSchedule(cron="0 6 * * *"), start, end, 9))
    assert [(each.day, each.hour) for each in dates] == [(1, 6), (2, 6)]
