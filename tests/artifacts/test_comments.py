import pytest

from harness.building import build

PROMPT = "artifacts/prompts/classify.md"


def test_text_that_jinja_would_drop_by_accident_is_warned_of_with_its_lines(project, capsys):
    project.write(PROMPT, "Label it.\n## Rules {#rules}\nBe brief.\nOrders are {ORD-####}.\n")
    project.append("artifacts/agents/classify.yaml", 'message: "{#1} {{ item.text }} {A-#}"\n')
    build(project)
    warned = capsys.readouterr().err
    assert f"{PROMPT}:2: from {{# to #}} on lines 2 to 4 is a Jinja comment" in warned
    assert "artifacts/agents/classify.yaml:" in warned


@pytest.mark.parametrize(
    "text", ["{# A\nnote. #}", "{#- A note. -#}", "{% raw %}{#rules} {ORD-####}{% endraw %}"]
)
def test_a_comment_that_is_meant_is_not(project, capsys, text):
    project.append(PROMPT, text)
    build(project)
    assert "Jinja comment" not in capsys.readouterr().err
