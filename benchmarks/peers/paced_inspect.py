"""Inspect AI, with its log and no display. It takes each item through all the steps.

Its concurrency is adaptive, from its default start up to the contest's, and it retries without
limit, as by default. The variant `fixed` holds the concurrency instead.
"""

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model
from inspect_ai.solver import solver
from paced_workload import MAX_TOKENS, Work, deliver

work = Work()


@solver
def step(prompt):
    async def solve(state, generate):
        text = f"{state.input_text}\n{state.output.completion}"
        state.messages = [ChatMessageSystem(content=prompt), ChatMessageUser(content=text)]
        return await generate(state)

    return solve


limit = "max_connections" if work.variant == "fixed" else "adaptive_connections"
[log] = inspect_ai.eval(
    inspect_ai.Task(
        dataset=[Sample(text, id=item) for item, text in work.texts.items()],
        solver=[step(prompt) for prompt in work.prompts],
    ),
    model=get_model("openai-api/local/scripted", base_url=work.base_url, api_key="none"),
    max_tokens=MAX_TOKENS,
    fail_on_error=False,
    log_dir="logs",
    display="none",
    **{limit: work.concurrency},
)
deliver((each.id, None if each.error else each.output.completion) for each in log.samples)
