"""The `local` provider, on the real model."""

import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import gguf
import httpx
import numpy as np
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tokenizers import Tokenizer

from pinfold.errors import UsageError
from pinfold.models import weights
from pinfold.models.local import gguf_conversion, llama_server
from pinfold.specs import Pointer

MODEL = Pointer(
    provider="local",
    name="HuggingFaceTB/SmolLM2-360M-Instruct",
    revision="a10cc1512eabd3dde888204e902eca88bddb4951",
    sha256="e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e",
)


@pytest.fixture(scope="module")
def endpoint() -> llama_server.Endpoint:
    return llama_server.serve(MODEL)


@pytest.fixture(scope="module")
def source() -> weights.Fetched:
    return weights.fetch(MODEL, gguf_conversion.WEIGHTS, gguf_conversion.COMPANIONS)


@pytest.fixture(scope="module")
def converted(source: weights.Fetched) -> Path:
    return gguf_conversion.to_gguf(source, MODEL.name)


@pytest.fixture
def tiny(source: weights.Fetched, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A folder with the real model's settings and one small tensor, and an empty cache."""
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))
    for name in gguf_conversion.COMPANIONS:
        (tmp_path / name).write_bytes((source.folder / name).read_bytes())
    entry = {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]}
    header = json.dumps({"model.norm.weight": entry}).encode()
    data = np.arange(4, dtype="<f2").tobytes()
    (tmp_path / gguf_conversion.WEIGHTS).write_bytes(
        len(header).to_bytes(8, "little") + header + data
    )
    return tmp_path


def post(endpoint: llama_server.Endpoint, path: str, **body: object) -> Any:
    url = endpoint.base_url.removesuffix("/v1") + path
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    response = httpx.post(url, json=body, headers=headers, timeout=300, trust_env=False)
    return response.raise_for_status().json()


def convert(folder: Path) -> Path:
    pointer = Pointer(provider="local", name=str(folder))
    return gguf_conversion.to_gguf(weights.fetch(pointer, gguf_conversion.WEIGHTS), "tiny")


def edit(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_the_model_answers_in_the_schema_under_the_pointers_name(
    endpoint: llama_server.Endpoint,
) -> None:
    class Capital(BaseModel):
        city: Literal["Berlin", "Madrid", "Paris", "Rome"]

    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.api_key)
    agent = Agent(OpenAIChatModel("any", provider=provider), output_type=NativeOutput(Capital))
    result = agent.run_sync("What is the capital of France?", model_settings={"temperature": 0})
    assert result.output.city == "Paris"
    assert result.response.model_name == MODEL.name


def test_pointers_to_the_same_weights_share_one_server(endpoint: llama_server.Endpoint) -> None:
    assert llama_server.serve(MODEL.model_copy(update={"settings": {"temperature": 1}})) is endpoint
    assert endpoint.context == 8192


def test_the_server_is_on_loopback_and_wants_its_key(endpoint: llama_server.Endpoint) -> None:
    assert endpoint.base_url.startswith("http://127.0.0.1:")
    response = httpx.post(f"{endpoint.base_url}/chat/completions", json={}, trust_env=False)
    assert response.status_code == 401
    assert endpoint.api_key not in repr(endpoint)


def test_a_reply_does_not_depend_on_what_ran_before(endpoint: llama_server.Endpoint) -> None:
    def reply(question: str) -> Any:
        messages = [{"role": "user", "content": question}]
        settings = {"temperature": 0, "max_tokens": 4, "logprobs": True}
        return post(endpoint, "/v1/chat/completions", messages=messages, **settings)["choices"]

    fresh = reply("Name a colour of the sea.")
    assert reply("Name a colour of the sea.") == fresh
    reply("Name a colour that you like.")
    assert reply("Name a colour of the sea.") == fresh


def test_text_becomes_the_tokens_that_the_model_was_trained_on(
    endpoint: llama_server.Endpoint, source: weights.Fetched
) -> None:
    with (Path(__file__).parents[2] / "data/examples.csv").open(encoding="utf-8") as table:
        tickets = "\n".join(row["text"] for row in csv.DictReader(table))
    reference = Tokenizer.from_file(str(source.folder / "tokenizer.json")).compile()
    for text in (
        tickets,
        "Order #48213 cost €1,299.50 on 2024-03-07, or ½ of ٣ x²",
        "  two  spaces,\ta tab,\r\n\n\nblank lines\u00a0and a tail   ",
        "I'm sure they'LL say it's   42 o’clock",  # noqa: RUF001
        "Größe, naïve, e\u0301, Привет, 你好世界, مرحبا, 👩‍👩‍👧 🎉",
        'def f(x):\n    return {"a": [x**2, None]}  # why?',
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n",
        "control\x00\x04\x1b[0m characters",
    ):
        tokens = post(endpoint, "/tokenize", content=text, add_special=True)["tokens"]
        assert tokens == list(reference.encode(text).ids), text


def test_a_process_is_silent_keeps_its_signals_and_exits_in_mid_request(converted: Path) -> None:
    script = """
import http.client, json, signal, sys
from pinfold.models.local import llama_server
from pinfold.specs import Pointer

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
signal.signal(signal.SIGINT, signal.default_int_handler)
endpoint = llama_server.serve(Pointer(provider="local", name=sys.argv[1], file=sys.argv[2]))
endless = {"prompt": "Once", "ignore_eos": True}
calls = [http.client.HTTPConnection(endpoint.base_url.split("/")[2]) for _ in range(2)]
for call, stream in zip(calls, (True, False)):
    body = json.dumps(endless | {"stream": stream})
    call.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {endpoint.api_key}"})
    if stream:
        response = call.getresponse()
        assert response.readline().startswith(b"data:")
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGTERM)
"""
    command = [sys.executable, "-c", script, str(converted.parent), converted.name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (7, "", "")


def test_a_file_that_is_not_gguf_is_refused_by_name(tmp_path: Path) -> None:
    (tmp_path / "broken.gguf").write_text("not a model")
    with pytest.raises(UsageError, match=r"could not load .*broken\.gguf"):
        llama_server.serve(Pointer(provider="local", name=str(tmp_path), file="broken.gguf"))


def test_racing_callers_convert_once(tiny: Path, capsys: pytest.CaptureFixture[str]) -> None:
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(convert, [tiny] * 8))
    assert capsys.readouterr().err == "Converting tiny for llama.cpp, once.\n"
    assert path.read_bytes()[:4] == gguf.GGUF_MAGIC.to_bytes(4, "little")


def test_a_changed_chat_template_is_converted_anew(tiny: Path) -> None:
    before = convert(tiny)
    edit(tiny / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    assert convert(tiny) != before


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("config.json", {"model_type": "qwen2"}, "qwen2"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"vocab_size": 10}, "more tokens"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "pre-tokenizer"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "byte-level BPE"),
        ("tokenizer_config.json", {"chat_template": None}, "chat_template"),
    ],
)
def test_what_a_conversion_would_lose_is_refused(
    tiny: Path, file: str, changes: dict[str, object], reason: str
) -> None:
    edit(tiny / file, **changes)
    with pytest.raises(UsageError, match=rf'{reason}.*name its \.gguf in "file"'):
        llama_server.serve(Pointer(provider="local", name=str(tiny)))


@pytest.mark.parametrize("length", [0, 20, -2])
def test_weights_that_are_cut_short_are_refused(tiny: Path, length: int) -> None:
    path = tiny / gguf_conversion.WEIGHTS
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UsageError, match="cannot be converted"):
        convert(tiny)
    assert not list(tiny.glob("cache/gguf/*.gguf"))
