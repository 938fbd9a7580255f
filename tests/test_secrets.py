import json
from urllib.parse import quote

import pytest

from pinfold.secrets import Secrets
from pinfold.specs import Pointer

KEY = 'pl/ant+ed"0123456789'


@pytest.mark.parametrize(
    "name", ["CRM_API_KEY", "db_password", "HF_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "THE_MODELS"]
)
def test_a_variable_is_secret_by_its_name_or_because_a_pointer_names_it(monkeypatch, name):
    monkeypatch.setenv(name, KEY)
    secrets = Secrets.from_env([Pointer(provider="openai", name="any", api_key_env="THE_MODELS")])
    assert secrets.found_in(f"key: {KEY}") == name


def test_ordinary_values_and_stand_ins_are_left_alone(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "customer_number")
    monkeypatch.setenv("VLLM_API_KEY", "none")
    assert Secrets.from_env().scrub("customer_number: none") == "customer_number: none"


def test_a_secret_is_replaced_at_any_depth_and_however_it_is_quoted():
    value = {KEY: [{"json": json.dumps(KEY), "url": f"?k={quote(KEY, safe='')}"}, 1, None]}
    assert Secrets({"K": KEY}).clean(value) == {
        "[K]": [{"json": '"[K]"', "url": "?k=[K]"}, 1, None]
    }


def test_a_secret_that_holds_another_is_replaced_whole():
    assert Secrets({"SHORT": KEY, "LONG": f"{KEY}-tail"}).scrub(f"{KEY}-tail") == "[LONG]"


def test_what_is_cleaned_can_be_stored_as_utf_8():
    assert Secrets({}).clean("half \ud83d").encode() == b"half ?"


def test_a_variable_that_may_be_a_key_is_judged_by_its_value(monkeypatch):
    monkeypatch.setenv("STRIPE_KEY", "sk_live_4eC39HqLyjWDarj")
    monkeypatch.setenv("SORT_KEY", "customer_identifier")

    scrubbed = Secrets.from_env().scrub("sk_live_4eC39HqLyjWDarj by customer_identifier")

    assert scrubbed == "[STRIPE_KEY] by customer_identifier"
