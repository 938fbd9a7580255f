"""Pinfold: agent pipelines on Prefect, pinned by DVC, recorded and gated.

The names in `__all__` are the public interface, with `pinfold.checks` and `pinfold.testing`.
Every other module is private. Each name is imported on first use, to keep the command line quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinfold.actions.context import context
    from pinfold.agents.adapters.bundle_api import index, model, prompt
    from pinfold.agents.adapters.http import async_http_client, http_client
    from pinfold.agents.adapters.pydantic_ai import capability
    from pinfold.client import Client, RecordedRun
    from pinfold.deploy.watch_flow import watch
    from pinfold.documents.file import File
    from pinfold.engine.steps.action import action
    from pinfold.engine.steps.agent import agent
    from pinfold.engine.steps.items import Items, Results
    from pinfold.errors import PinfoldError
    from pinfold.flows.decorator import flow
    from pinfold.flows.pull_step import pull
    from pinfold.gate.draft import Draft
    from pinfold.items import Item
    from pinfold.recording.tape import CallFailed
    from pinfold.recording.tools import now, random, tool

__all__ = [
    "CallFailed",
    "Client",
    "Draft",
    "File",
    "Item",
    "Items",
    "PinfoldError",
    "RecordedRun",
    "Results",
    "action",
    "agent",
    "async_http_client",
    "capability",
    "context",
    "flow",
    "http_client",
    "index",
    "model",
    "now",
    "prompt",
    "pull",
    "random",
    "tool",
    "watch",
]

_MODULES = {
    "actions.context": ("context",),
    "agents.adapters.bundle_api": ("index", "model", "prompt"),
    "agents.adapters.http": ("async_http_client", "http_client"),
    "agents.adapters.pydantic_ai": ("capability",),
    "client": ("Client", "RecordedRun"),
    "deploy.watch_flow": ("watch",),
    "documents.file": ("File",),
    "engine.steps.items": ("Items", "Results"),
    "engine.steps.action": ("action",),
    "engine.steps.agent": ("agent",),
    "errors": ("PinfoldError",),
    "flows.decorator": ("flow",),
    "flows.pull_step": ("pull",),
    "gate.draft": ("Draft",),
    "items": ("Item",),
    "recording.tape": ("CallFailed",),
    "recording.tools": ("now", "random", "tool"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"pinfold.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'pinfold' has no attribute '{name}'")
