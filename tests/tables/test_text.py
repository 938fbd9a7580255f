import pytest

from pinfold import specs, tables, yaml_reader
from pinfold.errors import UsageError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
FILLER = "I ordered a new card last week and it has not arrived\n"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None, name="t.csv"):
        (tmp_path / name).write_bytes(content)
        rows = tables.read(tmp_path / name, name=name, encoding=encoding)
        return [row.fields["text"] for row in rows]

    return read


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize(
    "text", ["hi", "é", "Café", "£5", "™", "© 2024", "Hyvää päivää", "\x1b[0m"]
)
def test_a_very_short_file_is_read_in_each_usual_encoding(text, encoding):
    for content in f"{text}!", f"text\n{text}\n":
        assert yaml_reader.decode(content.encode(encoding), "p.md") == content


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text", ["😀", "👨\u200d👩\u200d👧", "我的卡在哪里", "Привет", "→ ✓", "Ã©"]
)
def test_unicode_is_read_wherever_the_sample_ends(read, text, encoding):
    for shift in range(1, 6):
        cells = ["a" * shift, *[f"no. 1 {text}"] * 3000]
        assert read("\n".join(["text", *cells]).encode(encoding)) == cells


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_megabytes_in(read, encoding):
    assert read(f"text\n{('a' * 99_999 + chr(10)) * 60}Zoë\n".encode(encoding))[-1] == "Zoë"


def test_text_that_mentions_an_encoding_does_not_choose_it(read):
    assert read("text\ncharset=cp1252\nCafé\n".encode()) == ["charset=cp1252", "Café"]


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("Café".encode(), "Café".encode("cp1252")),
        ("Café".encode("cp1252"), "Café".encode()),
        (b"plain", "I am Иван and my card has not arrived".encode("cp1251")),
    ],
)
def test_another_encoding_far_into_a_file_is_refused_by_line(read, early, late):
    with pytest.raises(UsageError, match=r'^t\.csv:1003: .* set "encoding"'):
        read(b"text\n" + early + b"\n" + FILLER.encode() * 1000 + late)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет", "cp1251"), ("東京", "shift_jis"), ("Łódź", "cp1250"), ("ÀÉÎÕ", "cp1252")],
)
def test_any_encoding_can_be_named(read, text, encoding):
    assert read(f"text\n{text}\n".encode(encoding), encoding) == [text]
    assert read(f'[{{"text": "{text}"}}]'.encode(encoding), encoding, "t.json") == [text]


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_setting(read, saved):
    assert read("text\nПривет\n".encode(saved), "cp1251") == ["Привет"]  # noqa: RUF001


@pytest.mark.parametrize(("encoding", "line"), [("utf-8", 3), ("shift_jis", 3), ("utf-16", 1)])
def test_a_file_that_is_not_in_the_named_encoding_is_refused(read, encoding, line):
    with pytest.raises(UsageError, match=rf"^t\.csv:{line}: .* not look like {encoding} text"):
        read(b"text\nfine\n\xe9\n", encoding)


SPECS = {
    specs.RunSettings: "input: t.csv",
    specs.IndexSpec: "source: t.csv",
    specs.Suite: "cases: t.csv\nthreshold: 0.5\ntarget: 0.9",
}


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", ["klingon", "base64", "''"])
def test_the_setting_must_name_a_text_codec(spec, name):
    with pytest.raises(UsageError, match=r'^a\.yaml:1: "encoding" must be a text encoding'):
        yaml_reader.parse(f"encoding: {name}\n{SPECS[spec]}", "a.yaml").validate(spec)


@pytest.mark.parametrize("spec", SPECS)
def test_the_setting_reaches_no_digest_unless_it_is_set(spec):
    def dump(text):
        return yaml_reader.parse(text, "a.yaml").validate(spec).model_dump()

    assert "encoding" not in dump(SPECS[spec])
    assert dump(f"encoding: cp1251\n{SPECS[spec]}")["encoding"] == "cp1251"
