import json

import pytest

from pinfold.errors import DamageError, UsageError
from pinfold.records.bundles import Claim, Manifest
from pinfold.records.encoding import seal, unseal

CLAIM = Claim(keys=["é"])


def test_a_sealed_record_is_plain_json_and_opens_again():
    assert json.loads(seal(CLAIM))["record"] == {"format": 1, "keys": ["é"]}
    assert unseal(Claim, seal(CLAIM), "claim") == CLAIM


def test_a_change_to_any_byte_shows_and_so_does_a_cut():
    data = seal(CLAIM)
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(DamageError, match="claim does not match its hash"):
                unseal(Claim, damaged, "claim")


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(UsageError, match=r"claim has format 99, .* upgrade Pinfold"):
        unseal(Claim, seal(Claim(format=99, keys=[])), "claim")


def test_a_record_of_another_kind_is_damage():
    with pytest.raises(DamageError, match="key is not a valid manifest record"):
        unseal(Manifest, seal(CLAIM), "key")
