"""LangChain's agent on LangGraph, with the SQLite checkpointer."""

import asyncio

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from workload import BASE_URL, PROMPT, Sentiment, deliver, each, plan_of


async def main():
    model = ChatOpenAI(model="scripted", base_url=BASE_URL, api_key="none")
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        agent = create_agent(model, [plan_of], system_prompt=PROMPT, checkpointer=saver)

        async def label(text):
            thread = {"configurable": {"thread_id": text}}
            state = await agent.ainvoke({"messages": [("user", text)]}, thread)
            return Sentiment.model_validate_json(state["messages"][-1].content)

        return await each(label)


deliver(asyncio.run(main()))
