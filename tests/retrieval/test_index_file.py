import os
import subprocess
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pytest

from pinfold.errors import DamageError, UsageError
from pinfold.retrieval import Index

IndexOf = Callable[..., Index]
FILES = {"t.csv": "id,text,b,a\n1,refund my order,x,y\n2,reset the password,x,y\n"}


def python(script: str, folder: Path, **env: str) -> str:
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, env=os.environ | env, text=True)


def test_equal_sources_give_equal_bytes_in_another_place_and_process(
    index_of: IndexOf, tmp_path: Path
) -> None:
    here = index_of(FILES).path
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "t.csv").write_text(FILES["t.csv"])
    script = """
from pathlib import Path
from pinfold import retrieval, specs
retrieval.build(specs.IndexSpec(source="t.csv"), Path(), Path("other.zip"))
"""
    python(script, elsewhere, PYTHONHASHSEED="7", TZ="Asia/Tokyo")
    assert (elsewhere / "other.zip").read_bytes() == here.read_bytes()
    with zipfile.ZipFile(here) as archive:
        assert archive.testzip() is None
        assert {(info.date_time, info.compress_type) for info in archive.infolist()} == {
            ((1980, 1, 1, 0, 0, 0), zipfile.ZIP_STORED)
        }


def test_listing_an_index_imports_nothing_heavy(tmp_path: Path) -> None:
    script = f"""
import sys
from pathlib import Path
from pinfold.retrieval import Index
index = Index(Path({str(Path(__file__).with_name("format-1.zip"))!r}))
index.fingerprint, index.fields, list(index.documents())
print(sys.modules.keys() & {{"numpy", "bm25s", "onnxruntime", "huggingface_hub"}})
"""
    assert python(script, tmp_path) == "set()\n"


def test_a_search_leaves_the_file_as_it_was(index_of: IndexOf) -> None:
    index = index_of(FILES)
    index.path.chmod(0o444)
    before = index.path.read_bytes(), index.path.stat().st_mtime_ns
    assert len(index.search("refund", 5)) == 1
    assert (index.path.read_bytes(), index.path.stat().st_mtime_ns) == before


def test_an_open_index_outlives_a_rebuild(index_of: IndexOf) -> None:
    old = index_of(FILES)
    assert len(old) == 2
    index_of({"t.csv": "text\nsomething else\n"})
    assert old.search("refund", 1)[0]["text"] == "refund my order"


def test_the_header_is_read_without_the_rest(index_of: IndexOf) -> None:
    index = index_of(FILES)
    index.path.write_bytes(index.path.read_bytes().replace(b"my order", b"an order"))
    assert index.fields == ("id", "chunk", "text", "score", "b", "a")
    with pytest.raises(DamageError, match=r"documents\.jsonl fails its checksum"):
        index.prepare()


def test_no_changed_byte_gives_a_wrong_answer(index_of: IndexOf) -> None:
    index = index_of(FILES)
    whole, right = index.path.read_bytes(), index.search("refund password", 5)
    copy = index.path.with_name("copy.zip")
    for place in range(len(whole)):
        copy.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with suppress(DamageError):
            assert Index(copy).search("refund password", 5) == right
        copy.unlink()


@pytest.mark.parametrize("size", [None, 0, 500])
def test_a_missing_or_cut_off_file_is_damage(index_of: IndexOf, size: int | None) -> None:
    index = index_of(FILES)
    if size is None:
        index.path.unlink()
    else:
        os.truncate(index.path, size)
    with pytest.raises(DamageError, match=r"index\.zip is damaged.*dvc repro"):
        len(index)


def test_a_newer_format_is_refused_by_name(tmp_path: Path) -> None:
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("index.json", '{"format": 3}')
    with pytest.raises(UsageError, match=r"new\.zip has index format 3.*upgrade Pinfold"):
        Index(tmp_path / "new.zip").prepare()
