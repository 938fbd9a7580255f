from datetime import date, datetime

import openpyxl
import pytest

from pinfold import tables
from pinfold.errors import UsageError


@pytest.fixture
def book():
    return openpyxl.Workbook()


@pytest.fixture
def read(book, tmp_path):
    def read(needs=()):
        book.save(tmp_path / "t.xlsx")
        return list(tables.read(tmp_path / "t.xlsx", name="t.xlsx", needs=needs))

    return read


def fill(sheet, *rows):
    for row in rows:
        sheet.append(row)
    return sheet


@pytest.mark.parametrize("needs", [(), ("text",)])
def test_a_sheet_reads_like_the_csv_saved_from_it(book, read, needs):
    at = datetime.fromisoformat("2024-01-02T03:04:00")
    sheet = fill(
        book.active,
        ["Tickets"],
        [],
        [None, "ID", "Text", "Due Day", "At", "Sum", "Paid", "Note"],
        [None, 7, "a_x000D_\nb", date(2024, 1, 2), at, 0.1 + 0.2, True],
    )
    sheet["B4"].number_format = "000"
    fields = {
        "id": "007",
        "text": "a\nb",
        "due_day": "2024-01-02",
        "at": "2024-01-02T03:04:00",
        "sum": "0.3",
        "paid": "TRUE",
        "note": "",
    }
    assert read(needs) == [tables.Row("007", fields, 4)]


def test_the_sheet_is_the_visible_one_with_the_needed_columns(book, read):
    fill(book.active, ["Read me first"])
    fill(book.create_sheet("Old"), ["text"], ["old"]).sheet_state = "hidden"
    fill(book.create_sheet("New"), ["text"], ["new"])
    assert [row.fields for row in read(["text"])] == [{"text": "new"}]


def test_two_sheets_that_both_fit_are_refused(book, read):
    fill(book.create_sheet("May"), ["text"], ["a"])
    fill(book.create_sheet("June"), ["text"], ["b"])
    with pytest.raises(UsageError, match='could be on sheet "May" or "June"'):
        read(["text"])


def test_a_formula_that_was_never_calculated_is_not_taken_for_empty(book, read):
    fill(book.active, ["id", "text"], [1, "=A2&A2"])
    with pytest.raises(UsageError, match=r"t\.xlsx:2: the formula in B2 has no saved result"):
        read()


def test_an_empty_workbook_has_no_rows(read):
    assert read(["text"]) == []
