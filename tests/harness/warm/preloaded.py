"""Importing this does, once, what each `pinfold` process would otherwise do for itself."""

import gc
import importlib
import os
from contextlib import suppress
from functools import cache

import typer
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from pinfold import cli
from pinfold.environments import snapshot, wheels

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
    "scipy.special",
    "pinfold.history.queries",
    "pinfold.models.providers.sending",
    "pinfold.stages.builds",
    "pinfold.flows.replays",
    "pinfold.engine.steps.action",
    "pinfold.flows.decorator",
    "pinfold.experiments.trials",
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
wheels.own_wheel()
snapshot.installed()
OpenAIChatModel("scripted", provider=OpenAIProvider(api_key="none"))  # It compiles many patterns.
typer.main.get_command = cache(typer.main.get_command)
typer.main.get_command(cli.app)
_AT_IMPORT = _prefects_variables()
gc.freeze()


def refresh(packages):
    """A fork may have been given other packages, and other settings than Prefect was."""
    if packages:
        snapshot.installed.cache_clear()
    if _prefects_variables() != _AT_IMPORT:
        importlib.import_module("prefect.context").refresh_global_settings_context()
