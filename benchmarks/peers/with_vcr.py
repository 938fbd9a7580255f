"""Bare Pydantic AI under vcrpy, which records the first time and replays after that.

It searches a cassette from the start for each request, so one cassette for all would be unfair to
it. Each wave of items has its own, in JSON, which it reads faster than its default of YAML.
"""

import asyncio
import sys

import vcr
from with_pydantic_ai import labeller
from workload import CONCURRENCY, TEXTS, deliver, each

recorder = vcr.VCR(cassette_library_dir=sys.argv[3], serializer="json", match_on=["raw_body"])


async def main():
    label, outputs = labeller(), []
    for start in range(0, len(TEXTS), CONCURRENCY):
        with recorder.use_cassette(f"{start}.json"):
            outputs += await each(label, TEXTS[start : start + CONCURRENCY])
    return outputs


deliver(asyncio.run(main()))
