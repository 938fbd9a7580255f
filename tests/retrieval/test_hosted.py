"""Indexes whose vectors come from a hosted embedder, through each provider's own SDK."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pinfold
from harness import building
from harness.bench import GOOD, Bench
from harness.endpoint import Fail, Raw
from pinfold.agents.agent import Agent
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import UsageError
from pinfold.retrieval import Index

WORDS = ("refund", "parcel", "password")
DOCS = "id,text\n" + "".join(f"{word},About a {word}.\n" for word in WORDS)
POINTER = "artifacts/models/embed.yaml"
SMALL = {"provider": "openai", "name": "text-embedding-3-small"}
PARCEL = {"text": "Where is my parcel?"}


def vector(text):
    return [3.0 * (word in text) for word in WORDS] + [1.0]


def provider(request, usage=True):
    body = request.body
    if "chat/completions" in request.path:
        return GOOD
    if "inputText" in body:
        counted = {"x-amzn-bedrock-input-token-count": "5"}
        return Raw({"embedding": vector(body["inputText"])}, headers=counted)
    if "requests" in body:
        texts = [each["content"]["parts"][0]["text"] for each in body["requests"]]
        return Raw({"embeddings": [{"values": vector(text)} for text in texts]})
    data = [{"index": n, "embedding": vector(text)} for n, text in enumerate(body["input"])]
    tokens = {"prompt_tokens": 5 * len(data), "total_tokens": 5 * len(data)}
    return Raw({"data": data, "model": body["model"]} | ({"usage": tokens} if usage else {}))


def search(item):
    return GOOD if pinfold.index("kb").search(item["text"], 1)[0]["id"] == "parcel" else {}


def bench_with(root, endpoint, embedder=SMALL, docs=DOCS, script=provider, **spec):
    endpoint.script = script
    files = {
        POINTER: {"base_url": endpoint.url} | embedder,
        "artifacts/indexes/kb.yaml": {"source": "kb.csv", "search": "dense", "model": "embed"},
        "kb.csv": docs,
    }
    retrieve = {"index": "kb", "query": "{{ item.text }}", "k": 1}
    spec = spec or {"retrieve": retrieve, "prompt": "{{ retrieved[0].id }}"}
    return Bench(root, endpoint, files=files, **spec)


@pytest.mark.parametrize(
    ("embedder", "priced"),
    [
        (SMALL, True),
        (SMALL | {"provider": "azure", "api_version": "2024-10-21"}, True),
        ({"provider": "bedrock", "name": "amazon.titan-embed-text-v2:0"}, True),
        ({"provider": "google", "name": "gemini-embedding-001"}, False),
    ],
    ids=["openai", "azure", "bedrock", "google"],
)
def test_a_query_is_embedded_recorded_and_not_sent_in_a_replay(
    tmp_path, endpoint, embedder, priced
):
    bench = bench_with(tmp_path, endpoint, embedder)
    outcome = bench.ask(item=PARCEL)

    assert (outcome.output, endpoint.requests[-1].system) == (GOOD, "parcel")
    assert [(call.kind, call.name) for call in bench.calls] == [
        ("model", "embed"),
        ("retrieval", "kb"),
        ("model", "default"),
    ]
    for cost in bench.built.cost, bench.calls[0].response["cost"]:
        assert cost > 0 if priced else cost is None
    assert (outcome.usage.model_calls, outcome.answered_by) == (2, ["scripted-2026-01-01"])
    assert (bench.replay(), len(endpoint.requests)) == ([outcome], 2)


def test_a_function_searches_it_too_and_pays_for_the_query(tmp_path, endpoint):
    embedder = SMALL | {"price": {"input": 2, "output": 0}}
    bench = bench_with(tmp_path, endpoint, embedder, instructions=None, function=search)
    outcome = bench.ask(item=PARCEL)
    assert (outcome.output, outcome.usage.cost) == (GOOD, 5 * 2 / 1e6)


def test_a_build_sends_batches_retries_and_pays_only_for_new_texts(tmp_path, endpoint):
    docs = "id,text\n" + "".join(f"{n},Text {n}\n" for n in range(100))

    def throttled_once(request):
        return provider(request) if endpoint.requests[1:] else Fail(429, {"Retry-After": "0"})

    bench_with(tmp_path, endpoint, docs=docs, script=throttled_once)
    again = bench_with(tmp_path, endpoint, docs=docs + "new,Another\n")
    assert [len(each.body["input"]) for each in endpoint.requests] == [64, 64, 36, 1]
    assert again.built.embedded == 1


def test_a_reply_with_no_usage_has_an_unknown_cost(tmp_path, endpoint):
    bench = bench_with(tmp_path, endpoint, script=lambda request: provider(request, usage=False))
    assert bench.built.cost is None
    assert bench.ask(item=PARCEL).usage.calls_without_usage == 1


def test_a_query_with_no_vector_or_one_of_another_length_errors_its_item(tmp_path, endpoint):
    bench = bench_with(tmp_path, endpoint)
    for vectors, message in ([[1, 0], [0, 1]], "a vector for each"), ([[1, 0]], "2 dimensions"):
        reply = Raw({"model": "it", "data": [{"embedding": each} for each in vectors]})
        assert message in bench.ask(reply, retries=0).failure.message


def test_an_index_of_another_embedder_is_refused(tmp_path, endpoint):
    bench_with(tmp_path, endpoint)
    pointer = json.loads((tmp_path / POINTER).read_text())

    def require(**changes):
        (tmp_path / POINTER).write_text(json.dumps(pointer | changes))
        Agent(tmp_path, Catalog.read(tmp_path), "it", {}).require_index("kb", "")

    require(price={"input": 1, "output": 0})
    with pytest.raises(UsageError, match=r'embed\.yaml:1: .*kb\.zip was built with another "name"'):
        require(name="text-embedding-3-large")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"provider": "local"}, "does not embed"), ({"fallback": ["default"]}, 'remove "fallback"')],
)
def test_a_pointer_that_cannot_serve_an_index_is_refused(tmp_path, endpoint, change, message):
    with pytest.raises(UsageError, match=message):
        bench_with(tmp_path, endpoint, SMALL | change)


def test_the_pointer_must_be_a_dep_of_the_index_stage(project, endpoint, caplog):
    endpoint.script = provider
    building.add_index(project)
    project.append("artifacts/indexes/examples.yaml", "search: hybrid\nmodel: embed\n")
    project.write(POINTER, json.dumps(SMALL | {"base_url": endpoint.url}))
    with caplog.at_level("INFO", "pinfold"):
        assert f"{POINTER}; add it to the deps of the index stage" in building.refusal(project)
    assert "2 newly embedded for $0.0000002" in caplog.text

    project.edit("dvc.yaml", "[artifacts/indexes,", f"[artifacts/indexes, {POINTER},")
    assert POINTER in [file.path for file in building.build(project).files]


def test_format_2_is_written_for_it_and_a_stored_one_is_read(tmp_path, endpoint):
    bench_with(tmp_path, endpoint)
    for path in tmp_path / "build/indexes/kb.zip", Path(__file__).with_name("format-2.zip"):
        assert json.loads(zipfile.Path(path, "index.json").read_text())["format"] == 2
        index = Index(path)
        assert (index.hosted.pointer, index.hosted.model["name"]) == ("embed", SMALL["name"])
        [hit] = index.search("parcel", 1, np.array([0, 1, 0, 0], "<f4").tobytes())
        assert (hit["id"], hit["score"]) == ("parcel", 0.948683)
        with pytest.raises(UsageError, match="has a hosted embedder"):
            index.search("parcel", 1)


@pytest.mark.slow
def test_a_run_builds_the_index_again_for_a_changed_pointer_and_replays(project, endpoint):
    endpoint.script = provider
    building.add_index(project)
    project.append("artifacts/indexes/examples.yaml", "search: hybrid\nmodel: embed\n")
    project.edit("dvc.yaml", "[artifacts/indexes,", f"[artifacts/indexes, {POINTER},")
    project.write(POINTER, json.dumps(SMALL | {"base_url": endpoint.url}))
    project.build()
    project.edit(POINTER, "small", "large")
    project.items(["Lovely."])
    run = project.json("run")

    asked = [(each.body["model"], each.body.get("input")) for each in endpoint.requests]
    assert asked[-3:-1] == [
        ("text-embedding-3-large", ["lovely", "dreadful"]),
        ("text-embedding-3-large", ["Lovely."]),
    ]
    assert run["usage"]["model_calls"] == 2
    assert "identical" in project.pinfold("replay", run["run_id"]).stdout
    assert len(endpoint.requests) == len(asked)
