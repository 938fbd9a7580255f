"""Bare Pydantic AI, which records nothing."""

import asyncio

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from workload import BASE_URL, PROMPT, Sentiment, deliver, each, plan_of


def labeller(**options):
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=BASE_URL, api_key="none"))
    agent = Agent(model, instructions=PROMPT, tools=[plan_of], output_type=Sentiment, **options)

    async def label(text):
        return (await agent.run(text)).output

    return label


if __name__ == "__main__":
    deliver(asyncio.run(each(labeller())))
