"""The work that every peer does. Each is started as: python with_PEER.py ENDPOINT ITEMS.csv"""

import asyncio
import csv
import json
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

BASE_URL = f"{sys.argv[1]}/v1"
TEXTS = [row["text"] for row in csv.DictReader(Path(sys.argv[2]).read_text().splitlines())]
PROMPT = Path(__file__).with_name("prompt.txt").read_text()
CONCURRENCY = 32


class Sentiment(BaseModel):
    label: Literal["positive", "negative", "neutral"]


def plan_of(customer: str) -> str:
    """The plan that a customer is on."""
    return f"{customer} is on the basic plan"


async def each(work, texts=TEXTS):
    places = asyncio.Semaphore(CONCURRENCY)

    async def one(text):
        async with places:
            return await work(text)

    return await asyncio.gather(*map(one, texts))


def deliver(outputs):
    assert [output.label for output in outputs] == ["positive"] * len(TEXTS)
    Path("results.jsonl").write_text("\n".join(json.dumps(dict(output)) for output in outputs))
