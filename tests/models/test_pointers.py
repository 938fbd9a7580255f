import pytest

from pinfold.errors import UsageError
from pinfold.models import pointers
from pinfold.specs import Pointer


@pytest.mark.parametrize(
    ("provider", "name", "moves"),
    [
        ("openai", "gpt-4.1", True),
        ("openai", "gpt-4.1-2025-04-14", False),
        ("anthropic", "claude-sonnet-4-5", True),
        ("anthropic", "claude-3-5-haiku-latest", True),
        ("anthropic", "claude-sonnet-4-5-20250929", False),
        ("bedrock", "amazon.nova-pro-v1:0", False),
        ("google", "gemini-2.5-flash", True),
        ("google", "gemini-2.0-flash-001", False),
        ("local", "HuggingFaceTB/SmolLM2-360M-Instruct", True),
    ],
)
def test_a_name_that_can_move_is_warned_of(provider, name, moves):
    assert bool(pointers.drift_warning(Pointer(provider=provider, name=name))) == moves


@pytest.mark.parametrize(
    ("value", "fault"),
    [(" ", "is not set"), ("sk-one\nsk-two", "holds a character"), ("sk-…", "holds a character")],
)
def test_a_key_that_cannot_work_is_refused_by_its_variables_name(monkeypatch, value, fault):
    monkeypatch.setenv("ANTHROPIC_API_KEY", value)
    with pytest.raises(UsageError, match=f"here: the variable ANTHROPIC_API_KEY {fault}") as raised:
        pointers.api_key(Pointer(provider="anthropic", name="any"), "here")
    assert "sk-" not in str(raised.value)
