"""Rules give the values that CEL's language definition gives."""

import pytest

from harness import other_pinfold
from pinfold.gate.expressions import Condition, ConditionError

VALUES = {"x": "ありがとうね", "at": "2024-01-01T01:30:05.250+09:00", "box": {"size": 2}}


def holds(source):
    condition = Condition(source, "policy.yaml:1")
    condition.check_names(dict.fromkeys(VALUES))
    return condition.holds(VALUES)


@pytest.mark.parametrize(
    "source",
    [
        "size(x) <= 10 && size(x) == 6 && x.size() == 6 && size ('😀') == 1",
        "size(bytes(x)) == 18 && size([x, x]) == 2 && size(box) == 1",
        "[x].all(each, each.size() == 6) && x.substring(size(x) - 1) == 'ね'",
        "x.charAt(1) == 'り' && x.indexOf('と') == 3 && x.reverse().startsWith('ね')",
        r"' \u00a0a b\n'.trim() == 'a b' && size('\x1fa '.trim()) == 2",
        r"x.matches('^.{6}$') && matches(x, r'^\p{Hiragana}+$')",
        r"'3'.matches(r'^\d$') && !'٣'.matches(r'\d') && '٣'.matches(r'^[\D]$')",
        r"'a-b.'.matches(r'^[\w.-]+$') && !'é'.matches(r'\w') && !'\u00a0'.matches(r'\s')",
        r"'éa'.matches(r'\ba') && 'ab'.matches(r'a\Bb') && r'\d'.matches(r'^\\d$')",
        r"'a.b'.matches(r'\Qa.b\E') && !'axb'.matches(r'\Qa.b\E')",
        "timestamp(at).getHours() == 16 && timestamp(at).getMinutes() == 30",
        "timestamp(at).getFullYear() == 2023 && timestamp(at).getMonth() == 11",
        "timestamp(at).getDate() == 31 && timestamp(at).getDayOfMonth() == 30",
        "timestamp(at).getDayOfWeek() == 0 && timestamp(at).getDayOfYear() == 364",
        "timestamp(at).getSeconds() == 5 && timestamp(at).getMilliseconds() == 250",
        "timestamp(at).getHours('Asia/Tokyo') == 1 && timestamp(at).getDayOfYear('+09:00') == 0",
        "timestamp(at).getMinutes('-02:30') == 0 && timestamp(at).getHours('02:00') == 18",
        "timestamp('2024-07-01T12:00:00Z').getHours('Europe/London') == 13",
        "string(timestamp(at)) == '2023-12-31T16:30:05.25Z'",
        "string(timestamp(60)) == '1970-01-01T00:01:00Z' && int(timestamp(at)) == 1704040205",
        "string(duration('1h30m')) == '5400s' && string(duration('-1.5s')) == '-1.5s'",
        "string(duration('0')) == '0s' && duration('90m').getHours() == 1",
        "duration('90m').getMinutes() == 90 && duration('-90s').getMinutes() == -1",
        "timestamp(at) + duration('24h') == timestamp('2024-01-01T16:30:05.25Z')",
        "string(true) == 'true' && string(1.5) == '1.5' && string(x) == x && int('7') == 7",
        "string(18446744073709551615u) == '18446744073709551615' && type(x) == string",
        # Only calls are rewritten.
        "box.size == 2 // it's size(x)\n && size // (\n (x) == 6",
        r"""size('size(') == 5 && size(r'\') == 1 && size('''it's size(''') == 10""",
        "size(null) == 0 || true",
    ],
)
def test_a_standard_function_gives_the_value_in_the_spec(source, capfd):
    assert holds(source)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "value",
    [
        *("size(1)", "size(null)", r"string(b'\xff')", "string([1])", "int([1])"),
        *("duration('1h 30m')", "duration('1e3s')", "duration('10000000000s')"),
        *("timestamp('2024-01-01')", "timestamp(true)", "at.getHours()"),
        *("timestamp(at).getHours('Mars/Olympus')", "duration('1h').getHours('UTC')"),
    ],
)
def test_what_the_spec_leaves_undefined_is_an_error(value):
    with pytest.raises(ConditionError):
        holds(f"{value} != null")


@pytest.mark.slow
def test_a_run_whose_rule_counted_bytes_still_replays(project, tmp_path, endpoint):
    project.write(
        "artifacts/policies/classify.yaml",
        "rules: {short: 'size(item.text) <= 10'}\nmax_not_accepted: 1",
    )
    project.write("in.csv", "text\nありがとうね\n")
    project.freeze()
    in_bytes = '"size": lambda text: len(text.encode())'
    earlier = other_pinfold.edited(tmp_path, "gate/cel_functions.py", '"size": len', in_bytes)
    run = project.json("run", "--input", "in.csv", "--out", "then.jsonl", env=earlier)
    project.pinfold("run", "--input", "in.csv", "--out", "now.jsonl")
    endpoint.requests.clear()

    replay = project.json("replay", run["run_id"], "--out", "again.jsonl")

    assert (replay["identical"], replay["on_stored_wheel"], endpoint.requests) == (True, True, [])
    assert project.read("again.jsonl") == project.read("then.jsonl")
    assert '"status":"rejected"' in project.read("then.jsonl")
    assert '"status":"accepted"' in project.read("now.jsonl")
