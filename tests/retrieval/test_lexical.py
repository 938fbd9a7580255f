import math
from collections.abc import Callable

import pytest

from pinfold.errors import UsageError
from pinfold.retrieval import Index

IndexOf = Callable[..., Index]
TICKETS = {"t.csv": "id,text\nz,refund please\nb,reset my password\na,refund please\nc,refund\n"}


def ids(index: Index, query: str, k: int = 10) -> list[object]:
    return [hit["id"] for hit in index.search(query, k)]


def test_the_score_is_bm25(index_of: IndexOf) -> None:
    rarity = math.log(1 + (4 - 1 + 0.5) / (1 + 0.5))
    score = rarity / (1 + 1.5 * (0.25 + 0.75 * 3 / 2))
    assert index_of(TICKETS).search("Password?", 5) == [
        {"id": "b", "chunk": 0, "text": "reset my password", "score": round(score, 6)}
    ]


def test_hits_come_best_first_then_in_the_sources_order(index_of: IndexOf) -> None:
    index = index_of(TICKETS)
    assert ids(index, "refund") == ["c", "z", "a"]
    assert ids(index, "refund", 2) == ["c", "z"]
    assert ids(index, "refund", 0) == []
    with pytest.raises(UsageError, match="must not be negative"):
        index.search("refund", -1)


def test_a_query_is_never_syntax(index_of: IndexOf) -> None:
    index = index_of(TICKETS)
    assert ids(index, 'NOT -text:"password (*') == ["b"]
    assert ids(index, "") == ids(index, "?!") == ids(index, "unheard") == []


def test_a_hit_is_one_chunk_of_its_document(index_of: IndexOf) -> None:
    index = index_of(
        {"d/a.md": "# Café\n\nFirst part.\n\nSecond part."}, source="d", chunk={"size": 20}
    )
    (hit,) = index.search("second", 5)
    assert (hit["id"], hit["chunk"], hit["text"], hit["title"]) == ("a", 1, "Second part.", "Café")
    assert len(index) == 1


def test_other_languages_are_found(index_of: IndexOf) -> None:
    cases = {
        "STRASSE": "Die Straße ist gesperrt",
        "reglement": "Le règlement a échoué",
        "istanbul": "İstanbul şubesi",
        "ДЕНЕГ": "нужен возврат денег",
        "退款": "我想申请退款谢谢",
        "猫": "私の猫です",
        "iphone": "新しいiPhoneを買った",
        "환불": "환불을 원합니다",
        "เงิน": "ขอคืนเงิน",
        "किताब": "मेरी किताब",
        "कुतुब": "कुतुब मीनार",
        "كتاب": "هذا كِتَاب",
    }
    index = index_of({"t.csv": "\n".join(["text", *cases.values()])})
    for query, text in cases.items():
        assert [hit["text"] for hit in index.search(query, 5)] == [text]


@pytest.mark.parametrize(("table", "documents"), [("id,text\n", 0), ("id,text\na,\nb,?!\n", 2)])
def test_a_source_with_no_words_gives_an_index_with_no_hits(
    index_of: IndexOf, table: str, documents: int
) -> None:
    index = index_of({"t.csv": table})
    assert index.search("anything", 3) == []
    assert len(index) == len(list(index.documents())) == documents
