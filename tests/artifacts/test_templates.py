import jinja2
import pytest

from pinfold.artifacts.templates import Templates

TEMPLATES = Templates({"main": 'Say {% include "part.md" %}', "part": "{{ item.text }}"})


def test_an_items_text_is_never_evaluated():
    text = '{{ 7 * 7 }} {% include "part" %} {# kept #} <b>'
    context = {"item": {"text": text}}
    assert TEMPLATES.prompt("main", context) == f"Say {text}"
    assert TEMPLATES.value({"a": ["{{ item.text }}", "> {{ item.text }}"]}, context) == {
        "a": [text, f"> {text}"]
    }


@pytest.mark.parametrize(
    "source",
    [
        "{{ item.__class__.__mro__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ item.text | attr('__class__') }}",
        "{{ '{0.__class__}'.format(item) }}",
        "{{ item.update(text='changed') }}",
        "{{ item.tags.append(1) }}",
        "{% include '../../README.md' %}",
        "{{ range(10 ** 9) | list }}",
    ],
)
def test_a_template_reaches_nothing_but_its_context_and_changes_nothing(source):
    item = {"text": "a", "tags": []}
    for render in TEMPLATES.text, TEMPLATES.value:
        with pytest.raises((jinja2.TemplateError, OverflowError)):
            render(source, {"item": item})
    assert item == {"text": "a", "tags": []}


@pytest.mark.parametrize(
    "source",
    [
        "{{ item.nope }}",
        "{{ [item.nope] }}",
        "{{ item.nope | tojson }}",
        "{{ [item] | map(attribute='nope') }}",
        "{{ [1, 2] | random }}",
        "{{ lipsum() }}",
        "{{ item.text.upper }}",
    ],
)
def test_what_is_undefined_or_would_not_replay_is_an_error(source):
    for render in TEMPLATES.text, TEMPLATES.value:
        with pytest.raises(jinja2.TemplateError):
            render(source, {"item": {"text": "a"}})


def test_a_lone_expression_keeps_its_type_and_a_generator_prints_as_a_list():
    context = {"rows": [{"n": 1}, {"n": 2}]}
    assert TEMPLATES.value("{{ rows | map(attribute='n') }}", context) == [1, 2]
    assert TEMPLATES.value("n: {{ rows | map(attribute='n') }}", context) == "n: [1, 2]"
    assert TEMPLATES.value("{{ rows[0].n }}{{ rows[1].n }}", context) == "12"


def test_a_column_named_like_a_method_is_the_column():
    assert TEMPLATES.text("{{ item.items | tojson }}", {"item": {"items": "é<"}}) == '"é<"'
