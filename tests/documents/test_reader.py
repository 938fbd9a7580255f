import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pypdf
import pytest

from harness.documents import SCAN, write_docx, write_pdf, write_png
from pinfold import documents
from pinfold.documents import limits
from pinfold.errors import UsageError

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def read(path):
    return documents.read(path, path.name)


def written(path, content):
    path.write_bytes(content)
    return path


def refusal(path):
    with pytest.raises(documents.UnreadableDocument, match=f"^{path.name}:") as raised:
        read(path)
    return str(raised.value)


def docx_of(path, body, doctype=""):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
        xml = f'{doctype}<document xmlns="{WORD}"><body>{body}</body></document>'
        archive.writestr("word/document.xml", xml)
    return path


@pytest.mark.parametrize("password", [None, ""])
def test_a_pdf_gives_its_pages(tmp_path, password):
    document = read(write_pdf(tmp_path / "a.pdf", "Café (1)\n€5", "Two", password=password))
    assert (document.media_type, document.pages) == ("application/pdf", ["Café (1)\n€5", "Two"])
    assert document.text == "Café (1)\n€5\n\nTwo"


def test_a_page_with_no_text_keeps_its_place_and_is_named(tmp_path, capsys):
    assert read(write_pdf(tmp_path / "a.pdf", "One", SCAN, "", "Four")).pages == [
        *("One", "", "", "Four")
    ]
    assert "warning: a.pdf: has no text on pages 2, 3 of 4" in capsys.readouterr().err


def test_a_scan_is_refused(tmp_path):
    assert "add a text layer with OCR" in refusal(write_pdf(tmp_path / "a.pdf", SCAN, SCAN))


def test_a_pdf_with_a_damaged_page_is_refused_and_not_read_short(tmp_path):
    content = bytearray(write_pdf(tmp_path / "a.pdf", "One", "Two\n" * 9).read_bytes())
    start = content.rindex(b">>\nstream\n") + 14
    content[start : start + 8] = b"\xff" * 8
    assert "is damaged" in refusal(written(tmp_path / "a.pdf", content))


def test_a_pdf_that_has_lost_a_page_is_refused(tmp_path):
    content = write_pdf(tmp_path / "a.pdf", "One", "Two").read_bytes()
    lost = content.replace(b"/Type /Page\n", b"/Type /Pxge\n", 1)
    assert "is damaged" in refusal(written(tmp_path / "a.pdf", lost))


def test_a_page_that_has_lost_its_font_has_no_text(tmp_path):
    assert read(write_pdf(tmp_path / "a.pdf", "One", b"BT /F9 9 Tf (Two) Tj ET")).pages[1] == ""


def test_a_word_file_keeps_its_tables_in_place(tmp_path):
    table = [["Item", "Note", "Price"], ["Tea\nfor two", "", "5"]]
    path = write_docx(tmp_path / "a.docx", "Before\tit", table, "After", header="Acme")
    assert read(path).pages == [
        "Acme\n\nBefore\tit\n\nItem | Note | Price\nTea for two | | 5\n\nAfter"
    ]


def test_a_word_file_is_read_with_its_changes_accepted_and_its_controls_filled(tmp_path):
    body = (
        "<p><pPr><tabs><tab/></tabs></pPr><r><t>Pay </t></r><del><r><delText>9</delText></r></del>"
        "<ins><r><t>5</t></r></ins><r><instrText>PAGE</instrText></r></p>"
        "<sdt><sdtContent><p><r><t>Ann</t></r></p></sdtContent></sdt>"
    )
    assert read(docx_of(tmp_path / "a.docx", body)).text == "Pay 5\n\nAnn"


def test_html_gives_what_a_reader_sees(tmp_path):
    page = b"""<title>A  page</title><style>p {}</style><script>if (1 < 2) {"<p>"}</script>
        <h1>Tea &amp; <b>c</b>ake</h1><!-- note --><p>One
        line<br>Two<ul><li>a<li>b</ul><template><p>unused</p></template>
        <table><tr><th colspan=2>Item<th>Price<tr><td><p>Tea<td><td>5</table><pre>x\n  y</pre>"""
    document = read(written(tmp_path / "a.html", page))
    assert document.title == "A page"
    assert document.text == (
        "Tea & cake\n\nOne line\nTwo\n\na\nb\n\nItem | | Price\nTea | | 5\n\nx\n  y"
    )


def test_html_is_read_to_its_end_however_many_tags_are_left_open(tmp_path):
    page = b"<font>a " * 5000 + b"</html><p>end"
    assert read(written(tmp_path / "a.html", page)).text.split() == ["a"] * 5000 + ["end"]


@pytest.mark.parametrize(
    ("declaration", "text", "encoding"),
    [
        ('<meta charset="Shift_JIS">', "東京①", "cp932"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=koi8-r">', "Мир", "koi8-r"),
        ('<?xml version="1.0" encoding="iso-8859-1"?>', "€5 café", "cp1252"),
        ('<meta charset="windows-1252">', "東京", "utf-8-sig"),
        ('<meta charset="utf-16">', "東京", "utf-16"),
        ('<meta charset="utf-16">', "東京", "utf-8"),
        ('<meta charset="nonsense">', "東京", "utf-8"),
        ('<meta charset="hex">', "東京", "utf-8"),
        ("", "東京", "utf-8"),
    ],
)
def test_html_is_decoded_as_a_browser_would(tmp_path, declaration, text, encoding):
    page = f"{declaration}<p>{text}".encode(encoding)
    assert read(written(tmp_path / "a.html", page)).text == text


def test_the_type_comes_from_the_content_and_then_from_the_name(tmp_path):
    stored = written(tmp_path / "0f3a", "# Café\r\n".encode("cp1252"))
    assert documents.read(stored, "a.MD") == documents.DocumentText("text/markdown", ["# Café\n"])
    assert documents.media_type(stored, "a.bin") == "application/octet-stream"
    assert documents.media_type(write_pdf(stored, "x"), "download") == "application/pdf"
    assert "no text can be read from image/png" in refusal(write_png(tmp_path / "a.pdf"))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        *((f"a.{ending}", b"", "is empty") for ending in ("pdf", "docx", "html", "txt")),
        ("a.md", b" \n", "has no text"),
        ("a.html", b"<script>render()</script>", "has no text"),
        ("a.html", b"<meta charset=utf-8>caf\xe9", "does not look like utf-8"),
        ("a.txt", b"some text and a \0", "holds a NUL"),
        ("a.pdf", b"<h1>Not found</h1>", "is not a PDF"),
        ("a.docx", b"<h1>Not found</h1>", "is not a Word document"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "is encrypted"),
    ],
)
def test_a_file_with_no_readable_text_is_refused_by_name(tmp_path, name, content, reason):
    assert reason in refusal(written(tmp_path / name, content))


def test_a_missing_encrypted_or_truncated_file_is_refused(tmp_path):
    assert "no such file" in refusal(tmp_path / "gone.pdf")
    assert "is encrypted" in refusal(write_pdf(tmp_path / "a.pdf", "x", password="secret"))
    for path in write_pdf(tmp_path / "a.pdf", "x"), write_docx(tmp_path / "a.docx", "x"):
        assert "is damaged" in refusal(written(path, path.read_bytes()[:-300]))


def test_oversized_files_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.delattr(pypdf.PageObject, "extract_text")
    with (tmp_path / "a.pdf").open("wb") as file:
        file.truncate(100_000_001)
    assert "over 100,000,000 bytes" in refusal(tmp_path / "a.pdf")
    assert "once unpacked" in refusal(docx_of(tmp_path / "a.docx", "<" * 50_000_000))
    assert "once unpacked" in refusal(write_pdf(tmp_path / "a.pdf", *[b" " * 26_000_000] * 2))
    monkeypatch.setattr(limits, "MAX_PAGES", 2)
    assert "over 2 pages" in refusal(write_pdf(tmp_path / "a.pdf", *"abc"))


def test_a_pdf_that_draws_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PDF_OPERATORS", 20)
    assert "drawing operators" in refusal(write_pdf(tmp_path / "a.pdf", "x", b"q Q " * 10))


def test_an_entity_in_a_word_file_reads_no_other_file(tmp_path):
    other = written(tmp_path / "other.txt", b"private")
    doctype = f'<!DOCTYPE document [<!ENTITY other SYSTEM "{other.as_uri()}">]>'
    path = docx_of(tmp_path / "a.docx", "<p><r><t>x&other;</t></r></p>", doctype)
    assert "is damaged" in refusal(path)


def test_many_threads_get_what_one_gets(tmp_path):
    paths = [
        *(write_pdf(tmp_path / f"{n}.pdf", f"pdf {n}\n" * 40, password="") for n in range(3)),
        *(docx_of(tmp_path / f"{n}.docx", f"<p><r><t>{n}</t></r></p>" * 200) for n in range(3)),
        *(written(tmp_path / f"{n}.html", b"<p>%d" % n * 200) for n in range(3)),
    ]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(read, paths * 8)) == list(map(read, paths)) * 8


@pytest.mark.parametrize("name", ["a.pdf", "a.docx", "a.html"])
def test_a_missing_library_is_named_by_its_extra(tmp_path, monkeypatch, name):
    for module in "pypdf", "lxml.etree":
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match='"documents" extra') as raised:
        read(written(tmp_path / name, b"x"))
    assert not isinstance(raised.value, documents.UnreadableDocument)
