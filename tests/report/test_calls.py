import base64
import json

import pytest

from harness.documents import write_png
from pinfold import File
from pinfold.recording import inline_files
from pinfold.recording.json_values import to_json
from pinfold.records.recording import Call, Reply, ToolCall
from pinfold.report.calls import passages

PLACE = {"id": "1", "step": "s", "item": "i", "name": "m", "key": "k", "occurrence": 0}


@pytest.mark.parametrize(
    ("reply", "labels"),
    [
        (Reply(text="Yes", finish="stop"), ["reply"]),
        (Reply(finish="length"), ["reply"]),
        (Reply(tool_calls=[ToolCall(id="1", name="f", arguments="{}")], finish="x"), ["tool call"]),
        (Reply(native={"choices": []}), ["result"]),
    ],
)
def test_an_empty_reply_is_told_from_one_that_could_not_be_read(reply, labels):
    call = Call(kind="model", request=None, response=reply.model_dump(), seconds=0, **PLACE)
    assert [each.label for each in passages(call)] == labels


def test_attachments_are_described_whoever_sent_them(tmp_path):
    photo = File(write_png(tmp_path / "photo.png"))
    unnamed = f"image/png, {photo.size} bytes, sha256:{photo.sha256}"

    def attached(turn, files=None):
        request = {"messages": [{"role": "user", **turn}]}
        call = Call(kind="model", request=request, seconds=0, **PLACE)
        return [each.text for each in passages(call, files) if each.label == "attached"]

    assert attached({"text": "", "files": [{"field": "f", **photo}]}) == [f"photo.png, {unnamed}"]
    url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    for sent in url, inline_files.by_hash(url, ()):
        turn = {"content": [{"type": "image_url", "image_url": {"url": sent}}]}
        assert attached(turn) == [unnamed]
        assert attached(turn, {photo.sha256: photo}) == [f"photo.png, {unnamed}"]


def test_binary_data_is_left_out_and_text_that_only_looks_like_it_is_not():
    response = to_json({"scan": b"\xff" * 90_000, "gene": "ACGT" * 100})
    [result] = passages(Call(kind="tool", request=None, response=response, seconds=0, **PLACE))
    shown = json.loads(result.text)
    assert shown["scan"].endswith(", 90000 bytes>")
    assert shown["gene"] == "ACGT" * 100
