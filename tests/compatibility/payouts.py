"""A run in store format 2 that waited for a batch and then for a person: its project and maker.

PYTHONPATH=tests .venv/bin/python -m compatibility.payouts tests/fixtures/store-2-waited
"""

import sys
from pathlib import Path

from compatibility import make_fixture, support_desk
from harness.batch_endpoint import BatchEndpoint

FILES = {
    "flows/payouts.py": """
        import pinfold


        @pinfold.action(key=lambda item: item.id, irreversible=True)
        def pay(item: pinfold.Item) -> None:
            pass


        @pinfold.flow
        def payouts(claims: pinfold.Items) -> pinfold.Results:
            return pay.map(pinfold.agent("read").map(claims))
    """,
    "tasks/schemas.py": """
        from pydantic import BaseModel


        class Claim(BaseModel):
            amount: int
    """,
    "artifacts/agents/read.yaml": """
        instructions: read
        policy: payouts
        sees: [text]
        output: tasks.schemas:Claim
    """,
    "artifacts/policies/payouts.yaml": """
        actions: {pay: {max_per_run: 10, approve: output.amount > 100}}
    """,
    "artifacts/prompts/read.md": "Read the amount.\n",
    "data/claims.csv": "id,text\nsmall,5\napproved,200\ncorrected,3000\ndenied,400\n",
    "params.yaml": """
        payouts:
          params: {}
          run: {input: data/claims.csv, batch: true}
    """,
}


def main(target):
    (target / "results").mkdir(parents=True)
    with support_desk.outside_pytest(warm=False) as (scratch, _), BatchEndpoint() as provider:
        provider.script = lambda request: {"amount": int(request.text)}
        project = make_fixture.bare_project(scratch, provider, "payouts", FILES)
        project.point_at(provider, price={"input": 2, "output": 8})
        project.git("config", "user.name", "fixture")
        project.git("config", "user.email", "fixture@localhost")
        project.commit("Pay claims")
        run = project.json("run", status=5)["run_id"]
        project.pinfold("approve", run, "--item", "approved")
        project.pinfold("approve", run, "--item", "corrected", "--set", "amount=300")
        project.pinfold("approve", run, "--item", "denied", "--deny", "--reason", "paid before")
        attempt = project.json("run", "--resume", run)["attempt"]
        make_fixture.keep_one_run(target, scratch, "payouts", run, attempt)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
