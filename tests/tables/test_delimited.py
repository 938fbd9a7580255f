import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.tables import limits

CLEAN = 'id,text\n007,"Café, “late”\nagain"\nb,NA\n'
ITEMS = [{"id": "007", "text": "Café, “late”\nagain"}, {"id": "b", "text": "NA"}]
BODY = CLEAN.removeprefix("id,text\n")
SEMICOLONS = 'id;text\n007;"Café, “late”\nagain"\nb;NA\n'
FORMS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last line end": CLEAN.rstrip().encode(),
    "ctrl-z": f"{CLEAN}\x1a".encode(),
    "semicolons": SEMICOLONS.encode(),
    "tabs": SEMICOLONS.replace(";", "\t").encode(),
    "pipes": SEMICOLONS.replace(";", "|").encode(),
    "excel's hint": f"sep=;\n{SEMICOLONS}".encode(),
    "spaces after separators": SEMICOLONS.replace(";", ", ").encode(),
    "header case and spaces": f" ID ,Text\xa0\n{BODY}".encode(),
    "title": f"Tickets\n{CLEAN}".encode(),
    "padded title": f"Tickets,\n,\n{CLEAN}".encode(),
    "title with a comma": f"Tickets, March\n\n{SEMICOLONS}".encode(),
    "empty rows": f"\n\nid,text\n,\n  \n{BODY}\n,\n".encode(),
    "empty columns": 'id,,text,\n007,,"Café, “late”\nagain",\nb,,NA,,\n'.encode(),
    "pandas index": ',id,text\n0,007,"Café, “late”\nagain"\n1,b,NA\n'.encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", needs=()):
        path = tmp_path / "download"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(tables.read(path, name=name, needs=needs))

    return read


@pytest.mark.parametrize("needs", [(), ("text",)])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form, needs):
    assert [row.fields for row in read(FORMS[form], needs=needs)] == ITEMS


def test_rows_are_numbered_where_there_is_no_id_and_know_their_line(read):
    assert read('text\n"a\nb"\n\nc\n') == [
        tables.Row("1", {"text": "a\nb"}, 2),
        tables.Row("2", {"text": "c"}, 5),
    ]


def test_headers_are_normalised_and_needed_ones_are_spelt_as_asked(read):
    (row,) = read("Customer ID,Order-No,TEXT\n1,2, 3 \n", needs=["Text"])
    assert row.fields == {"customer_id": "1", "order_no": "2", "Text": " 3 "}


def test_needed_columns_find_the_header_beneath_notes(read):
    (row,) = read("Report\nMade,Monday\ntext,a,b\nhi,1,2\n", needs=["text"])
    assert row == tables.Row("1", {"text": "hi", "a": "1", "b": "2"}, 4)


def test_a_cell_that_reads_like_a_needed_column_is_no_header(read):
    with pytest.raises(UsageError, match=r't\.csv:1: no column "text"'):
        read("kind,body\ntext,hello\nimage,x\n", needs=["text"])


def test_prose_does_not_decide_the_separator(read):
    rows = read("text;label\na, b, c;x\nd, e, f;y\n")
    assert [row.fields["text"] for row in rows] == ["a, b, c", "d, e, f"]


def test_the_only_column_may_hold_bare_commas(read):
    rows = read("text\nHello, you\nBye, now\n", needs=["text"])
    assert [row.fields["text"] for row in rows] == ["Hello, you", "Bye, now"]


def test_quotes_are_text_in_a_tsv_that_was_saved_without_quoting(read):
    rows = read('id\ttext\n1\t"Hi" he said\n2\t"Bye"\n', name="t.tsv")
    assert [row.fields["text"] for row in rows] == ['"Hi" he said', '"Bye"']


def test_stray_quotes_that_could_swallow_rows_of_a_tsv_are_an_ambiguity(read):
    with pytest.raises(UsageError, match="2 lines or 4; save it as CSV"):
        read('id\ttext\n1\t"Broken again\n2\tfine\n3\tscreen is 15"\n', name="t.tsv")
    [row] = read('id\ttext\n1\t"two\nlines"\n', name="t.tsv")
    assert row.fields["text"] == "two\nlines"


@pytest.mark.parametrize("content", ["", "\n\n", "id,text\n", b"\xef\xbb\xbf"])
def test_a_file_with_nothing_below_its_header_has_no_rows(read, content):
    assert read(content, needs=["text"]) == []


def test_the_only_accent_may_come_late(read):
    rows = read(("text\n" + ("a" * 200_000 + "\n") * 6 + "é\n").encode("cp1252"))
    assert rows[-1].fields == {"text": "é"}


@pytest.mark.parametrize("text", ["«\xa0Été…\xa0»", "informação", "„Größe“", "päällä", "þýðing"])
def test_western_languages_read_in_windows_1252(read, text):
    assert read(f"text\n{text}\n".encode("cp1252"))[0].fields == {"text": text}


@pytest.mark.parametrize(
    "line",
    [
        "Привет".encode("cp1251"),
        "こんにちは".encode("shift_jis"),
        "我的卡在哪里".encode("gbk"),
        "é".encode() + "é".encode("cp1252"),
        b"a\0",
    ],
)
def test_other_and_mixed_encodings_are_refused_not_garbled(read, line):
    with pytest.raises(UsageError, match=r"t\.csv:3: .* save the file as plain text in UTF-8"):
        read(b"text\nfine\n" + line + b"\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n2,b,c\n", ":3: the row has 3 cells but the header on line 1 has 2"),
        ("id,text\n1,a\n2\n", ":3: the row has 1 cell but"),
        ("id,text\n1,a\n\n 1,b\n", ':4: the id "1" is already on line 2'),
        ("id,text\n ,a\n", ":2: the id is empty"),
        ("id,Text,text \n1,a,b\n", ':1: 2 columns are called "text"'),
        ("id,,text\n1,x,a\n", ":2: column 2 has a value but no header"),
        ("a,b\n1,2\n\ufeffa,b\n", ":3: the header is repeated"),
        ('id,text\n1,"open\n2,b\n', ":2: a quoted cell is never closed"),
        ("Report\na;b\n1;2\n", ":2: .* or remove line 1 if it is a title"),
    ],
)
def test_a_fault_is_named_by_its_line(read, content, message):
    with pytest.raises(UsageError, match=rf"^t\.csv{message}"):
        read(content)


def test_a_missing_column_is_named_with_those_found_and_the_nearest(read):
    with pytest.raises(UsageError) as refusal:
        read("id,txt\n1,a\n", needs=["text"])
    assert str(refusal.value) == 't.csv:1: no column "text" (found: id, txt); did you mean "txt"?'


def test_a_huge_cell_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW", 100)
    with pytest.raises(UsageError, match=r"t\.csv:2: the line has over 100 characters"):
        read("text\n" + "a" * 101)


CELLS = st.text('a1 ,;|\t"\né', max_size=6)


@settings(max_examples=100, deadline=None, database=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_saves_reads_back(tmp_path_factory, cells, separator):
    expected = [{"id": str(n), "a": a, "b": b} for n, (a, b) in enumerate(cells)]
    saved = io.StringIO()
    writer = csv.DictWriter(saved, ["a", "id", "b"], delimiter=separator)
    writer.writeheader()
    writer.writerows(expected)
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(saved.getvalue().encode())
    assert [row.fields for row in tables.read(path)] == expected
