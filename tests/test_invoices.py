"""The manual's invoice pipeline, and an escalation and a vote over the same PDFs, end to end."""

import re
import shutil
import signal
import threading

import pytest

from harness import services
from harness.documents import write_pdf
from harness.endpoint import Endpoint
from harness.manual import follow

PAGE = "docs/invoices.md"
INVOICES = 60


def reader(request):
    """The cheap model cannot read a page with a discount, and each third ballot is careless."""
    if "accounts team" in request.system:
        return {"text": " ".join(request.text.split())}
    figures = re.findall(r"(.*) (-?\d+\.\d\d)", request.text)
    page = {
        "amounts": [float(amount) for name, amount in figures if name != "Total due"],
        "total": next((float(amount) for name, amount in figures if name == "Total due"), None),
    }
    if "Discount" in request.text and "Take care" not in request.system:
        return {"amounts": "unreadable"}
    return page | {"total": 1.0} if "Ballot 3" in request.text else page


@pytest.mark.usefixtures("prefect_server")
def test_the_invoice_page_leads_from_pdfs_to_checked_totals(endpoint, tmp_path):
    endpoint.script = reader
    project, printed = follow(PAGE, tmp_path, endpoint)

    joinery, printers, roastery, summary = project.lines("checked.jsonl")
    assert (joinery["id"], joinery["output"]) == ("joinery.pdf", {"added": 636.5, "total": 636.5})
    assert [each["rule"] for each in printers["violations"]] == ["reconciles"]
    assert roastery["output"]["total"] == 72
    said = "joinery.pdf: 636.5 roastery.pdf: 72.0 Not accepted: printers.pdf"
    assert (summary["id"], summary["output"]["text"]) == ("all", said)
    assert "joinery.pdf/2" in printed["show"]
    assert "identical" in printed["replay"]


ESCALATION = """
    cheap = pinfold.agent("page").map(pages)
    read = cheap.merge(pinfold.agent("careful").map(cheap.rejected))
"""
VOTE = """
    ballots = pages.split(lambda page: ({"text": f"Ballot {n}\\n{page['text']}"} for n in "123"))
    votes = pinfold.agent("careful").map(ballots).join("votes")
    read = votes.with_output(lambda page: max(page["votes"], key=page["votes"].count))
"""
SUITE = """
    cases: data/cases.csv
    files: [file]
    expect: {right-total: output.total == double(case.expected)}
    threshold: 0.7
    target: 0.95
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_endpoint, prefect_server):
    project, _ = follow(PAGE, tmp_path_factory.mktemp("page"), shared_endpoint, until="## 5.")
    project.write("artifacts/prompts/careful.md", "Take care. {% include 'page' %}")
    careful = "{instructions: careful, sees: [text], output: tasks.schemas:Page}"
    project.write("artifacts/agents/careful.yaml", careful)
    project.write("evals/invoices.yaml", SUITE)
    shutil.rmtree(project.root / "data/invoices")
    return project


def write_invoice(project, number, *, discount=False, extra=0):
    second = f"Discount -1.00\nLabour {extra + 1}.00" if discount else f"Labour {extra}.00"
    pages = f"Parts {number}.00", f"{second}\nTotal due {number + extra}.00"
    write_pdf(project.root / f"data/invoices/{number:02d}.pdf", *pages)


def totals(project, path):
    return [line["output"].get("total") for line in project.lines(path)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["invoices", "escalation", "vote"])
def test_it_resumes_runs_on_dask_is_judged_rightly_and_replays_without_files(
    built, shape, tmp_path
):
    project, numbers = built.copy(tmp_path / "project"), range(1, INVOICES + 1)
    if body := {"escalation": ESCALATION, "vote": VOTE}.get(shape):
        project.edit("flows/invoices.py", '\n    read = pinfold.agent("page").map(pages)\n', body)
    for number in numbers:
        write_invoice(project, number, discount=shape == "escalation" and number % 2 == 0)
    cases = "".join(f"{n},invoices/{n:02d}.pdf,{n}\n" for n in numbers)
    project.write("data/cases.csv", f"id,file,expected\n{cases}")
    with Endpoint() as endpoint:
        project.point_at(endpoint)
        project.build()
        stall_at, go_on = 130 if shape != "invoices" else 70, threading.Event()
        endpoint.script = lambda r: (
            (len(endpoint.requests) < stall_at or go_on.wait()) and reader(r)
        )
        killed = project.start("run")
        services.eventually(lambda: len(endpoint.requests) >= stall_at)
        killed.signal()
        killed.wait(-signal.SIGKILL)
        go_on.set()
        run = project.json("run", "--resume", "latest", "--out", "resumed.jsonl")
        assert totals(project, "resumed.jsonl") == [*numbers, None]
        assert len(endpoint.requests) <= run["usage"]["model_calls"] + 8
        if shape == "escalation":
            escalation = run["steps"][1]["escalation"]
            assert (escalation["items"], escalation["rescued"]) == (30, 30)

        on_dask = project.json("run", "--task-runner", "dask", "--out", "dask.jsonl")
        assert project.read("dask.jsonl") == project.read("resumed.jsonl")

        assert project.json("eval")["verdict"] == "pass"
        project.edit("data/cases.csv", ".pdf,", ".pdf,10")
        assert project.json("eval", status=1)["verdict"] == "fail"

    shutil.rmtree(project.root / "data")
    for each in run, on_dask:
        elsewhere = {"PINFOLD_CACHE": tmp_path / f"cache-{each['run_id']}"}
        project.pinfold("replay", each["run_id"], "--out", "again.jsonl", env=elsewhere)
        assert project.read("again.jsonl") == project.read("resumed.jsonl")


@pytest.mark.slow
def test_changing_one_pdf_changes_the_result_under_dvc_repro(built, endpoint, tmp_path):
    project, endpoint.script = built.copy(tmp_path / "project"), reader
    for number in 1, 2:
        write_invoice(project, number)
    project.dvc("repro")
    assert totals(project, "build/results.jsonl") == [1, 2, None]
    write_invoice(project, 2, extra=5)
    project.dvc("repro")
    assert totals(project, "build/results.jsonl") == [1, 7, None]
