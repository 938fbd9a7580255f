"""Pydantic AI's own PrefectDurability: a Prefect task for each model call and tool call."""

import asyncio

from prefect import flow
from pydantic_ai.durable_exec.prefect import PrefectDurability
from with_pydantic_ai import labeller
from workload import deliver, each

label = labeller(name="classify", capabilities=[PrefectDurability()])


@flow
async def classify():
    return await each(label)


deliver(asyncio.run(classify()))
