from collections.abc import Callable
from pathlib import Path

import pytest

from pinfold.retrieval import Index, build
from pinfold.specs import IndexSpec


@pytest.fixture(autouse=True)
def private_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def index_of(tmp_path: Path) -> Callable[..., Index]:
    """Write some files and index them. Keywords are the spec's; the source is the first file."""

    def make(files: dict[str, str], **spec: object) -> Index:
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content, encoding="utf-8")
        spec.setdefault("source", next(iter(files), None))
        build(IndexSpec.model_validate(spec), tmp_path, tmp_path / "index.zip")
        return Index(tmp_path / "index.zip")

    return make
