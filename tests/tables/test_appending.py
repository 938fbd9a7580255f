import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.tables.appending import EditableTable

NEW = {"id": "n", "text": "é, ok", "expected": None, "todo": "x"}


def append(path, rows=(NEW,), encoding=None):
    EditableTable(path, path.name, ["text"], encoding).append(list(rows))
    return [row.fields for row in tables.read(path, needs=["text"], encoding=encoding)]


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "t.csv",
            'Année\r\n\r\nID;Text;Expected\r\n"1";"a\r\nb";"p"\r\n\r\n2;c;q',
            'Année\r\n\r\nID;Text;Expected;todo\r\n"1";"a\r\nb";"p";\r\n\r\n2;c;q;\r\n'
            'n;"é, ok";;x\r\n',
        ),
        (
            "t.tsv",
            'id\ttext\texpected\n1\t"à" b\tp\n',
            'id\ttext\texpected\ttodo\n1\t"à" b\tp\t\nn\té, ok\t\tx\n',
        ),
    ],
)
def test_a_delimited_file_keeps_its_bytes_dialect_and_encoding(
    tmp_path, name, before, after, codec
):
    mark = "\ufeff" * (codec == "utf-16-be")
    (path := tmp_path / name).write_bytes((mark + before).encode(codec))
    append(path)
    assert path.read_bytes() == (mark + after).encode(codec)


ROW = '{"id": "n", "text": "é, ok", "expected": null, "todo": "x"}'
OLD = '{ "id":1,"text":"a", "n": 1.50}'


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("t.jsonl", OLD, f"{OLD}\n{ROW}\n"),
        ("t.json", f"{OLD}\r\n{OLD.replace('1,', '2,')}\r\n", None),
        ("t.json", f"[{OLD}]", f"[{OLD},{ROW}]"),
        ("t.json", f"[\r\n {OLD},\r\n]", f"[\r\n {OLD},\r\n {ROW},\r\n]"),
        ("t.json", f'{{"rows": [{OLD}], "z": [1]}}', f'{{"rows": [{OLD},{ROW}], "z": [1]}}'),
        (
            "t.json",
            json.dumps([{"id": 1, "text": "a"}], indent=4),
            json.dumps([{"id": 1, "text": "a"}, NEW], indent=4, ensure_ascii=False),
        ),
        ("t.json", "", f"[\n  {ROW}]\n"),
        ("t.csv", "", 'id,text,expected,todo\nn,"é, ok",,x\n'),
        (
            "t.csv",
            "text, id\na, 1\n\x1a",
            'text, id, expected, todo\na, 1, , \n"é, ok", n, , x\n\x1a',
        ),
    ],
)
def test_rows_are_laid_out_as_the_file_s_own_even_if_it_is_gzipped(tmp_path, name, before, after):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(before.encode()))
    append(path)
    assert gzip.decompress(path.read_bytes()).decode() == (after or f"{before}{ROW}\r\n")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(texts=st.lists(st.text('ab ,;"\n\t=é', min_size=1), min_size=1, max_size=3))
def test_any_text_is_read_back_and_none_is_a_formula(tmp_path_factory, texts):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("id,text\n0,a\n")
    found = append(path, [{"id": str(n), "text": text} for n, text in enumerate(texts, 1)])
    assert [row["text"].removeprefix("'") for row in found] == ["a", *texts]
    assert not any(row["text"].lstrip().startswith("=") for row in found)


def test_a_negative_number_is_no_formula(tmp_path):
    texts = ["-5.20", "+44 (0)20 7946", "-2+cmd|' /C calc'!A0", "@SUM(A1)"]
    found = append(tmp_path / "t.csv", [{"text": text} for text in texts])
    assert [row["text"] for row in found] == [*texts[:2], *(f"'{each}" for each in texts[2:])]


@pytest.mark.parametrize(
    ("name", "content", "text", "message"),
    [
        ("t.csv", "id,text\n1,café\n".encode("cp1252"), "日本", "is in cp1252, which has no '日'"),
        ("t.tsv", b'id\ttext\n1\t"a" b\n', "a\nb", "cannot hold a tab or a line break"),
        ("t.csv", b"id,text\n1,a\n", "a\0", "cannot hold the new rows"),
    ],
)
def test_a_table_that_cannot_hold_a_row_is_unchanged(tmp_path, name, content, text, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        append(path, [{"id": "n", "text": text}])
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (content, [path])


def test_an_edit_made_meanwhile_is_not_overwritten(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,text\n1,a\n")
    table = EditableTable(path, "t.csv")
    path.write_text("id,text\n1,b\n")
    with pytest.raises(UsageError, match="was edited meanwhile"):
        table.append([NEW])


def test_parquet_keeps_its_types_metadata_and_compression(tmp_path):
    fields = [("id", "int16"), ("Text", "large_string"), pyarrow.field("expected", "bool", False)]
    schema = pyarrow.schema(fields, {"made": "here"})
    old = pyarrow.table([[1], ["a"], [True]], schema=schema)
    pyarrow.parquet.write_table(old, path := tmp_path / "t.parquet", compression="zstd")
    with pytest.raises(UsageError, match='the column "id" is of the type int16'):
        append(path)

    assert append(path, [NEW | {"id": 2}]) == [
        {"id": 1, "text": "a", "expected": True, "todo": None},
        NEW | {"id": 2},
    ]
    file = pyarrow.parquet.ParquetFile(path)
    assert (file.schema_arrow.types[:3], file.schema_arrow.metadata) == (
        schema.types,
        schema.metadata,
    )
    assert file.metadata.row_group(0).column(0).compression == "ZSTD"
    assert append(tmp_path / "new.parquet") == [NEW]


def test_a_workbook_keeps_its_sheets_and_styles_or_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Cases")
    for row in ["ID", "Text", "Expected"], [7, "a", "p"]:
        sheet.append(row)
    sheet["A2"].number_format = sheet["E90"].number_format = "000"
    book.save(path := tmp_path / "t.xlsx")

    assert append(path, [NEW | {"text": "=1+1"}]) == [
        {"id": "007", "text": "a", "expected": "p", "todo": ""},
        {"id": "n", "text": "=1+1", "expected": "", "todo": "x"},
    ]
    book = openpyxl.load_workbook(path)
    assert (book["Sheet"]["A1"].value, book["Cases"]["B3"].data_type) == ("Notes", "s")
    assert len(append(tmp_path / "new.xlsx")) == 1

    book["Sheet"]["A1"].comment = openpyxl.comments.Comment("Mind this.", "A")
    book.save(path)
    with pytest.raises(UsageError, match="which adding rows would lose"):
        append(path)
