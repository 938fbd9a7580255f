"""A URL's query is part of a request that `http_client()` records."""

import asyncio
import json
from dataclasses import replace
from unittest import mock

import pytest

import pinfold
from harness.bench import GOOD, Bench
from pinfold.agents.adapters import http
from pinfold.models.client import Connections, ModelClient
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Recorder
from pinfold.secrets import Secrets
from pinfold.specs import RunSettings

HTTP = pinfold.http_client()
QUERIES = []


def look_up(item):
    for query in QUERIES:
        HTTP.get(f"{pinfold.model().base_url}/search?{query}")
    return GOOD


@pytest.fixture
def bench(tmp_path, endpoint):
    QUERIES[:] = ["q=a", "q=b"]
    return Bench(tmp_path, endpoint, function=look_up, instructions=None)


def as_released(request, body, adapter):
    return {"method": request.method, "path": request.url.path, "body": body}


def fork(bench):
    """The paths that a fork of the last item asks the server for."""
    bench.endpoint.requests.clear()
    models = ModelClient(RunSettings(), bench.catalog.pointers, Connections())
    recorder = replace(Recorder([].append, Secrets({})), borrowed=True)
    [outcome] = asyncio.run(bench._answer(models, bench.calls, recorder, together=False))
    assert outcome.output == GOOD
    return [request.path for request in bench.endpoint.requests]


def test_a_changed_query_is_a_live_call_in_a_fork_and_a_divergence_in_a_replay(bench):
    bench.ask()
    assert fork(bench) == []
    QUERIES[1] = "q=c"
    assert fork(bench) == ["/v1/search?q=c"]
    with pytest.raises(Diverged):
        bench.replay()


def test_a_recording_with_no_queries_replays_and_lends_no_reply_to_a_fork(bench):
    with mock.patch.object(http, "_as_recorded", as_released):
        outcome = bench.ask()
    assert bench.replay() == [outcome]
    QUERIES[1] = "q=c"
    assert fork(bench) == ["/v1/search?q=a", "/v1/search?q=c"]


def ask_model(item):
    HTTP.post(f"{pinfold.model().base_url}/chat/completions?{QUERIES[0]}", json={"messages": []})
    return GOOD


def test_such_a_recording_still_lends_a_reply_that_the_body_decides(tmp_path, endpoint):
    QUERIES[:] = ["api-version=1"]
    bench = Bench(tmp_path, endpoint, function=ask_model, instructions=None)
    with mock.patch.object(http, "_as_recorded", as_released):
        bench.ask()
    assert fork(bench) == []
    QUERIES[:] = ["api-version=1&mode=other"]
    assert len(fork(bench)) == 1


def test_a_key_in_the_query_is_not_stored_and_a_replay_needs_none(bench):
    QUERIES[:] = [f"key={'k' * 30}&api_key=short&page_token=2"]
    outcome = bench.ask()
    assert json.dumps(bench.calls[0].request["query"]) == '{"page_token": ["2"]}'
    QUERIES[:] = ["key=none&api_key=none&page_token=2"]
    assert bench.replay() == [outcome]
