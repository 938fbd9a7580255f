"""`pinfold.prompt`, `pinfold.index` and `pinfold.model`: a function agent's view of its bundle."""

import copy
from dataclasses import dataclass, field
from typing import Any

from pinfold.agents.adapters.direct_call import DirectCall
from pinfold.agents.adapters.functions import FunctionAgent, current, inside_pinfold
from pinfold.artifacts.catalog import path_of
from pinfold.errors import UsageError, suggest
from pinfold.models import pointers


def _caller(what: str) -> FunctionAgent | DirectCall:
    return current(what) if inside_pinfold() else DirectCall.of_caller(what)


def prompt(name: str, /, **variables: Any) -> str:
    """The running bundle's `artifacts/prompts/NAME.md`, rendered for the current item.

    It has the variables of any prompt, such as `item` and `params`, and those given here.
    """
    caller = _caller("pinfold.prompt")
    context = (caller if isinstance(caller, DirectCall) else caller.invocation).variables
    if name not in (prompts := caller.agent.templates.prompts):
        raise UsageError(f"there is no {path_of('prompt', name)}; {suggest(name, prompts)}")
    return caller.agent.templates.prompt(name, context | variables)


@dataclass(frozen=True)
class IndexHandle:
    name: str

    def search(self, query: str, k: int = 5) -> list[dict[str, Any]]:
        """Up to `k` hits, best first. They are recorded, and the gate sees them in `retrieved`."""
        return _caller("pinfold.index").search(self.name, query, k)


def index(name: str) -> IndexHandle:
    """The running bundle's index `artifacts/indexes/NAME.yaml`."""
    return IndexHandle(name)


@dataclass(frozen=True)
class ModelAccess:
    name: str
    base_url: str | None
    api_key: str = field(repr=False)
    settings: dict[str, Any]
    api_version: str | None = None


def model(name: str | None = None) -> ModelAccess:
    """The bundle's `artifacts/models/NAME.yaml` as an SDK needs it; by default the agent's own.

    A replay gets a stand-in for the key.
    """
    caller = _caller("pinfold.model")
    name, known = name or caller.agent.spec.model, caller.agent.pointers
    pointer, where = known.need(name, "pinfold.model"), known.documents[name].where("api_key_env")
    base_url, key, live = pointer.base_url, None, True
    if isinstance(caller, FunctionAgent):
        caller.pointer_names = list(dict.fromkeys([name, *caller.pointer_names]))
        live = caller.invocation.run.models is not None
    if pointer.provider != "local":
        key = pointers.api_key(pointer, where) if live else None
    elif live:
        from pinfold.models.local import llama_server

        endpoint = llama_server.serve(pointer)
        base_url, key = endpoint.base_url, endpoint.api_key
    else:
        base_url = "http://127.0.0.1/v1"
    # With no key at all, an SDK would send the one in its usual variable to this endpoint.
    key, settings = key or "none", copy.deepcopy(pointer.settings)
    return ModelAccess(pointer.name, base_url, key, settings, pointer.api_version)
