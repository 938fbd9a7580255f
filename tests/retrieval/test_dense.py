import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.errors import UsageError
from pinfold.models.weights import fetch
from pinfold.retrieval import Index, IndexStats, build
from pinfold.specs import IndexSpec, Weights

IndexOf = Callable[..., Index]
MINILM = Weights(
    name="Xenova/all-MiniLM-L6-v2", revision="751bff37182d3f1213fa05d7196b954e230abad9"
)
SHA256 = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
TABLE = """id,text
login,I cannot sign in to my account
refund,Please give me my money back
parcel,The parcel never arrived
again,Please give me my money back
"""


@pytest.fixture
def model_folder(tmp_path: Path) -> Path:
    real = fetch(MINILM, "onnx/model.onnx", ["tokenizer.json"])
    folder = tmp_path / "model"
    (folder / "onnx").mkdir(parents=True)
    (folder / "onnx/model.onnx").symlink_to(real.file)
    shutil.copyfile(real.folder / "tokenizer.json", folder / "tokenizer.json")
    return folder


def test_dense_search_finds_meaning_from_many_threads(index_of: IndexOf) -> None:
    index = index_of({"t.csv": TABLE}, search="dense", embedder=MINILM)
    queries = ["refund", "forgot password", "lost delivery \ud83d"] * 4
    with ThreadPoolExecutor(8) as pool:
        best = list(pool.map(lambda query: index.search(query, 1)[0]["id"], queries))
    assert best == ["refund", "login", "parcel"] * 4
    same = index.search("Please give me my money back", 2)
    assert [hit["id"] for hit in same] == ["refund", "again"]
    assert same[0]["score"] == same[1]["score"] == pytest.approx(1, abs=1e-5)


def test_the_end_of_a_full_chunk_counts(index_of: IndexOf) -> None:
    filler = "and so on " * 60
    table = f"id,text\nplain,{filler}\nzoo,{filler} zebra giraffe lion\n"
    index = index_of({"t.csv": table}, search="dense", embedder=MINILM)
    assert index.search("African animals", 1)[0]["id"] == "zoo"


def test_hybrid_search_adds_reciprocal_ranks_also_in_a_format_1_file() -> None:
    # Built from TABLE. Never build it again: it stands for the indexes that stores hold.
    index = Index(Path(__file__).with_name("format-1.zip"))
    hits = index.search("refund money", 3)
    assert [hit["id"] for hit in hits[:2]] == ["refund", "again"]
    assert [hit["score"] for hit in hits] == [round(x, 6) for x in (2 / 61, 2 / 61, 1 / 63)]
    assert next(index.documents()) == {"id": "login", "text": "I cannot sign in to my account"}


def test_a_rebuild_embeds_only_what_changed_and_the_cache_leaves_no_trace(tmp_path: Path) -> None:
    spec = IndexSpec(source="t.csv", search="hybrid", embedder=MINILM)
    warm, cold = tmp_path / "warm.zip", tmp_path / "cold.zip"
    steps: list[tuple[int, int]] = []
    (tmp_path / "t.csv").write_text(TABLE)
    assert build(spec, tmp_path, warm, progress=lambda *step: steps.append(step)) == IndexStats(
        4, 3
    )
    assert steps == [(1, 3), (2, 3), (3, 3)]

    (tmp_path / "t.csv").write_text(TABLE + "long," + "a much longer text " * 9)
    assert build(spec, tmp_path, warm) == IndexStats(5, 1)

    for entry in (tmp_path / "cache/embeddings").glob("*/*/*"):
        entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    assert build(spec, tmp_path, cold) == IndexStats(5, 4)
    assert cold.read_bytes() == warm.read_bytes()

    assert build(spec.model_copy(update={"pooling": "cls"}), tmp_path, cold) == IndexStats(5, 4)
    assert Index(cold).search("refund", 5) != Index(warm).search("refund", 5)


def test_an_empty_folder_gives_an_empty_index(index_of: IndexOf, tmp_path: Path) -> None:
    (tmp_path / "d").mkdir()
    index = index_of({}, source="d", search="hybrid", embedder=MINILM)
    assert (len(index), index.search("refund", 3)) == (0, [])
    assert index.fields == ("id", "chunk", "text", "score", "title")


@pytest.mark.parametrize(
    ("file", "message"), [("onnx/model.onnx", f"weights {SHA256}"), ("tokenizer.json", "tokenizer")]
)
def test_a_query_refuses_another_embedder(
    index_of: IndexOf, model_folder: Path, file: str, message: str
) -> None:
    index = index_of({"t.csv": TABLE}, search="dense", embedder={"name": str(model_folder)})
    content = (model_folder / file).read_bytes()
    (model_folder / file).unlink()
    (model_folder / file).write_bytes(content + b"\n")
    with pytest.raises(UsageError, match=f"was built with the {message}"):
        index.prepare()
    assert len(list(index.documents())) == 4


def test_a_file_that_is_no_model_is_the_users_to_mend(
    index_of: IndexOf, model_folder: Path
) -> None:
    embedder = {"name": str(model_folder), "file": "tokenizer.json"}
    with pytest.raises(UsageError, match="does not work as an embedder"):
        index_of({"t.csv": TABLE}, search="dense", embedder=embedder)
