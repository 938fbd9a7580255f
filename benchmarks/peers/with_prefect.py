"""A bare Prefect flow that calls the agent."""

import asyncio

from prefect import flow
from with_pydantic_ai import labeller
from workload import deliver, each


@flow
async def classify():
    return await each(labeller())


deliver(asyncio.run(classify()))
