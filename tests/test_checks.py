import pytest

from pinfold import Draft, checks

DOCS = [
    {"id": "refunds", "text": "We\u2019ll refund you\nwithin 30 days."},
    {"id": 7, "text": "Shipping is free."},
]


@pytest.mark.parametrize(
    ("cites", "passes"),
    [
        ("refunds", True),
        (["refunds", "7"], True),
        ([], True),
        (None, True),
        ("refund", False),
        ("", False),
        ([7, "invented"], False),
    ],
)
def test_a_citation_names_a_retrieved_document(cites, passes):
    message = checks.cited(Draft({"cites": cites}, retrieved=DOCS), field="output.cites")
    assert message == (None if passes else "output.cites cites a document that you were not given")


@pytest.mark.parametrize(
    ("quote", "passes"),
    [
        ("we'll  refund you within 30 days", True),
        ("Shipping is free.", True),
        ("refund you within 3", False),
        ("days. Shipping", False),
        ("We.ll refund", False),
        (" ", False),
    ],
)
def test_a_quotation_is_whole_words_of_one_source(quote, passes):
    draft = Draft({"quote": quote}, retrieved=DOCS)
    assert (checks.quoted(draft, field="output.quote") is None) == passes


@pytest.mark.parametrize(("ids", "passes"), [(["refunds", 7], True), ([7, "refunds"], False)])
def test_a_quotation_is_in_the_document_cited_beside_it(ids, passes):
    proofs = [{"doc": ids[0], "quote": "30 days"}, {"doc": ids[1], "quote": "is free"}]
    draft = Draft({"proofs": proofs}, retrieved=DOCS)
    message = checks.quoted(draft, field="output.proofs.quote", cites="output.proofs.doc")
    assert (message is None) == passes


@pytest.mark.parametrize(
    ("quote", "passes"),
    [("pay $5", False), ("000 and", False), ("and 2", False), ("you can", False), ("2.75%", True)],
)
def test_a_quotation_cuts_no_number_and_no_negation_short(quote, passes):
    draft = Draft({"quote": quote}, item={"text": "We pay $5,000 and 2.75%, so you can't lose."})
    assert (checks.quoted(draft, field="output.quote", source="item.text") is None) == passes


def test_a_quotation_may_come_from_the_item():
    draft = Draft({"quote": "很好"}, item={"text": "这个水壶很好用"})
    assert checks.quoted(draft, field="output.quote", source="item.text") is None


def stock(sku: str):
    return {"cup": {"left": 3}, "sold out": 0, "no": False, "empty": []}.get(sku)


@pytest.mark.parametrize(
    ("skus", "passes"),
    [(["cup", "sold out"], True), (["cup", "mug"], False), ("no", False), ("empty", False)],
)
def test_each_value_exists_in_the_lookup(skus, passes):
    message = checks.exists(Draft({"skus": skus}), field="output.skus", tool=f"{__name__}:stock")
    assert (message is None) == passes


@pytest.mark.parametrize(
    ("total", "tolerance", "passes"),
    [(5.3, 0, True), ("5.30", 0, True), (5.31, 0, False), (5.31, 0.01, True), (None, 9, False)],
)
def test_a_total_is_the_decimal_sum_of_its_parts(total, tolerance, passes):
    output = {"total": total, "lines": [{"price": 0.1}, {"price": 0.2}]}
    draft = Draft(output, tools={"order": {"postage": "5.00"}})
    parts = ["output.lines.price", "tools.order.postage"]
    message = checks.reconciles(draft, total="output.total", parts=parts, tolerance=tolerance)
    assert (message is None) == passes


@pytest.mark.parametrize(
    ("kind", "given", "said"),
    [
        ("an email address", "ada@example.com", "Write to ADA@example.com."),
        ("an email address", "ada@example.com", "ada\u200b\uff20example.com"),
        ("a phone number", "020 7946 0958", "Call +44 (0)20 7946 0958"),
        ("a phone number", "+442079460958", "Call 020-7946-0958."),
        ("a phone number", "4155550132", "Call (415) 555\u20110132"),
        ("a phone number", "+33199001234", "au 01 99 00 12 34"),
        ("a card number", "4111111111111111", "4111 1111 1111 1111 123 12/27"),
        ("a card number", "3782 822463 10005", 378282246310005),
        ("an IBAN", "gb82west12345698765432", "Pay GB82 WEST 1234 5698 7654 32."),
        ("an IBAN", "BE68539007547034", "BE68 5390 0754 7034 ASAP"),
        ("a record id", "C-1002", {"C-1002": "a key"}),
    ],
)
def test_a_detail_passes_only_if_it_was_given_in_some_spelling(kind, given, said):
    def judged(text):
        return checks.no_leaks(Draft({"deep": [said]}, item={"text": text}), patterns=[r"C-\d+"])

    assert judged(f"Mine is {given}, thanks") is None
    leaked = judged("I am nevada@example.com, C-10021, on 020 7946 0000")
    assert leaked == f"the answer holds {kind} that you were not given to pass on"


@pytest.mark.parametrize(
    "said",
    [
        "Order 52731 of 2026-01-05 10:30, or 05.01.2026, comes to 1,234,567.89 in 3-5 days.",
        "Parcel 1234 5678 9012 3456, version 10.200.3000, 0.4111111111111111 kg @ 5.00 each",
        "GB00 WEST 1234 5698 7654 32 is no account, and 4111 1111 1111 1112 no card",
        pytest.param("a" * 50_000 + "@" + "1 " * 20_000, id="long"),
    ],
)
def test_ordinary_numbers_are_no_personal_details(said):
    assert checks.no_leaks(Draft({"answer": said})) is None


def test_what_the_model_itself_sent_to_a_tool_was_not_given_to_it():
    call = {"tool": "find", "arguments": {"who": "bo@example.com"}, "result": "ada@example.com"}
    assert checks.no_leaks(Draft({"to": "ada@example.com"}, calls=[call])) is None
    assert checks.no_leaks(Draft({"to": "bo@example.com"}, calls=[call]))
    assert checks.no_leaks(Draft({"to": "ada@example.com"}, calls=[call]), given=["item"])
