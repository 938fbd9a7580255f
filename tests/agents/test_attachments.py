"""Files that an agent sees, on their way to a model and into the recording."""

import base64
import json
import re
import shutil
from unittest import mock

import openai
import pytest
from pydantic_ai import Agent, BinaryContent

import pinfold
from harness.bench import GOOD, Bench
from harness.documents import SCAN, write_docx, write_pdf, write_png
from harness.endpoint import Fail, Raw
from pinfold import File
from pinfold.documents import UnreadableDocument, images
from pinfold.errors import UsageError
from pinfold.items import Item
from pinfold.models.client import ModelClient
from pinfold.models.unwrapping import objects_in

PDF, PNG = "application/pdf", "image/png"


@pytest.fixture
def photo(tmp_path):
    return File(write_png(tmp_path / "photo.png"))


@pytest.fixture
def scan(tmp_path):
    return File(write_pdf(tmp_path / "scan.pdf", SCAN, SCAN, SCAN))


@pytest.fixture
def sizes():
    """The size that the throttle is told for each request."""
    with mock.patch.object(ModelClient, "call", autospec=True, side_effect=ModelClient.call) as spy:
        yield lambda: [call.args[2] for call in spy.call_args_list]


def encoded(file):
    return base64.b64encode(file.read_bytes()).decode()


def holds_bytes_of(calls, file):
    stored = "".join(call.model_dump_json() for call in calls)
    return encoded(file)[16:48] in stored.replace("-", "+").replace("_", "/")


def any_api(request):
    """The good answer, in the form of the API that was asked."""
    if "/responses" in request.path:
        call = {"type": "function_call", "call_id": "1", "name": "final_result"}
        head = {"id": "r", "object": "response", "created_at": 1, "status": "completed"}
        return Raw(head | {"model": "it", "output": [call | {"arguments": json.dumps(GOOD)}]})
    if "/converse" in request.path:
        content = [{"toolUse": {"toolUseId": "1", "name": "final_result", "input": GOOD}}]
        usage = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
        message = {"role": "assistant", "content": content}
        return Raw({"output": {"message": message}, "stopReason": "tool_use", "usage": usage})
    if "generateContent" in request.path:
        parts = [{"functionCall": {"name": "final_result", "args": GOOD}}]
        content = {"role": "model", "parts": parts}
        return Raw({"candidates": [{"content": content, "finishReason": "STOP"}]})
    return GOOD


def files_sent(request):
    """Each image or document part of a body: its name in that API, its type and its bytes."""
    for part in objects_in(request.body):
        match part:
            case (
                {"type": "image_url" as kind, "image_url": {"url": url}}
                | {"type": "file" as kind, "file": {"file_data": url}}
                | {"type": "input_image" as kind, "image_url": url}
                | {"type": "input_file" as kind, "file_data": url}
            ):
                media_type, data = re.fullmatch("data:(.+);base64,(.+)", url).groups()
            case {"type": kind, "source": {"media_type": media_type, "data": data}}:
                pass
            case {"image": {"format": "png", "source": {"bytes": data}}}:
                kind, media_type = "image", PNG
            case {"document": {"format": "pdf", "source": {"bytes": data}}}:
                kind, media_type = "document", PDF
            case {"inlineData": {"data": data} as inline}:
                kind, media_type = "inlineData", inline.get("mimeType") or inline["mime_type"]
            case _:
                continue
        yield kind, media_type, base64.urlsafe_b64decode(data)


AZURE = {"name": "gpt-4.1", "api_version": "2025-04-01-preview"}
APIS = {
    "chat": ({}, "image_url", "file"),
    "responses": ({"name": "gpt-4.1", "base_url": None}, "input_image", "input_file"),
    "azure chat": (AZURE | {"provider": "azure"}, "image_url", None),
    "azure responses": (AZURE | {"provider": "azure-responses"}, "input_image", "input_file"),
    "anthropic": ({"provider": "anthropic"}, "image", "document"),
    "google": ({"provider": "google", "name": "gemini-2.5-flash"}, "inlineData", "inlineData"),
    "bedrock": ({"provider": "bedrock", "name": "amazon.nova-pro-v1:0"}, "image", "document"),
}


@pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")
@pytest.mark.parametrize("api", APIS)
def test_an_image_and_a_pdf_reach_each_api_and_not_the_recording(
    tmp_path, endpoint, monkeypatch, photo, scan, api
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{endpoint.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-planted-0123456789abcdef")
    pointer, image, document = APIS[api]
    bench = Bench(tmp_path, endpoint, pointer=pointer | {"output_mode": "tool"}, sees=["files"])
    files = [photo, scan] if document else [photo]
    endpoint.script = any_api
    bench.agent.check_files(Item("1", {"files": files}), ())
    outcome = bench.ask(item={"files": files})

    assert (outcome.failure, outcome.output) == (None, GOOD)
    expected = [(image, PNG, photo.read_bytes()), (document, PDF, scan.read_bytes())]
    assert list(files_sent(endpoint.requests[0])) == expected[: len(files)]
    assert not any(holds_bytes_of(bench.calls, file) for file in files)
    assert photo.sha256 in bench.calls[0].model_dump_json()
    for file in files:
        (tmp_path / file.name).unlink()
    assert bench.replay() == [outcome]


def test_the_key_follows_the_content_and_a_repair_sends_the_file_again(tmp_path, endpoint, photo):
    bench = Bench(tmp_path, endpoint, sees=["file"], message="Judge {{ item.file }}.")
    bench.ask({"label": "odd"}, GOOD, item={"file": photo})
    assert [len(list(files_sent(each))) for each in endpoint.requests] == [1, 1]
    assert endpoint.requests[0].text == "Judge photo.png."

    key = bench.calls[0].key
    bench.ask(item={"file": File(write_png(tmp_path / "photo.png", colour=(0, 0, 255)))})
    assert bench.calls[0].key != key


def test_only_a_file_at_the_top_of_a_seen_field_is_sent(tmp_path, endpoint, photo, scan):
    bench = Bench(tmp_path, endpoint, sees=["members", "imitation"])
    bench.ask(item={"members": [{"file": photo}], "imitation": dict(photo), "unseen": scan})
    [request] = endpoint.requests
    assert not list(files_sent(request))
    assert json.loads(request.text) == {"members": [{"file": "photo.png"}], "imitation": photo}


def test_a_text_document_goes_as_text_and_is_named_only_among_several(tmp_path, endpoint):
    (tmp_path / "note.md").write_text("# Note")
    note, letter = File(tmp_path / "note.md"), File(write_docx(tmp_path / "a.docx", "Dear Ada"))
    bench = Bench(tmp_path, endpoint, pointer={"accepts": []}, sees=["file", "text"])
    bench.ask_each([{"file": each, "text": "Well?"} for each in (note, [note, letter])])

    assert [each.body["messages"][-1]["content"] for each in endpoint.requests] == [
        "# Note\n\nWell?",
        "file: note.md\n\n# Note\n\nfile: a.docx\n\nDear Ada\n\nWell?",
    ]
    assert "Dear Ada" not in repr(bench.calls)


def test_a_bad_file_errors_its_own_item_by_name_and_is_not_sent(tmp_path, endpoint, photo, scan):
    written = {
        "empty.png: is empty": b"",
        "half.png: is damaged": photo.read_bytes()[:-20],
        "half.pdf: is damaged": scan.read_bytes()[:300],
        "fake.jpg: is damaged, or of a type": b"<html>Not found</html>",
        "big.png: has 5,000 bytes": photo.read_bytes().ljust(5000),
        "shut.pdf: is encrypted": write_pdf(tmp_path / "it", "Total", password="x").read_bytes(),
    }
    paths = [tmp_path / message.partition(":")[0] for message in written]
    for path, content in zip(paths, written.values(), strict=True):
        path.write_bytes(content)
    bench = Bench(tmp_path, endpoint, pointer={"max_file_bytes": 4000}, sees=["file"])
    *failed, good = outcomes = bench.ask_each([{"file": f} for f in [*map(File, paths), photo]])

    for message, outcome in zip(written, failed, strict=True):
        assert message in outcome.failure.message
    assert (good.output, len(endpoint.requests)) == (GOOD, 1)
    for path in paths:
        path.unlink()
    assert bench.replay() == outcomes


@pytest.mark.parametrize(
    ("media_type", "data"),
    [
        ("image/jpeg", b"\xff\xd8\xff\xe1\0\4\xff\xd9\xff\xda\0\2scan\xff\xd9"),
        ("image/gif", b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"),
        ("image/webp", b"RIFF\x16\0\0\0WEBPVP8L\x0a\0\0\0/\0\0\0\x10\7\x10\x11\x11\x88"),
    ],
    ids=["jpeg", "gif", "webp"],
)
def test_an_image_that_is_cut_short_is_told_from_a_whole_one(media_type, data):
    images.check_whole(data, media_type, "it")
    with pytest.raises(UnreadableDocument, match="it: is damaged"):
        images.check_whole(data[:-2], media_type, "it")


@pytest.mark.parametrize(
    ("pointer", "message"),
    [
        ({"provider": "local"}, r"default\.yaml:1: scripted cannot take an image, such as photo"),
        ({"name": "o3-mini-2025-01-31"}, 'list image in "accepts"'),
        ({"accepts": ["image"]}, r"cannot take a PDF, such as scan\.pdf; .*file\.text\(\)"),
        (AZURE | {"provider": "azure"}, 'set "provider" to azure-responses'),
        ({"fallback": ["spare"]}, r"spare\.yaml:1: gpt-3\.5-turbo cannot take an image"),
    ],
)
def test_a_model_that_cannot_take_a_file_is_refused(
    tmp_path, endpoint, photo, scan, pointer, message
):
    spare = {"artifacts/models/spare.yaml": {"provider": "openai", "name": "gpt-3.5-turbo"}}
    bench = Bench(tmp_path, endpoint, pointer=pointer, sees=["files"], files=spare)
    with pytest.raises(UsageError, match=message):
        bench.agent.check_files(Item("1", {"files": [photo, scan]}), ["spare"])


def test_the_throttle_counts_a_file_by_its_pages(tmp_path, endpoint, photo, scan, sizes):
    Bench(tmp_path, endpoint, sees=["file"]).ask_each([{"file": photo}, {"file": scan}])
    assert [size // 6000 for size in sizes()] == [1, 3]


def ask_through_the_sdk(content):
    model = pinfold.model()
    client = openai.OpenAI(
        base_url=model.base_url, api_key=model.api_key, http_client=pinfold.http_client()
    )
    messages = [{"role": "user", "content": content}]
    reply = client.chat.completions.create(model=model.name, messages=messages)
    return reply.choices[0].message.content


def as_data_url(item):
    url = f"data:{item['file'].media_type};base64,{encoded(item['file'])}"
    return ask_through_the_sdk([{"type": "image_url", "image_url": {"url": url}}])


def as_wrapped_base64(item):
    return ask_through_the_sdk(f"Read:\n{base64.encodebytes(item['file'].read_bytes()).decode()}")


def as_binary_content(item):
    file, agent = item["file"], Agent(capabilities=[pinfold.capability()])
    return agent.run_sync([BinaryContent(file.read_bytes(), media_type=file.media_type)]).output


@pytest.mark.parametrize("function", [as_data_url, as_wrapped_base64, as_binary_content])
def test_a_file_that_a_function_sends_is_recorded_by_hash(tmp_path, endpoint, sizes, function):
    large = write_png(tmp_path / "large.png")
    large.write_bytes(large.read_bytes() + bytes(range(256)) * 2000)
    (tmp_path / "note.txt").write_text("A note that no signature marks as a file. " * 3)
    files = [File(large), File(tmp_path / "note.txt")]
    bench = Bench(tmp_path, endpoint, instructions=None, function=function, sees=["file"])
    outcomes = bench.ask_each([{"file": file} for file in files])

    assert [each.output for each in outcomes] == [GOOD, GOOD]
    assert len(json.dumps(endpoint.requests[0].body)) > files[0].size
    for call, file in zip(bench.calls, files, strict=True):
        assert file.sha256 in json.dumps(call.request)
        assert not holds_bytes_of([call], file)
    assert sizes()[0] // 6000 == 1
    assert bench.replay() == outcomes


def test_a_file_that_an_error_quotes_is_not_recorded(tmp_path, endpoint, photo):
    bench = Bench(tmp_path, endpoint, sees=["file"])
    quoted = Fail(400, message=f"Bad input data:image/png;base64,{encoded(photo)[:61]}")
    assert "base64,<file sha256:" in bench.ask(quoted, item={"file": photo}).failure.message
    assert not holds_bytes_of(bench.calls, photo)


@pytest.mark.slow
def test_a_run_over_a_folder_is_refused_or_sends_it_and_replays(project, endpoint):
    files = [
        File(write_png(project.root / "data/scans/a.png")),
        File(write_pdf(project.root / "data/scans/b.pdf", SCAN)),
    ]
    project.edit("artifacts/agents/classify.yaml", "sees: [text]", "sees: [file]")
    project.point_at(endpoint, accepts=["image"])
    refused = project.pinfold("run", "--input", "data/scans", status=2)
    assert "cannot take a PDF, such as b.pdf" in refused.stdout
    assert not endpoint.requests

    project.point_at(endpoint)
    run = project.json("run", "--input", "data/scans")
    sent = {data for request in endpoint.requests for *_, data in files_sent(request)}
    assert sent == {file.read_bytes() for file in files}
    shutil.rmtree(project.root / "data/scans")
    assert "identical" in project.pinfold("replay", run["run_id"]).stdout
    assert "<file b.pdf>" in project.pinfold("show", run["run_id"], "--item", "b.pdf").stdout
