"""An agent spec with all that it names resolved."""

import inspect
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from pinfold import hashes, retrieval
from pinfold.actions.action import Action
from pinfold.artifacts import code
from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.artifacts.templates import Templates
from pinfold.errors import UsageError
from pinfold.gate.verdict import Gate
from pinfold.items import Item
from pinfold.recording.tape import CallFailed, Diverged
from pinfold.recording.tools import Tool
from pinfold.records.bundles import Kind


class Agent:
    def __init__(
        self, root: Path, catalog: Catalog, name: str, params: Mapping[str, JsonValue]
    ) -> None:
        self.name, self.params, self._root = name, dict(params), root
        self.spec = spec = catalog.agents[name]
        self.where = where = catalog.agents.documents[name].where
        self.pointer = catalog.pointers.need(spec.model, where("model"))
        self.pointer_where = catalog.pointers.documents[spec.model].where
        self.policy = catalog.policy_of(name)
        self.policy_where = catalog.policies.documents[spec.policy].where if spec.policy else where
        self.unrepaired: set[str] = set()
        """In an experiment, the rules whose violation is final."""
        self.templates = Templates(catalog.prompts)
        self.output_model = _output_model(spec.output, where("output"))
        self.gate = Gate(self.output_model, self.policy, self.policy_where, (CallFailed, Diverged))
        self.lookups = {
            key: _lookup(lookup.tool, where("lookups", key, "tool"))
            for key, lookup in spec.lookups.items()
        }
        offered = [_callable(each, where("tools", n)) for n, each in enumerate(spec.tools)]
        self.tools = {tool.name: tool for tool in offered}
        if len(self.tools) < len(offered):
            raise UsageError(f"{where('tools')}: two tools have one name; rename one")

    def seen(self, item: Item) -> dict[str, Any]:
        """The memory boundary: all that the agent, its tools and its gate will know of an item."""
        known = {"id": item.id} | item.fields | item.outputs
        return {name: known[name] for name in self.spec.sees}

    @cached_property
    def index(self) -> retrieval.Index:
        return retrieval.Index(self._index_path)

    @cached_property
    def index_sha256(self) -> str:
        return hashes.sha256_of(hashes.chunks(self._index_path))

    @cached_property
    def output_schema(self) -> dict[str, Any]:
        return self._frozen("output", self.name)

    @cached_property
    def tool_schemas(self) -> list[dict[str, Any]]:
        return [self._frozen("tool", name) for name in self.tools]

    @property
    def _index_path(self) -> Path:
        assert self.spec.retrieve
        return self._root / path_of("index", self.spec.retrieve.index)

    def _frozen(self, kind: Kind, name: str) -> dict[str, Any]:
        """The model is sent the bundle's schema, not the one that today's Pydantic would derive."""
        return dict(json.loads((self._root / path_of(kind, name)).read_bytes()))


def _output_model(reference: str, where: str) -> type[BaseModel]:
    found = code.resolve(reference, where)
    if not (inspect.isclass(found) and issubclass(found, BaseModel)):
        raise UsageError(f"{where}: {reference} must be a subclass of pydantic.BaseModel")
    return found


def _callable(reference: str, where: str) -> Tool | Action:
    found = code.resolve(reference, where)
    if isinstance(found, Action):
        return found
    if not inspect.isfunction(inspect.unwrap(found)):
        raise UsageError(f"{where}: {reference} must be a function")
    return Tool(found)


def _lookup(reference: str, where: str) -> Tool:
    found = _callable(reference, where)
    if isinstance(found, Action):
        raise UsageError(f"{where}: {reference} is an action, and a lookup may only read")
    return found
