"""Importing this does, once, what each `pinfold` process would otherwise do for itself."""

import gc
import importlib
import os
from contextlib import suppress

from pydantic import BaseModel

for name in [
    "anyio._backends._asyncio",
    "boto3",
    "dvc.repo",
    "fastapi",
    "genai_prices.data",
    "openai.resources.chat.chat",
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


def _prefects_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("PREFECT_")}


def _build_deferred(model):
    for each in model.__subclasses__():
        if each.__module__.startswith(("pinfold", "prefect", "openai.types.chat.chat_completion")):
            with suppress(Exception):
                each.model_rebuild(raise_errors=False)
        _build_deferred(each)


_build_deferred(BaseModel)
importlib.import_module("pydantic_ai.messages").ModelMessagesTypeAdapter.rebuild()
importlib.import_module("pinfold.orchestration.environment").own_wheel()
_AT_IMPORT = _prefects_variables()
gc.freeze()


def read_prefects_settings():
    """Prefect read them as it was imported, and a fork may have been given others."""
    if _prefects_variables() != _AT_IMPORT:
        importlib.import_module("prefect.context").refresh_global_settings_context()
