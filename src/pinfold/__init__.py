"""Pinfold: agent pipelines on Prefect, pinned by DVC, recorded and gated.

The names in `__all__` are the public interface, with `pinfold.checks` and `pinfold.testing`.
Every other module is private. Each name is imported on first use, to keep the command line quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinfold.agents.capabilities import capability
    from pinfold.agents.clients import async_http_client, http_client
    from pinfold.agents.hosting import index, model, prompt
    from pinfold.gate.draft import Draft
    from pinfold.items import Item
    from pinfold.orchestration.flows import flow
    from pinfold.orchestration.pulling import pull
    from pinfold.orchestration.steps import action, agent
    from pinfold.orchestration.streams import Items, Results
    from pinfold.orchestration.watcher import watch
    from pinfold.recording.tape import CallFailed
    from pinfold.recording.tools import now, random, tool

__all__ = [
    "CallFailed",
    "Draft",
    "Item",
    "Items",
    "Results",
    "action",
    "agent",
    "async_http_client",
    "capability",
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

_HOMES = {
    "agents.capabilities": ("capability",),
    "agents.clients": ("async_http_client", "http_client"),
    "agents.hosting": ("index", "model", "prompt"),
    "gate.draft": ("Draft",),
    "items": ("Item",),
    "orchestration.flows": ("flow",),
    "orchestration.pulling": ("pull",),
    "orchestration.watcher": ("watch",),
    "orchestration.steps": ("action", "agent"),
    "orchestration.streams": ("Items", "Results"),
    "recording.tape": ("CallFailed",),
    "recording.tools": ("now", "random", "tool"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"pinfold.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'pinfold' has no attribute '{name}'")
