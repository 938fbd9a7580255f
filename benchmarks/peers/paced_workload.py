"""The work that every peer does against the realistic provider.

Each is started beside items.csv, as: python paced_PEER.py ENDPOINT STEPS CONCURRENCY [VARIANT]
A second step sees the item's text and the first step's answer.
"""

import csv
import json
import sys
from pathlib import Path

PROMPTS = [
    "Step 1. Label the text's sentiment as positive, negative or neutral. Answer in JSON.",
    "Step 2. Check the text's label, and give the right one. Answer in JSON.",
]
MAX_TOKENS = 32


class Work:
    def __init__(self):
        endpoint, steps, concurrency, *variant = sys.argv[1:]
        self.base_url, self.prompts = f"{endpoint}/v1", PROMPTS[: int(steps)]
        self.concurrency, self.variant = int(concurrency), "".join(variant)
        rows = csv.DictReader(Path("items.csv").read_text().splitlines())
        self.texts = {row["id"]: row["text"] for row in rows}


def deliver(answers):
    """From each item's id and its last answer, which is None where it failed."""
    with Path("results.jsonl").open("w") as file:
        for item, answer in answers:
            right = answer and json.loads(answer) == {"label": "positive"}
            print(json.dumps({"id": item, "status": "accepted" if right else "errored"}), file=file)
