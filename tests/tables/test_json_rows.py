import json

import pytest

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.tables import json_rows, limits

ITEMS = [{"id": 7, "text": "é\u2028😀", "Tags": [1.5, None]}, {"id": "007", "text": ""}]
LINES = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in ITEMS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, needs=(), encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return list(tables.read(tmp_path / name, name=name, needs=needs))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
@pytest.mark.parametrize(
    "content", [LINES, LINES.replace("\n", "\r\n\r\n"), json.dumps(ITEMS, indent=2)]
)
def test_lines_and_lists_keep_their_values_under_either_ending(read, name, content, encoding):
    rows = read(name, content, encoding=encoding)
    assert [(row.id, row.fields) for row in rows] == [("7", ITEMS[0]), ("007", ITEMS[1])]


def test_a_list_longer_than_the_buffer_keeps_its_rows_and_lines(read):
    items = [{"text": "a" * size} for size in (10, 200_000, 65_000, 3, 70_000)]
    rows = read("t.json", json.dumps(items, indent=1))
    assert [row.fields for row in rows] == items
    assert [row.line for row in rows] == [2, 5, 8, 11, 14]


def test_only_the_id_and_needed_keys_are_respelt(read):
    (row,) = read("t.jsonl", '{"ID": 7.0, "Customer ID": 1, "Other Key": 2}', ["customer_id"])
    assert row == tables.Row("7", {"id": 7.0, "customer_id": 1, "Other Key": 2}, 1)


@pytest.mark.parametrize(("name", "content"), [("t.jsonl", ""), ("t.json", ""), ("t.json", "[ ]")])
def test_an_empty_file_has_no_rows(read, name, content):
    assert read(name, content, ["text"]) == []


@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"id": "1", "text": ""}', 'the id "1" is already on line 1'),
        ('{"id": null, "text": ""}', "the id is empty"),
        ('{"id": true, "text": ""}', "the id must be text or a whole number"),
        ('{"text": ""}', "this row has no id"),
        ('{"id": 2}', 'no column "text"'),
        ('{"id": 2, "Text": "", "TEXT": ""}', 'both "Text" and "TEXT"'),
        ('{"id": 2, "id": 3}', 'the key "id" is given twice'),
        ('{"text": NaN}', '"text" holds NaN'),
        ('{"text": [1e999]}', '"text" holds NaN or an infinite number'),
        ('{"text": "\\ud83d"}', '"text" holds half of a character'),
        ('{"text": "cut', "not valid JSON"),
        ('"text"', "a row must be an object"),
        pytest.param('{"a":' * 70 + "1" + "}" * 70, ".* nested over 64", id="deep"),
        pytest.param('{"a":' + "[" * 100_000, ".* nested over 64", id="very deep"),
        pytest.param('{"a":' + "9" * 5000 + "}", "a number has too many digits", id="long number"),
    ],
)
def test_a_fault_is_named_by_its_line(read, name, second, message):
    with pytest.raises(UsageError, match=f"^{name}:2: {message}"):
        read(name, '{"id": 1, "text": ""}\n' + second, ["text"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1, "tags": ["x"]}', ":1: this is one object, not a list"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', ':1: .* under "train" or "test"'),
        ('{"rows": [{"a": 1}],\n"rows": []}', ':2: the key "rows" is given twice'),
        ('{"rows": [{"a": 1},\n2]}', ":2: a row must be an object"),
        ('{"rows": [{"a": 1}]\n', ':2: not valid JSON; add the missing "," or "}"'),
        ('[{"a": 1},\n{"a": 2}', ':2: not valid JSON; add the missing "," or "]"'),
        ('[{"a": 1}]\n[{"a": 2}]', ":2: more follows the end of the list"),
    ],
)
def test_json_that_is_not_one_whole_list_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read("t.json", content)


@pytest.mark.parametrize(
    ("wrapper", "key"),
    [
        ({"version": 1, "examples": ITEMS}, "examples"),
        ({"errors": [], "data": {"rows": ITEMS, "labels": ["a"]}, "next": None}, "data.rows"),
        ({"authors": [{"name": "Ann"}], "examples": ITEMS}, "examples"),
    ],
)
def test_rows_are_found_under_the_one_key_that_holds_them(read, capsys, wrapper, key):
    rows = read("t.json", json.dumps(wrapper), ["text"], "utf-16")
    assert [row.fields for row in rows] == ITEMS
    assert capsys.readouterr().err == f't.json: reading the rows under "{key}"\n'


def test_an_empty_list_under_a_key_has_no_rows(read):
    assert read("t.json", '{"version": 1, "examples": []}', ["text"]) == []


def test_one_row_is_not_mistaken_for_the_list_inside_it(read):
    with pytest.raises(UsageError, match="this is one object"):
        read("t.json", '{"text": "Hi", "replies": [{"text": "Hello"}]}', ["text"])


@pytest.mark.parametrize("chunk", range(1, 12))
def test_rows_under_a_key_are_streamed_and_keep_their_lines(read, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    monkeypatch.setattr(limits, "MAX_ROW", 100)
    items = [{"n": number} for number in range(50)]
    rows = read("t.json", json.dumps({"v": 1.25e-30, "rows": items, "of": 123456}, indent=1))
    assert [(row.fields, row.line) for row in rows] == [(i, 4 + 3 * i["n"]) for i in items]


def test_a_huge_object_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW", 100)
    with pytest.raises(UsageError, match="over 100 characters"):
        read("t.json", json.dumps([{"a": [1] * 100}]))
