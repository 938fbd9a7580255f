"""Importing this does, once, what each `pinfold` process would otherwise do for itself."""

import gc
import importlib
from contextlib import suppress

from pydantic import BaseModel

for name in [
    "anyio._backends._asyncio",
    "boto3",
    "dvc.repo",
    "fastapi",
    "genai_prices.data",
    "openai.resources.chat",
    "prefect.main",
    "prefect.artifacts",
    "prefect.flow_engine",
    "prefect.task_engine",
    "prefect.utilities.visualization",
    "pydantic_ai.models.openai",
    "scipy.special",
    "pinfold.cli",
    "pinfold.cli.run_views",
    "pinfold.agents.providers",
    "pinfold.orchestration.building",
    "pinfold.orchestration.running",
    "pinfold.orchestration.steps",
    "pinfold.orchestration.working",
]:
    importlib.import_module(name)


def _build_deferred(model):
    for each in model.__subclasses__():
        if each.__module__.startswith(("pinfold", "prefect", "openai.types.chat.chat_completion")):
            with suppress(Exception):
                each.model_rebuild(raise_errors=False)
        _build_deferred(each)


_build_deferred(BaseModel)
importlib.import_module("pinfold.orchestration.environment").own_wheel()
gc.freeze()
