"""Folders, globs and columns of paths as input: which files become items, and under what names."""

import json
import os
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

import pinfold
from harness.documents import write_pdf, write_png
from pinfold.documents import UnreadableDocument, limits
from pinfold.engine import inputs, outputs
from pinfold.errors import UsageError
from pinfold.store import Address, Store

TREE = ["b.pdf", "a/z.txt", "a/deep/y.PDF", "a.txt", "Z.txt", "[old]/x.pdf"]
LITTER = [".DS_Store", "~$b.docx", "a/Thumbs.db", ".git/config", "__MACOSX/b.pdf", "a/._z.txt"]


class Place:
    """A folder, on this machine or in a bucket."""

    def __init__(self, tmp_path, bucket=None):
        self.bucket, self.scratch = bucket, tmp_path
        self.store = bucket.store() if bucket else Store(Address(str(tmp_path / "store")))
        self.root = f"{bucket.url}/in" if bucket else str(tmp_path / "in")

    def write(self, name, text=None):
        content = (name if text is None else text).encode(errors="replace")
        if self.bucket:
            self.bucket.client.put_object(Bucket=self.bucket.name, Key=f"in/{name}", Body=content)
        else:
            (path := self.scratch / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def rows(self, suffix="", **options):
        read = inputs.table_rows(
            self.root + suffix, self.scratch, self.store, self.scratch, **options
        )
        return {row.id: row.fields for row in read}


@pytest.fixture
def local(tmp_path):
    return Place(tmp_path)


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    return Place(tmp_path, request.getfixturevalue("bucket") if request.param == "s3" else None)


def test_a_folder_or_a_glob_gives_its_files_in_order_without_litter(place):
    for name in TREE + LITTER:
        place.write(name)
    assert {
        suffix: list(place.rows(suffix))
        for suffix in ("", "/", "/*.pdf", "/**/*.pdf", "/a/*", "/a/**", "/*/?.txt", "/[[]old]/*")
    } == {
        "": sorted(TREE),
        "/": sorted(TREE),
        "/*.pdf": ["b.pdf"],
        "/**/*.pdf": ["[old]/x.pdf", "a/deep/y.PDF", "b.pdf"],
        "/a/*": ["z.txt"],
        "/a/**": ["deep/y.PDF", "z.txt"],
        "/*/?.txt": ["a/z.txt"],
        "/[[]old]/*": ["[old]/x.pdf"],
    }
    assert place.rows()["a/z.txt"] == {"file": pinfold.File._of(_reference(place, "a/z.txt"))}


def _reference(place, name):
    (path := place.scratch / "same").write_text(name)
    return dict(pinfold.File(path, name))


def test_an_input_with_no_file_or_without_what_an_agent_sees_is_refused(place):
    place.write(".hidden")
    with pytest.raises(UsageError, match="in: has no file"):
        place.rows()
    place.write("a.txt")
    with pytest.raises(UsageError, match=r"\*\.pdf: matches no file"):
        place.rows("/*.pdf")
    with pytest.raises(UsageError, match='only the field "file", and an agent sees "text"'):
        place.rows(needs=["file", "text"])


def test_a_table_with_glob_characters_in_its_name_is_that_table(place):
    place.write("rows[1].csv", "id,text\nr,hello\n")
    place.write("rows1.csv")
    assert place.rows("/rows[1].csv") == {"r": {"id": "r", "text": "hello"}}


def test_names_are_in_one_unicode_form(place):
    place.write("cafe\u0301.txt")
    assert list(place.rows("/caf\u00e9*")) == ["caf\u00e9.txt"]
    place.write("caf\u00e9.txt")
    with pytest.raises(UsageError, match="two files are named"):
        place.rows()


def test_columns_hold_paths_from_the_tables_folder(place):
    place.write("scans/a.txt", "first")
    rows = [{"Scan": "../scans/a.txt"}, {"Scan": ["../scans/a.txt", "gone.pdf"]}, {"Scan": " "}]
    place.write("tables/t.jsonl", "\n".join(map(json.dumps, rows)))
    one, two, blank = (
        row["scan"] for row in place.rows("/tables/t.jsonl", files=["scan"]).values()
    )
    assert (one.name, one.size, two[0], blank) == ("a.txt", 5, one, None)
    with pytest.raises(UnreadableDocument, match=r"^gone\.pdf: no such file"):
        two[1].read_bytes()
    with pytest.raises(UsageError, match='no column "photo"'):
        place.rows("/tables/t.jsonl", files=["photo"])


@pytest.mark.parametrize("value", [7, {"path": "a"}, "https://example.com/a.pdf"])
def test_a_value_that_is_no_path_is_refused_with_its_line(local, value):
    local.write("t.jsonl", json.dumps({"scan": value}))
    with pytest.raises(UsageError, match=r't\.jsonl:1: the column "scan"'):
        local.rows("/t.jsonl", files=["scan"])


def test_an_empty_or_oversized_file_has_no_hash_and_says_why(place, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    place.write("empty.pdf", "")
    place.write("large.pdf", "x" * 11)
    for (name, row), why in zip(place.rows().items(), ["is empty", "has over 10"], strict=True):
        assert not row["file"].sha256
        with pytest.raises(UnreadableDocument, match=f"^{name}: {why}"):
            row["file"].text()


def test_links_are_followed_but_not_in_circles_and_odd_entries_fail_alone(local, tmp_path):
    local.write("[old]/a.txt")
    local.write(os.fsdecode(b"caf\xe9.txt"))
    write_png(tmp_path / "outside/b.png")
    for name, target in {"linked": "outside", "[old]/up": "in", "broken": "nowhere"}.items():
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    os.mkfifo(tmp_path / "in/pipe")
    found = {
        name: row["file"].sha256 and row["file"].media_type for name, row in local.rows().items()
    }
    assert found == {
        "[old]/a.txt": "text/plain",
        "broken": "",
        "caf\\xe9.txt": "text/plain",
        "linked/b.png": "image/png",
        "pipe": "",
    }
    assert list(local.rows("/[old]/*.txt")) == ["a.txt"]


def test_a_snapshot_follows_the_bytes_and_not_the_place(local, tmp_path):
    bundle = SimpleNamespace(manifest=SimpleNamespace(flows={"f": SimpleNamespace(needs=[])}))

    def digest(day):
        spec = inputs.InputSpec("in/{scheduled:%d}/*", datetime(2030, 1, day, tzinfo=UTC))
        return inputs.read_input(spec, tmp_path, local.store, bundle, "f", tmp_path / "s").sha256

    for day, text in {"01": "same", "02": "same", "03": "else"}.items():
        local.write(f"{day}/a.txt", text)
    assert digest(1) == digest(2) != digest(3)


def test_results_may_not_be_written_into_the_inputs_folder(tmp_path):
    outputs.check_not_input(f"{tmp_path}/in", f"{tmp_path}/in.jsonl")
    with pytest.raises(UsageError, match="the next run would read it"):
        outputs.check_not_input(f"{tmp_path}/in", f"{tmp_path}/in/results.jsonl")


def test_a_file_can_be_made_from_a_path_for_a_unit_test(tmp_path):
    file = pinfold.File(path := write_pdf(tmp_path / "a.pdf", "one", "two"))
    assert (file.name, file.media_type) == ("a.pdf", "application/pdf")
    assert (file.pages(), file.read_bytes()) == (["one", "two"], path.read_bytes())
    assert json.loads(json.dumps(file)).keys() == {"name", "media_type", "size", "sha256"}
