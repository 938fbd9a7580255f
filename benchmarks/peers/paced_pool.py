"""A plain pool of HTTP requests, which records nothing and tries nothing again.

It takes the steps in turn, as Pinfold does. The variant `pipelined` takes each item through all.
"""

import asyncio

import aiohttp
from paced_workload import MAX_TOKENS, Work, deliver

work = Work()
answers = dict.fromkeys(work.texts, "")


async def ask(session, prompt, item):
    messages = [
        {"role": "system", "content": prompt},
        {"role": "user", "content": f"{work.texts[item]}\n{answers[item]}"},
    ]
    request = {"model": "scripted", "messages": messages, "max_tokens": MAX_TOKENS}
    async with session.post(f"{work.base_url}/chat/completions", json=request) as response:
        reply = await response.json()
        return reply["choices"][0]["message"]["content"] if response.ok else None


async def slot(session, prompts, waiting):
    for item in waiting:
        for prompt in prompts:
            if answers[item] is not None:
                answers[item] = await ask(session, prompt, item)


async def main():
    passes = [work.prompts] if work.variant == "pipelined" else [[each] for each in work.prompts]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for prompts in passes:
            waiting = iter(work.texts)
            await asyncio.gather(
                *(slot(session, prompts, waiting) for _ in range(work.concurrency))
            )


asyncio.run(main())
deliver(answers.items())
