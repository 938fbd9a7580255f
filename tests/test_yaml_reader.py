import traceback
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from pinfold import yaml_reader
from pinfold.errors import UsageError


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Retrieve(Strict):
    index: str
    k: PositiveInt = 5


class Pattern(Strict):
    kind: Literal["pattern"]
    pattern: str


class Length(Strict):
    kind: Literal["length"]
    most: int


class Agent(Strict):
    model: str
    sees: str | list[str] = []
    retrieve: Retrieve | list[Retrieve] | None = None
    named: dict[str, Retrieve] = {}
    steps: tuple[Retrieve, ...] = ()
    rules: list[Annotated[Pattern | Length, Field(discriminator="kind")]] = []
    mode: Literal["tool", "native"] = "tool"
    share: Annotated[float, Field(le=1)] = 1
    stream: bool = False
    source: str = Field("", alias="from")

    @field_validator("source")
    @classmethod
    def _relative(cls, source):
        if source.startswith("/"):
            raise ValueError("must be relative")
        return source


def validate(text, *keys):
    return yaml_reader.parse(text, "a.yaml").validate(Agent, *keys)


def refusal(text, *keys):
    with pytest.raises(UsageError) as caught:
        validate(text, *keys)
    return str(caught.value)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_is_the_same_whichever_editor_saved_it(encoding, end):
    text = "# Café\n\nSay “hello”.  \n"
    assert yaml_reader.decode(text.replace("\n", end).encode(encoding), "p.md") == text


def test_a_missing_or_huge_file_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match=r"^p\.md: no such file"):
        yaml_reader.read_text(tmp_path / "p", "p.md")
    monkeypatch.setattr(yaml_reader.documents, "MAX_BYTES", 3)
    (tmp_path / "p").write_text("four")
    with pytest.raises(UsageError, match=r"^p\.md: has over 3 bytes"):
        yaml_reader.read_text(tmp_path / "p", "p.md")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("no", "no"),
        ("True", True),
        ("~", None),
        ("1e-5", 1e-5),
        ("-12", -12),
        ("0x1F", 31),
        ("'12'", "12"),
        ("!!str 12", "12"),
        ("007", "007"),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
        (".nan", ".nan"),
        ("1e999", "1e999"),
        ('"\\ud83d\\ude00"', "😀"),
        ("|\n  a\n  \tb\n", "a\n\tb\n"),
        ("{1: [a]}", {"1": ["a"]}),
    ],
)
def test_values_are_yaml_1_2_and_plain_json(typed, value):
    data = yaml_reader.parse(f"key: {typed}", "a.yaml").data
    assert repr(data) == repr({"key": value})


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_is_an_empty_mapping(text):
    assert yaml_reader.parse(text, "a.yaml").data == {}


def test_anchors_and_merges_work():
    data = yaml_reader.parse("a: &a {x: 1, y: 2}\nb:\n  y: 3\n  <<: *a\n", "a.yaml").data
    assert data == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}


def test_where_gives_the_line_of_a_key_or_of_its_nearest_parent(tmp_path):
    (tmp_path / "a").write_bytes(b"# note\r\na:\r\n  b:\r\n    - x\r\n    - y\r\n")
    document = yaml_reader.load(tmp_path / "a", "a.yaml")
    assert document.where("a", "b", 1) == "a.yaml:5"
    assert document.where("a", "b", 2) == "a.yaml:3"
    assert document.where("a", "absent", "deeper") == "a.yaml:2"


BOMB = "[&a0 " + "x" * 100 + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("model: b", '"model" is already set on line 1'),
        ("\tsees: a", "a tab is used"),
        ("query: {{ item.text }}", "quote it"),
        ("query: {{ item.text }} and more", "quote it"),
        ("query: {% if a %}", "quote it"),
        ("sees: !!python/object:os.system x", "tags are not supported"),
        ("sees: &a [*a]", "no anchor above it"),
        ('sees: "open\nmore: 1', "never closed"),
        ("sees: [a, b\nmore: 1", "a bracket opens here"),
        ('sees: "\\d+"', "use 'single quotes'"),
        ('sees: "\\U99999999"', "escape"),
        ("sees: Note: this", "quote a value"),
        ("sees:a\nmore: 1", 'expected "key: value"'),
        ("sees:\xa0a\nmore: 1", "no-break space"),
        ("sees: \x1b", "U+001B"),
        ("<<<<<<< HEAD\nmore: 1", "merge conflict"),
        ("--- {a: 1}", "a second document"),
        pytest.param(f"sees: {BOMB}", "aliases expand", id="alias bomb"),
        pytest.param("sees: " + "[" * 100 + "]" * 100, "nested over 64", id="deep"),
    ],
)
def test_faulty_yaml_is_refused_by_line(second, message):
    said = refusal(f"model: a\n{second}\n")
    assert said.startswith("a.yaml:2: ")
    assert message in said


def test_a_text_field_gets_a_number_as_it_was_typed():
    agent = validate("model: 3.10\nsees: [1e3, true]\nretrieve: {index: 1234567, k: 2}\n")
    assert (agent.model, agent.sees) == ("3.10", ["1e3", "true"])
    assert agent.retrieve == Retrieve(index="1234567", k=2)


def test_no_is_false_where_a_switch_is_expected():
    assert validate("model: no\nstream: no") == Agent(model="no", stream=False)


def test_a_misspelt_required_key_is_one_mistake():
    assert refusal("sees: a\nmodle: a") == 'a.yaml:2: unknown key "modle"; did you mean "model"?'


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("retrieve:\n  indx: a", '3: unknown key "indx"; did you mean "index"?'),
        ("retrieve:\n- index: a\n- k: 1", '4: "index" is missing; add it'),
        ("retrieve: {index: a, k: 0}", '2: "k" must be more than 0'),
        ("retrieve: a", '2: "retrieve" must be a mapping of "key: value" lines or a list'),
        ("named:\n  a: {index: a, zzz: 1}", '3: unknown key "zzz"; choose from: index, k'),
        ("steps:\n- index: a\n- INDEX: a", '4: unknown key "INDEX"; did you mean "index"?'),
        ("sees: {a: 1}", '2: "sees" must be text or a list'),
        ("sees:\n- a\n- [b]", '4: entry 2 of "sees" must be text'),
        ("rules:\n- kind: pattern\n  pattern: []", '4: "pattern" must be text'),
        ("rules:\n- kind: length\n  mots: 1", '4: unknown key "mots"; did you mean "most"?'),
        (
            "rules:\n- kind: other",
            '3: entry 1 of "rules" must have "kind" set to one of "pattern", "length"',
        ),
        ("mode: other", '2: "mode" must be "tool" or "native"'),
        ("share: 2", '2: "share" must be at most 1'),
        ("stream:", '2: "stream" has no value; it must be true or false'),
        ("form: a", '2: unknown key "form"; did you mean "from"?'),
        ("from: /a", '2: "from" must be relative'),
    ],
)
def test_a_mistake_is_told_in_plain_words_at_its_line(rest, message):
    assert refusal(f"model: a\n{rest}\n") == f"a.yaml:{message}"


def test_every_mistake_is_told_at_once_in_the_order_of_the_file():
    assert refusal("share: x\nmodel: []\n").splitlines() == [
        'a.yaml:1: "share" must be a number',
        'a.yaml:2: "model" must be text',
    ]


def test_a_part_of_a_file_is_validated_alone():
    text = "flows:\n  a: {model: 1.0}\n  b:\n  c: 5\n"
    assert validate(text, "flows", "a").model == "1.0"
    assert refusal(text, "flows", "b") == 'a.yaml:3: "model" is missing; add it'
    assert refusal(text, "flows", "absent") == 'a.yaml:1: "model" is missing; add it'
    assert refusal(text, "flows", "c").startswith('a.yaml:4: "c" must be a mapping')


@pytest.mark.parametrize(
    "line",
    [
        "api_key: {}",
        "mode: {}",
        "share: {}",
        "rules: [kind: {}]",
        "retrieve: {{index: a, key:{}}}",
        'sees: "{}',
        "sees: *{}",
    ],
)
def test_a_rejected_value_is_never_echoed(line):
    secret = "sk-hunter2"
    with pytest.raises(UsageError) as caught:
        validate("model: a\n" + line.format(secret))
    assert secret not in "".join(traceback.format_exception(caught.value))
