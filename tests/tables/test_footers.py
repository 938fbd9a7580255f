import openpyxl
import pytest

from pinfold import tables


@pytest.fixture
def read(tmp_path, capsys):
    def read(content, needs=("text",)):
        (tmp_path / "t.csv").write_text(content)
        rows = tables.read(tmp_path / "t.csv", name="t.csv", needs=needs)
        return [row.id for row in rows], capsys.readouterr().err

    return read


@pytest.mark.parametrize("total", ["Total,,2", "GRAND TOTAL:,,2.50 EUR", "Summe,,2", "合計,,2"])
def test_a_row_of_totals_is_skipped_with_a_warning(read, total):
    assert read(f"id,text,count\na,Good,1\nb,Bad,1\n{total}\n") == (
        ["a", "b"],
        'warning: t.csv:4: skipped a row of totals, which has no "text"\n',
    )


def test_subtotals_in_a_workbook_are_skipped(tmp_path, capsys):
    book, subtotal = openpyxl.Workbook(), ["Subtotal", None, 1]
    for row in ["ID", "Text", "Count"], ["a", "Good", 1], subtotal, ["b", "Bad", 1], subtotal:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert [row.id for row in tables.read(tmp_path / "t.xlsx", needs=["Text"])] == ["a", "b"]
    assert capsys.readouterr().err.count("skipped a row of totals") == 2


@pytest.mark.parametrize(
    ("content", "needs", "doubt"),
    [
        ("text,count\nGood,1\nTotal,1\n", ["text"], "looks like a total"),
        ("id,text,count\na,Good,1\nTotal,,1\n", [], "looks like a total"),
        ("id,text,count\na,Good,1\nExported on Monday,,\n", ["text"], 'has no "text"'),
        ("id,text,note\na,Good,\ntotal,,an oil company\n", ["text"], 'has no "text"'),
    ],
)
def test_a_last_row_that_may_be_data_is_kept_with_a_warning(read, content, needs, doubt):
    ids, warning = read(content, needs)
    assert len(ids) == 2
    assert warning.startswith(f"warning: t.csv:3: the last row {doubt}")


def test_ordinary_rows_raise_no_doubt(read):
    assert read("text,count\nTotal,1\n,2\nTotal rubbish,3\n") == (["1", "2", "3"], "")
