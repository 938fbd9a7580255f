import pytest

from pinfold.records.recording import Call, Reply, ToolCall
from pinfold.report.calls import passages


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
    place = {"id": "1", "step": "s", "item": "i", "name": "m", "key": "k", "occurrence": 0}
    call = Call(kind="model", request=None, response=reply.model_dump(), seconds=0, **place)
    assert [each.label for each in passages(call)] == labels
