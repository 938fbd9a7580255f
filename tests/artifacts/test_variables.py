import pytest

from pinfold.artifacts.templates import Templates
from pinfold.artifacts.variables import TemplateChecker
from pinfold.errors import UsageError

SCOPE = {
    "item": {"text": None, "classify": {"intent": None}},
    "params": {"intents": {"billing": None}},
    "retrieved": [{"id": None, "text": None}],
}


def check(source):
    prompts = {"main": f"A first line.\n{source}", "part": "{{ doc.text }}"}
    TemplateChecker(Templates(prompts), "reply").prompt("main", SCOPE, "spec.yaml:1")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ itme }}", '"itme" is undefined for the agent reply; did you mean "item"?'),
        ("{{ item.email }}", 'does not see "item.email"; add it to "sees"'),
        ("{{ item['email'] }}", 'does not see "item.email"'),
        ("{{ item.classify.intnet }}", 'has no "item.classify.intnet"; did you mean "intent"?'),
        ("{{ params.shop }}", 'has no "params.shop"'),
        ("{{ params.intents.itmes() }}", 'has no "params.intents.itmes"'),
        ("{% if false %}{{ nope }}{% endif %}", '"nope" is undefined'),
        ("{% for d in retrieved %}{{ d.txt }}{% endfor %}", 'has no "d.txt"'),
        ("{% for d in retrieved | reverse %}{{ d.txt }}{% endfor %}", 'has no "d.txt"'),
        ("{% for d in retrieved %}{% endfor %}{{ d }}", '"d" is undefined'),
        ("{% for item in retrieved %}{% endfor %}{{ item.id }}", 'does not see "item.id"'),
        ("{{ retrieved[0].txt }}", '.txt"; did you mean "text"?'),
        ("{{ (retrieved | first).txt }}", '.txt"; did you mean "text"?'),
        ("{{ retrieved.text }}", '"retrieved" is a list'),
        ("{{ retrieved | map(attribute='txt') }}", 'has no "retrieved.txt"'),
        ("{{ retrieved | selectattr('txt') }}", 'has no "retrieved.txt"'),
        ("{{ item.text | default(nope) }}", '"nope" is undefined'),
        ("{{ item.text | uper }}", "uper"),
        ("{% if item.text %}{{ item.text | uper }}{% endif %}", 'no filter "uper"; did you mean'),
        ("{% include 'prat.md' %}", 'there is no artifacts/prompts/prat.md; did you mean "part"?'),
        ("{% include 'main.md' %}", "includes itself"),
        ("{% include item.text %}", "name the prompt to include in quotes"),
        ("{% include 3 %}", "name the prompt to include in quotes"),
        ('{{"label": "a"}}', "between {% raw %} and {% endraw %}"),
    ],
)
def test_a_name_that_no_item_could_define_is_refused_with_its_line(source, message):
    with pytest.raises(UsageError) as caught:
        check(source)
    assert str(caught.value).startswith("artifacts/prompts/main.md:2: ")
    assert message in str(caught.value)


def test_an_included_prompt_is_checked_in_the_scope_that_it_is_given():
    check("{% for doc in retrieved %}{% include 'part.md' %}{% endfor %}")
    with pytest.raises(UsageError, match=r'^artifacts/prompts/part.md:1: "doc" is undefined'):
        check("{% include 'part.md' %}")


@pytest.mark.parametrize(
    "source",
    [
        "{% for k, v in params.intents.items() %}{{ loop.index }}{{ k }}{{ v }}{% endfor %}",
        "{% set top = retrieved[0] %}{{ top.text }}",
        "{% macro line(doc) %}{{ doc.text }}{% endmacro %}{{ line(retrieved[0]) }}",
        "{{ item.email | default('none') }}{{ item.get('email') }}{{ item.text.strip() }}",
        "{% for n in range(2) if n %}{{ n }}{% endfor %}",
        "{{ retrieved | map(attribute='text') | map('upper') | join(', ') }}",
        "{% for doc in retrieved[:2] %}{{ doc.id }}{% endfor %}",
        "{% filter upper %}{{ item.text }}{% endfilter %}{% raw %}{{ free }}{% endraw %}",
    ],
)
def test_a_sound_template_passes(source):
    check(source)
