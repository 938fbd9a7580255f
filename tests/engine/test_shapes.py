"""Splitting, joining, grouping, trying again, merging and computing outputs, in whole runs."""

import sys
from collections import Counter

import pytest
from pydantic import BaseModel

import pinfold
from pinfold.engine.steps import group, split
from pinfold.report.formatting import step_notes

a, b, c = map(pinfold.agent, "abc")
DOCUMENTS = {"x": {"pages": 2, "title": "X"}, "y": {"pages": 3}, "z": {"pages": 0}}


def pages(item):
    return ({"page": n} for n in range(1, item["pages"] + 1))


def total(item):
    return {"value": sum(each["value"] for each in item["read"] if each)}


def voted(items):
    return a.map(items).merge(b.map(items))


def by_size(items):
    return b.map(items.with_field("size", lambda item: 5 - item["pages"]).group("size"))


def act():
    return sys.modules["flows.classify"].act


def test_a_part_has_its_parents_fields_and_knows_its_parent(flows):
    seen = []

    def body(items):
        seen.extend(parts := items.split(pages))
        return a.map(parts)

    ran = flows.run(body, DOCUMENTS)
    assert (seen[1].id, seen[1].parent) == ("x/2", "x")
    assert seen[1].fields == {"pages": 2, "title": "X", "page": 2}
    assert [(line["id"], line.get("parent")) for line in ran.lines] == [
        *[("x/1", "x"), ("x/2", "x"), ("y/1", "y"), ("y/2", "y"), ("y/3", "y")],
        ("z", None),
    ]


@pytest.mark.parametrize(
    ("verdicts", "status", "part"),
    [({"a y/2": 0}, "rejected", "y/2"), ({"a y/1": 0, "a y/3": None}, "errored", "y/3")],
)
def test_a_document_with_a_failed_page_is_not_summed_short(flows, verdicts, status, part):
    def body(items):
        return a.map(items.split(pages)).join("read").with_output(total)

    x, y, z = flows.run(body, DOCUMENTS, verdicts | {"a x/2": 5}).lines
    assert (x["output"], z["output"]) == ({"value": 6}, {"value": 0})
    assert (y["status"], y["output"], y["failed_part"]) == (status, None, part)
    assert "it is down" in y["error"] if y["error"] else y["violations"][0]["rule"] == "positive"


def test_a_join_that_allows_failed_parts_keeps_their_places_and_says_so(flows):
    def body(items):
        joined = a.map(items.split(pages)).join("read", allow_failed=True)
        return joined.with_output(lambda item: [each and each["value"] for each in item["read"]])

    ran = flows.run(body, DOCUMENTS, {"a y/2": 0, "a x/1": 0, "a x/2": 0})
    assert [line["output"] for line in ran.lines] == [None, [1, None, 1], []]
    assert ran.statuses["x"] == "rejected"
    assert step_notes(ran.end.steps) == ["join: went on without 1 part, not accepted"]


def test_a_part_that_no_agent_answered_does_not_pass_off_its_parents_output(flows):
    def body(items):
        read = b.map(a.map(items).split(pages), where=lambda part: part["page"] == 2)
        return read.join("read").with_output(lambda item: item["read"])

    assert flows.run(body, DOCUMENTS).lines[0]["output"] == [None, {"value": 1, "by": "b"}]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda items: a.map(items).join("read"), "takes the parts that one split made"),
        (lambda items: b.map(a.map(items.split(pages)).rejected).join("r"), "lacks the part x/1"),
        (lambda items: a.map(items.group("pagse")), 'no "pagse"; did you mean "pages"?'),
        (lambda items: a.map(items).merge([]), "merge takes an earlier step's Results"),
        (lambda items: items.with_output(total, name="a"), "would replace that of the agent a"),
        (lambda items: items.with_output(total, policy="strcit"), 'did you mean "strict"?'),
        (lambda items: act().map(a.map(items).rejected), "takes only the Results of an agent"),
        (lambda items: act().map(items.with_output(lambda _: 1)), "pass policy=… to with_output"),
        (lambda items: a.map(items).merge(a.map(items.group("id"))), "is the id of a group"),
        (lambda items: a.map(items.split(pages)).merge(b.map(items.split(pages))), "one split"),
        (lambda items: a.map(items.group("pages")).merge(by_size(items)), "is the id of a group"),
    ],
)
def test_a_mistake_in_the_flow_is_named(flows, body, said):
    end = flows.run(body, DOCUMENTS, {"a y/2": 0}).end
    assert said in end.reason
    assert (end.exit_status, end.results) == (2, None)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda item: {"page": 1}, "a dict for each part, not one dict"),
        (lambda item: ["text"], "part 1 is a str; yield a dict"),
        (lambda item: iter(dict, None), "more than 3 parts"),
    ],
)
def test_a_bad_split_fails_its_own_item(flows, monkeypatch, function, said):
    monkeypatch.setattr(split, "MAX_PARTS", 3)

    def body(items):
        return a.map(items.split(lambda item: function(item) if item.id == "y" else pages(item)))

    ran = flows.run(body, DOCUMENTS)
    assert list(ran.by_id) == ["x/1", "x/2", "y", "z"]
    assert said in ran.by_id["y"]["error"]


def test_an_item_that_keeps_its_own_line_never_has_the_id_of_a_part(flows):
    rows = {"x": {"pages": 1}, "x/1": {"pages": 0}}
    lines = flows.run(lambda items: a.map(items.split(pages)), rows).lines
    assert [(each["id"], each["inputs"]) for each in lines] == [
        ("x/1", ["x"]),
        ("x/1 (input)", ["x/1"]),
    ]


def test_a_rescued_item_does_not_count_against_the_step_that_stopped_it(flows):
    def body(items):
        cheap = c.map(items)
        return cheap.merge(a.map(cheap.rejected.merge(cheap.errored)))

    ran = flows.run(body, "1234", {"c 2": 0, "c 3": None})
    assert [line["agent"] for line in ran.lines] == ["c", "a", "a", "c"]
    assert ran.end.status == "succeeded"
    assert step_notes(ran.end.steps) == ["c: 2 escalated; 2 rescued"]

    ran = flows.run(body, "1234", {"c 2": 0, "c 3": 0, "a 3": 0})
    assert "c: 1 of 4 items were not accepted" in ran.end.reason
    assert ran.statuses["3"] == "rejected"


def test_rescuing_a_document_makes_up_for_its_failed_pages(flows):
    def body(items):
        summed = c.map(items.split(pages)).join("read").with_output(total)
        return summed.merge(a.map(summed.rejected))

    ran = flows.run(body, DOCUMENTS, {"c y/1": 0, "c y/2": 0})
    assert (ran.end.status, ran.by_id["y"]["agent"]) == ("succeeded", "a")
    assert step_notes(ran.end.steps) == ["c: 1 escalated; 2 rescued"]


def test_only_an_answer_rescues_an_item_and_a_refused_output_reaches_nothing(flows):
    seen = []

    def body(items):
        first = b.map(a.map(items))
        seen.extend(again := first.rejected.with_field("hint", lambda item: "try harder"))
        second = c.map(again, where=lambda item: item.id == "2")
        act().map(second)
        return first.merge(again).merge(second)

    flows.acted.clear()
    ran = flows.run(body, "123", {"b 2": 0, "b 3": 0})
    assert ran.statuses == {"1": "accepted", "2": "accepted", "3": "rejected"}
    assert [list(item.outputs) for item in seen] == [["a"], ["a"]]
    assert [(item.id, list(item.outputs)) for item in flows.acted] == [("2", ["a", "c"])]


def test_a_field_makes_up_for_a_field_that_failed(flows):
    def body(items):
        read = items.with_field("size", lambda item: 6 // int(item.id))
        return a.map(read.merge(read.errored.with_field("size", lambda item: 0)))

    ran = flows.run(body, "01")
    assert (ran.end.status, ran.end.counts.accepted) == ("succeeded", 2)


def test_a_third_try_at_a_field_makes_up_for_both_before_it(flows):
    def body(items):
        first = items.with_field("size", lambda item: 1 / 0)
        second = first.errored.with_field("size", lambda item: 1 / 0)
        return a.map(first.merge(second.merge(second.errored.with_field("size", lambda item: 1))))

    ran = flows.run(body, "1")
    assert (ran.end.status, ran.end.counts.accepted) == ("succeeded", 1)


@pytest.mark.parametrize(
    "other_side",
    [
        lambda drafts, checked: drafts,
        lambda drafts, checked: drafts.with_field("more", lambda item: 1),
        lambda drafts, checked: a.map(drafts.split(pages), where=lambda _: False).join("read"),
        lambda drafts, checked: a.map(checked.rejected.split(pages)).join("read"),
    ],
)
def test_a_side_that_gave_no_answer_does_not_overturn_a_rejection(flows, other_side):
    def body(items):
        checked = b.map(drafts := a.map(items))
        return act().map(checked.merge(other_side(drafts, checked)))

    flows.acted.clear()
    ran = flows.run(body, DOCUMENTS, {"b x": 0})
    assert ran.statuses["x"] == "rejected"
    assert sorted(item.id for item in flows.acted) == ["y", "z"]
    assert not (ran.step("b").escalation and ran.step("b").escalation.rescued)


def test_a_rejected_item_is_rescued_in_parts_once_they_are_summed(flows):
    def body(items):
        whole = c.map(items)
        return whole.merge(a.map(whole.rejected.split(pages)).join("read").with_output(total))

    ran = flows.run(body, DOCUMENTS, {"c y": 0})
    assert (ran.end.status, ran.by_id["y"]["output"]) == ("succeeded", {"value": 3})


@pytest.mark.parametrize("guarded", [False, True])
def test_a_second_try_that_overrules_an_earlier_step_is_warned_of(flows, caplog, guarded):
    def body(items):
        cheap = b.map(a.map(items))
        screened = lambda item: not guarded or "a" in item.outputs  # noqa: E731
        return cheap.merge(c.map(cheap.rejected, where=screened))

    ran = flows.run(body, "12", {"a 1": 0, "b 2": 0})
    assert ran.statuses == {"1": "rejected" if guarded else "accepted", "2": "accepted"}
    assert caplog.text.count("1 item that the earlier step a had rejected") == (not guarded)
    assert "step b" not in caplog.text


def test_a_document_that_was_never_joined_is_not_sent_to_an_agent_that_sees_its_parts(flows):
    def body(items):
        whole = a.map(a.map(items.split(pages)).join("read"))
        return whole.merge(pinfold.agent("sums").map(whole.rejected))

    ran = flows.run(body, DOCUMENTS, {"a x/1": 0, "a y": 0})
    assert [line["agent"] or line["failed_part"] for line in ran.lines] == ["x/1", "sums", "a"]


def test_branches_merge_without_hiding_a_rejection(flows):
    def body(items):
        odd = a.map(items, where=lambda item: item.id in "13")
        return odd.merge(b.map(items, where=lambda item: item.id in "24"))

    ran = flows.run(body, "1234", {"a 3": 0, "b 4": 0})
    assert [line["agent"] or line["status"] for line in ran.lines] == ["a", "b", *["rejected"] * 2]


def test_a_vote_passes_its_schema_and_policy_before_an_action_gets_it(flows):
    class Vote(BaseModel):
        value: int

    def vote(item):
        [(value, times)] = Counter(each["value"] for each in item.outputs.values()).most_common(1)
        return {"value": "many" if value == 9 else value * (times > 1)}

    def body(items):
        votes = a.map(items).merge(b.map(items)).merge(c.map(items))
        return act().map(votes.with_output(vote, schema=Vote, policy="lenient"))

    flows.acted.clear()
    ran = flows.run(body, "123", {"a 1": 7, "c 1": 7, "b 2": 2, "c 2": 3, "a 3": 9, "b 3": 9})
    assert (ran.lines[0]["agent"], ran.lines[0]["output"]) == ("vote", {"value": 7})
    assert [line["violations"][0]["rule"] for line in ran.lines[1:]] == ["positive", "schema"]
    assert [(item.id, item.output) for item in flows.acted] == [("1", {"value": 7})]


def test_a_group_has_its_accepted_members_and_names_those_left_out(flows):
    rows = {"1": {"shop": "n"}, "2": {"shop": 7}, "3": {"shop": "n"}, "4": {"shop": "n"}}
    seen = []

    def body(items):
        seen.extend(groups := a.map(items).group("shop"))
        return b.map(groups)

    ran = flows.run(body, rows, {"a 3": 0})
    assert [(item.id, item["shop"], item["left_out"]) for item in seen] == [
        ("n", "n", ["3"]),
        ("7", 7, []),
    ]
    assert seen[1]["members"] == [{"shop": 7, "id": "2", "output": {"value": 1, "by": "a"}}]
    assert ran.statuses == {"n": "accepted", "7": "accepted", "3": "rejected"}
    assert (ran.by_id["n"]["inputs"], ran.by_id["n"]["left_out"]) == (["1", "4"], ["3"])
    assert ran.end.grouped_by == ["shop"]
    assert step_notes(ran.end.steps) == ["group: went on without 1 item, not accepted"]


def test_a_summary_merged_in_comes_last_and_leaves_each_item_a_case_of_its_own(flows):
    def body(items):
        each = a.map(items)
        return each.merge(b.map(each.group()))

    ran = flows.run(body, "123", {"a 2": 0})
    assert (list(ran.by_id), ran.end.grouped_by) == (["1", "2", "3", "all"], [])
    by_answer = flows.run(lambda items: b.map(a.map(items).group("output.value")), "xy", {"a y": 5})
    assert (list(by_answer.by_id), by_answer.end.grouped_by) == (["1", "5"], [None])


def test_a_group_too_large_for_memory_is_errored(flows, monkeypatch):
    monkeypatch.setattr(group, "MAX_GROUP_BYTES", 100)

    def body(items):
        summary = a.map(items.group())
        return summary.merge(b.map(summary.errored))  # It has no members to try again with.

    assert "group by a finer field first" in flows.run(body, "123456789").by_id["all"]["error"]


def test_the_parts_of_a_group_share_one_list_of_its_items(flows):
    sizes = []

    def body(items):
        batches = b.map(a.map(items).group().split(lambda group: [{}] * 2).split(lambda _: [{}]))
        sizes.append(batches._file.path.read_text().count("item-1"))
        return batches.merge(b.map(batches.group()))

    ran = flows.run(body, ["item-1", "item-2", "item-3"], {"a item-3": 0})
    assert sizes == [0]
    for name in "all/1/1", "all/2/1", "all":
        assert ran.by_id[name]["inputs"] == ["item-1", "item-2"]
        assert ran.by_id[name]["left_out"] == ["item-3"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda items: a.map(items).with_field("n", id), "the field n, which no later step reads"),
        (lambda items: a.map(items.split(pages)).join("read"), "the joined field read, which"),
        (lambda items: [b.map(items.group()), a.map(items)][1], "the output of the agent b, which"),
        (lambda items: a.map(a.map(items)), "the output of the agent a, which"),
        (lambda items: voted(items.split(pages)).join("read").with_output(total), "agent b, which"),
        (lambda items: b.map(a.map(items).rejected), "its results lack the others"),
        (lambda items: b.map(a.map(items.with_field("n", id), where=bool)), None),
    ],
)
def test_a_flow_is_told_of_what_it_computes_and_drops(flows, caplog, body, said):
    flows.run(body, DOCUMENTS)
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [said in each for each in warnings] == [True] * bool(said)
