import pytest

from pinfold.bundles import builder, diff
from pinfold.bundles.bundle import Bundle
from pinfold.records.bundles import Manifest

PROMPT = "artifacts/prompts/classify.md"


@pytest.fixture
def shown(tmp_path):
    def bundle(root, path, content):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_bytes(content)
        return Bundle(root, Manifest(flows={}, params={}, files=[builder.describe(root, path)]))

    def shown(path, old, new):
        [change] = diff.compare(
            bundle(tmp_path / "a", path, old), bundle(tmp_path / "b", path, new)
        )
        return change.diff

    return shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_is_compared_as_a_run_reads_it(shown, encoding):
    old, new = (f"Café\r\nRefund {sum}\r\n".encode(encoding) for sum in ("£5", "€6"))
    assert shown(PROMPT, old, new) == "@@ -1,2 +1,2 @@\n Café\n-Refund £5\n+Refund €6"


def test_a_prompt_saved_in_another_encoding_has_no_changed_line(shown):
    text = "Café\n"
    assert "only line ends or the encoding" in shown(PROMPT, text.encode(), text.encode("utf-16"))


@pytest.mark.parametrize(("path", "new"), [("data/table.bin", b"a\0b\0"), (PROMPT, bytes(8))])
def test_what_is_not_text_is_not_shown(shown, path, new):
    assert shown(path, b"text", new) == "(too large to show, or not text)"
