import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.documents import SCAN, write_docx, write_pdf, write_png
from pinfold import hashes, tables
from pinfold.errors import UsageError
from pinfold.retrieval import Index, fingerprint
from pinfold.specs import Chunking, IndexSpec

IndexOf = Callable[..., Index]


def test_a_folder_gives_a_titled_document_for_each_visible_text_file(index_of: IndexOf) -> None:
    files = {
        "help/z.md": "---\n# not this\n---\n```\n# nor this\n```\n## Using C# ##\nBody",
        "help/billing/v1.2.txt": "No heading",
        "help/old.MD": "Underlined\n===\n",
        "help/.draft.md": "hidden",
        "help/.git/x.md": "hidden",
        "help/logo.png": "not text",
    }
    assert list(index_of(files, source="help").documents()) == [
        {"id": "billing/v1.2", "text": "No heading", "title": "v1.2"},
        {"id": "old", "text": files["help/old.MD"], "title": "Underlined"},
        {"id": "z", "text": files["help/z.md"], "title": "Using C#"},
    ]


def test_pdf_html_and_word_files_are_searched_and_each_skipped_file_is_named(
    index_of: IndexOf, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    write_pdf(tmp_path / "d/terms.pdf", "Terms", "Refunds take a week")
    write_docx(tmp_path / "d/terms.docx", "Parcels are insured")
    write_pdf(tmp_path / "d/scan.pdf", SCAN)
    write_pdf(tmp_path / "d/locked.pdf", "Secret", password="x")
    write_png(tmp_path / "d/logo.png")
    (tmp_path / "d/more").symlink_to(tmp_path)
    files = {"d/terms.md": "Old", "d/faq.HTM": "<title>Questions</title><p>Vouchers expire"}
    index = index_of(files, source="d")

    hits = [index.search(word, 1)[0] for word in ("refunds", "parcels", "vouchers", "old")]
    assert [(hit["id"], hit["title"]) for hit in hits] == [
        ("terms.pdf", "terms"),
        ("terms.docx", "terms"),
        ("faq.HTM", "Questions"),
        ("terms", "terms"),
    ]
    assert [line.partition(";")[0] for line in capsys.readouterr().err.splitlines()] == [
        "warning: the index skips d/logo.png: its ending is none of "
        ".md, .txt, .pdf, .html, .htm, .docx",
        "warning: the index skips d/more: is a link to a folder",
        "warning: the index skips d/locked.pdf: is encrypted",
        "warning: the index skips d/scan.pdf: has no text on any page",
    ]
    assert index.fingerprint == fingerprint(IndexSpec(source="d"), tmp_path)
    write_pdf(tmp_path / "d/terms.pdf", "Terms", "Refunds take a month")
    assert index.fingerprint != fingerprint(IndexSpec(source="d"), tmp_path)


def test_without_the_extra_a_build_fails_and_skips_nothing(
    index_of: IndexOf, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    write_pdf(tmp_path / "d/terms.pdf", "Terms")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(UsageError, match=r'd/terms\.pdf needs Pinfold\'s "documents" extra'):
        index_of({}, source="d")


def test_a_folder_of_text_files_gives_the_bytes_of_an_earlier_version(index_of: IndexOf) -> None:
    files = {"d/a.md": "# A\r\nrefund ", "d/empty.txt": "", "d/blank.md": " \n", "d/x.png": "x"}
    released = "3b54a13e371eb3008ca0a5fc16cec98152645881f20a7b9d3e1d2e0c6a4f44f5"
    assert hashes.sha256(index_of(files, source="d").path.read_bytes()) == released


def test_a_column_with_a_name_that_hits_need_is_kept_under_another(index_of: IndexOf) -> None:
    table = "id,body,text,chunk,score,source_score\na,refund,t,c,s,ss\n"
    (hit,) = index_of({"t.csv": table}, text="body").search("refund", 1)
    assert hit == {
        "id": "a",
        "chunk": 0,
        "text": "refund",
        "score": 0.115073,
        "source_text": "t",
        "source_chunk": "c",
        "source_source_score": "s",
        "source_score": "ss",
    }


def test_every_hit_has_every_field_with_its_json_type(index_of: IndexOf) -> None:
    index = index_of({"t.jsonl": '{"text": "x", "n": 1}\n{"text": "x", "tags": ["a"]}\n'})
    hits = index.search("x", 2)
    assert index.fields == ("id", "chunk", "text", "score", "n", "tags")
    assert [tuple(hit) for hit in hits] == [index.fields] * 2
    assert [(hit["n"], hit["tags"]) for hit in hits] == [(1, None), (None, ["a"])]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({}, "gone.csv", r"^gone\.csv: no such file or folder"),
        ({"t.csv": "id,body\n1,x\n"}, "t.csv", r'^t\.csv.*"text"'),
        ({"t.jsonl": '{"text": "x"}\n{"text": [1]}\n'}, "t.jsonl", r"^t\.jsonl:2: .* be text"),
        ({"d/a.md": "x", "d/a.txt": "y"}, "d", r'^d/a\.md and d/a\.txt both have the id "a"'),
    ],
)
def test_a_bad_source_is_named_and_leaves_no_index(
    index_of: IndexOf, tmp_path: Path, files: dict[str, str], source: str, message: str
) -> None:
    with pytest.raises(UsageError, match=message):
        index_of(files, source=source)
    assert not (tmp_path / "index.zip").exists()


def test_the_fingerprint_follows_the_spec_and_the_sources_alone(
    index_of: IndexOf, tmp_path: Path
) -> None:
    spec = IndexSpec(source="d")
    built = index_of({"d/a.md": "x"}, source="d").fingerprint
    (tmp_path / "d/.hidden.md").write_text("x")
    assert fingerprint(spec, tmp_path) == built

    others = [fingerprint(IndexSpec(source="d", chunk=Chunking(size=9)), tmp_path)]
    (tmp_path / "d/a.md").rename(tmp_path / "d/b.md")
    others.append(fingerprint(spec, tmp_path))
    (tmp_path / "d/b.md").write_text("y")
    others.append(fingerprint(spec, tmp_path))
    assert len({built, *others}) == 4


def test_a_source_saved_during_a_build_leaves_an_index_that_shows_as_stale(
    index_of: IndexOf, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    before = index_of({"t.csv": "text\nold\n"}).fingerprint
    read = tables.read

    def read_after_an_edit(path: Path, **options: Any) -> Iterator[tables.Row]:
        (tmp_path / "t.csv").write_text("text\nnew\n")
        return read(path, **options)

    monkeypatch.setattr(tables, "read", read_after_an_edit)
    index = index_of({}, source="t.csv")
    assert [document["text"] for document in index.documents()] == ["old"]
    assert index.fingerprint == before != fingerprint(IndexSpec(source="t.csv"), tmp_path)


def test_an_index_from_an_earlier_version_is_not_stale(index_of: IndexOf) -> None:
    released = "0a29268e598c19462945ebf90842083132bd6d41dad2741e72c8f6d816519870"
    assert index_of({"t.csv": "text\nhi\n"}).fingerprint == released


@pytest.mark.parametrize(("source", "file"), [("t.csv", "t.csv"), ("d", "d/a.md")])
def test_a_source_is_read_in_the_encoding_that_the_spec_names(
    index_of: IndexOf, tmp_path: Path, source: str, file: str
) -> None:
    (tmp_path / "d").mkdir()
    (tmp_path / file).write_bytes("text\n東京".encode("shift_jis"))
    [document] = index_of({}, source=source, encoding="shift_jis").documents()
    assert str(document["text"]).endswith("東京")
