"""A run whose replies release 2816551 read strictly: its project, its model, and its maker.

With that release checked out at RELEASE, with its tests' harness:

    PYTHONPATH=RELEASE/tests RELEASE/.venv/bin/python tests/compatibility/odd_replies.py \\
        tests/fixtures/odd-replies-2816551
"""

import json
import sys
from pathlib import Path

from compatibility import make_fixture, support_desk
from harness.endpoint import Fail, Raw, Say

TOPIC = {"topic": "refund"}
INVOICE = {"total": "12.5", "tags": ["paid"]}
LONG_TOTAL = "1234567890123456.78"


def _answer(arguments):
    return Say(calls=[("final_result", arguments)])


def _completion(finish, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", **message}}
    head = {"id": "reply", "object": "chat.completion", "created": 1, "model": "scripted"}
    return Raw(head | {"choices": [choice]})


REPLIES = {
    "plain": INVOICE,
    "prose": f"Here is the answer:\n```json\n{json.dumps(INVOICE)}\n```",
    "thoughts": f"some thoughts</think>{json.dumps(INVOICE)}",
    "quoted": _answer(json.dumps(json.dumps(INVOICE))),
    "nested": INVOICE | {"tags": '["paid"]'},
    "digits": _answer(f'{{"total": {LONG_TOTAL}, "tags": ["paid"]}}'),
    "no-finish": _completion("", content=json.dumps(INVOICE)),
    "refusal": _completion("stop", content=None, refusal="I cannot help."),
    "too-long": Fail(400, code="context_length_exceeded"),
    "function-prose": INVOICE,
}

FILES = {
    "flows/invoices.py": """
        import pinfold


        @pinfold.flow
        def invoices(items: pinfold.Items) -> pinfold.Results:
            return pinfold.agent("read").map(pinfold.agent("sort").map(items))
    """,
    "tasks/schemas.py": """
        from decimal import Decimal

        from pydantic import BaseModel


        class Topic(BaseModel):
            topic: str


        class Invoice(BaseModel):
            total: Decimal
            tags: list[str] | None
    """,
    "tasks/sort.py": """
        from openai import OpenAI

        import pinfold

        http = pinfold.http_client()


        def sort(item):
            model = pinfold.model()
            client = OpenAI(base_url=model.base_url, api_key=model.api_key, http_client=http)
            said = [{"role": "user", "content": item["text"]}]
            reply = client.chat.completions.create(model=model.name, messages=said)
            return reply.choices[0].message.content
    """,
    "artifacts/agents/sort.yaml": """
        function: tasks.sort:sort
        sees: [text]
        output: tasks.schemas:Topic
    """,
    "artifacts/agents/read.yaml": """
        instructions: read
        sees: [text]
        output: tasks.schemas:Invoice
        choices:
          tags: "{{ ['paid', 'due'] }}"
    """,
    "artifacts/prompts/read.md": "Read the invoice.\n",
    "artifacts/models/default.yaml": """
        provider: openai
        name: scripted-2026-01-01
        base_url: http://localhost:9/v1
        output_mode: tool
        price: {input: 2, output: 8}
    """,
    "params.yaml": """
        invoices:
          params: {}
          run: {input: data/items.csv, concurrency: 1, retries: 0}
    """,
}


def script(request):
    """An item's text names its reply. Only the spec agent's requests have tools."""
    if request.tools:
        return REPLIES[request.text]
    return f"Sure: {json.dumps(TOPIC)}" if request.text == "function-prose" else TOPIC


def main(target):
    (target / "results").mkdir(parents=True)
    with support_desk.outside_pytest(warm=False) as (scratch, endpoint):
        project = make_fixture.bare_project(scratch, endpoint, "invoices", FILES)
        project.write("data/items.csv", "id,text\n" + "".join(f"{n},{n}\n" for n in REPLIES))
        project.commit("Read invoices")
        endpoint.script = script
        run = project.json("run", status=1)["run_id"]
        make_fixture.keep_one_run(target, scratch, "odd", run)
        for file in target.glob("store/files/md5/*/*"):
            if file.read_bytes().startswith(b"PK"):  # The release's own fixture has this wheel.
                file.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
