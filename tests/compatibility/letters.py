"""A run in store format 2, with files and each kind of step: its project, model and maker.

PYTHONPATH=tests .venv/bin/python -m compatibility.letters tests/fixtures/store-2
"""

import json
import re
import sys
from pathlib import Path

from compatibility import make_fixture, support_desk
from harness.documents import write_png

LETTERS = {"two-pages.txt": "3\n4", "smudged.txt": "5\nsmudge", "torn.txt": "torn", "empty.txt": ""}

FILES = {
    "flows/letters.py": """
        import pinfold


        @pinfold.flow
        def letters(files: pinfold.Items) -> pinfold.Results:
            lines = files.split(
                lambda item: [{"text": "stamp"}]
                if item["file"].media_type == "image/png"
                else [{"text": line} for line in item["file"].text().splitlines()]
            )
            cheap = pinfold.agent("cheap").map(lines)
            read = cheap.merge(pinfold.agent("strong").map(cheap.rejected)).join("lines")
            added = read.with_output(lambda item: {"sum": sum(x["amount"] for x in item["lines"])})
            counted = added.group().with_output(lambda item: len(item["members"]), name="count")
            return added.merge(counted)
    """,
    "tasks/schemas.py": """
        from pydantic import BaseModel


        class Line(BaseModel):
            amount: int
    """,
    "artifacts/agents/cheap.yaml": """
        instructions: read
        policy: lenient
        sees: [text]
        output: tasks.schemas:Line
    """,
    "artifacts/agents/strong.yaml": """
        instructions: read
        policy: lenient
        sees: [text, file]
        output: tasks.schemas:Line
    """,
    "artifacts/policies/lenient.yaml": "max_not_accepted: 0.5\n",
    "artifacts/prompts/read.md": "Read the amount.\n",
    "artifacts/models/default.yaml": """
        provider: openai
        name: scripted-2026-01-01
        base_url: http://localhost:9/v1
        price: {input: 2, output: 8}
    """,
    "params.yaml": """
        letters:
          params: {}
          run: {input: data/letters, concurrency: 1, retries: 0}
    """,
}


def script(request):
    """Only with the file in sight can a stamp or a smudge be read, and a torn line never."""
    sent = json.dumps(request.body)
    if "data:image/png" in sent:
        return {"amount": 100}
    if "5\\nsmudge" in sent:
        return {"amount": 6}
    digits = re.search(r"\d+", request.text)
    return {"amount": int(digits[0]) if digits and not request.turn else "unreadable"}


def main(target):
    (target / "results").mkdir(parents=True)
    with support_desk.outside_pytest(warm=False) as (scratch, endpoint):
        project = make_fixture.bare_project(scratch, endpoint, "letters", FILES)
        for name, text in (LETTERS | {f"plain-{n}.txt": "1" for n in "12"}).items():
            project.write(f"data/letters/{name}", text)
        write_png(project.root / "data/letters/stamp.png")
        project.commit("Read letters")
        endpoint.script = script
        run = project.json("run")["run_id"]
        make_fixture.keep_one_run(target, scratch, "letters", run)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
