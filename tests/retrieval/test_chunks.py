import random

import pytest

from pinfold.retrieval.chunks import spans
from pinfold.specs import Chunking


@pytest.mark.parametrize(
    ("text", "size", "overlap", "expected"),
    [
        (" Short. \n", 6, 0, ["Short."]),
        (" \n ", 10, 0, []),
        ("One two.\n\nThree. Four five.", 20, 0, ["One two.", "Three. Four five."]),
        ("One two. Three four five.", 20, 0, ["One two.", "Three four five."]),
        ("- one two\n- three four", 18, 0, ["- one two", "- three four"]),
        ("one two three four", 13, 0, ["one two three", "four"]),
        ("abcdefgh", 3, 0, ["abc", "def", "gh"]),
        ("今日は晴れ。明日は雨です。", 8, 0, ["今日は晴れ。", "明日は雨です。"]),
        (
            "# A\n\nOne two three. Four five six.",
            24,
            0,
            ["# A\n\nOne two three.", "Four five six."],
        ),
        ("one two three four five", 14, 6, ["one two three", "three four", "four five"]),
    ],
)
def test_a_text_is_cut_at_the_largest_boundary_that_fits(
    text: str, size: int, overlap: int, expected: list[str]
) -> None:
    found = spans(text, Chunking(size=size, overlap=overlap))
    assert [text[start:end] for start, end in found] == expected


def test_chunks_lose_nothing_and_keep_within_size_and_overlap() -> None:
    chance = random.Random(0)
    pieces = ["a", "word", "x" * 30, " ", " ", " " * 25, ". ", "。", "\n", "\n\n"]
    for _ in range(1000):
        text = "".join(chance.choices(pieces, k=chance.randrange(40)))
        size = chance.randint(1, 40)
        overlap = chance.randint(0, size // 2)
        seen = 0
        for start, end in spans(text, Chunking(size=size, overlap=overlap)):
            assert 0 < end - start <= size
            assert seen - overlap <= start
            assert seen < end
            assert text[seen:start].strip() == ""
            assert text[start:end] == text[start:end].strip()
            seen = end
        assert text[seen:].strip() == ""
