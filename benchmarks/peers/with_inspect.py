"""Inspect AI, with its log and no display."""

import inspect_ai
import workload
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import tool


@tool
def plan_of():
    async def execute(customer: str) -> str:
        """The plan that a customer is on.

        Args:
            customer: Who.
        """
        return workload.plan_of(customer)

    return execute


[log] = inspect_ai.eval(
    inspect_ai.Task(
        dataset=[Sample(text) for text in workload.TEXTS],
        solver=[system_message(workload.PROMPT), use_tools(plan_of()), generate()],
    ),
    model=get_model("openai-api/local/scripted", base_url=workload.BASE_URL, api_key="none"),
    max_connections=workload.CONCURRENCY,
    max_samples=workload.CONCURRENCY,
    log_dir="logs",
    display="none",
)
workload.deliver([workload.Sentiment.model_validate_json(s.output.completion) for s in log.samples])
