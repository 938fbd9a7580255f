"""An agent: its spec, with the model, policy, tools and code that it names resolved."""

import inspect
import json
from collections.abc import Callable, Container, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, JsonValue

from pinfold import hashes
from pinfold.actions.action import Action
from pinfold.agents import source_scan
from pinfold.agents.mcp import McpClient, McpTool, ToolSchema
from pinfold.artifacts import code
from pinfold.artifacts.catalog import Catalog, path_of
from pinfold.artifacts.templates import Templates
from pinfold.documents import media_types
from pinfold.errors import UsageError, require
from pinfold.gate.draft import FOR_JUDGES
from pinfold.gate.verdict import Gate, JudgeRule
from pinfold.items import Item
from pinfold.models import attachments, file_support, pointers
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import CallFailed
from pinfold.recording.tools import Tool
from pinfold.records.bundles import Kind
from pinfold.records.variation import Variation
from pinfold.retrieval import Index
from pinfold.specs import McpServer


class GateJudge(NamedTuple):
    """A policy's check that asks an agent."""

    agent: "Agent"
    rule: JudgeRule


def load_judges(
    catalog: Catalog, policy: str | None, load: "Callable[[str], Agent]"
) -> dict[str, GateJudge]:
    """A policy's judges, by the name of the check."""
    agents = {name: load(name) for name in catalog.judges_of(policy)}
    if not (policy and agents):
        return {}
    where, templates = catalog.policies.documents[policy].where, Templates(catalog.prompts)
    return {
        name: GateJudge(agents[check.judge], JudgeRule(name, check, where, templates))
        for name, check in catalog.policies[policy].judges.items()
    }


class Agent:
    """Nothing changes it once it is built, so items and threads can share it.

    `index_hashes` saves hashing a large index again. `schemas` are the frozen schemas by path,
    during the build that has yet to write them.
    """

    def __init__(
        self,
        root: Path,
        catalog: Catalog,
        name: str,
        params: Mapping[str, JsonValue],
        *,
        variation: Variation | None = None,
        index_hashes: Mapping[str, str] | None = None,
        schemas: Mapping[str, bytes] | None = None,
    ) -> None:
        variation = variation or Variation()
        self.name, self.params, self._root = name, dict(params), root
        self._index_hashes, self._schemas = index_hashes or {}, schemas or {}
        self.spec = spec = catalog.agent(name, params)
        self.where = where = catalog.agents.documents[name].where
        self.pointers = catalog.pointers
        self.pointer = catalog.pointers.need(spec.model, where("model"))
        self.pointer_where = catalog.pointers.documents[spec.model].where
        self.policy = catalog.policy_of(name)
        self.policy_where = catalog.policies.documents[spec.policy].where if spec.policy else where
        self.unrepaired = set(variation.unrepaired.get(spec.policy or "", ()))
        """In an experiment, the rules whose violation is final."""
        self.templates = Templates(catalog.prompts)
        self.output_model = _output_model(spec.output, where("output"))
        self.gate = Gate(self.output_model, self.policy, self.policy_where, (CallFailed, Diverged))
        self.lookups = {
            key: _lookup(lookup.tool, where("lookups", key, "tool"), variation)
            for key, lookup in spec.lookups.items()
        }
        offered = [_tool(each, where("tools", n), variation) for n, each in enumerate(spec.tools)]
        self.tools = {tool.name: tool for tool in offered}
        if len(self.tools) < len(offered):
            raise UsageError(f"{where('tools')}: two tools have one name; rename one")
        self.function = _function(spec.function, where("function")) if spec.function else None
        self.mcp_clients = [
            McpClient(key, server, root, where("mcp", key)) for key, server in spec.mcp.items()
        ]
        self.indexes = {key: Index(root / path_of("index", key)) for key in catalog.indexes}
        self._index_specs = catalog.indexes
        same = partial(Agent, variation=variation, index_hashes=index_hashes, schemas=schemas)
        self.judges = load_judges(
            catalog, spec.policy, lambda key: same(root, catalog, key, params)
        )

    def visible_fields(self, item: Item) -> dict[str, Any]:
        """All that the agent, its tools and its gate will know of an item."""
        known = {"id": item.id} | item.fields | item.outputs
        return {name: known[name] for name in self.spec.sees}

    def check_files(self, item: Item, fallbacks: Container[str]) -> None:
        """Refuse a file that its model, or one of the run's `fallbacks` for it, cannot be sent."""
        for judge in self.judges.values():
            judge.agent.check_files(as_judged(item), fallbacks)
        if self.function:
            return
        names = [self.spec.model, *(name for name in self.pointer.fallback if name in fallbacks)]
        for _, file in attachments.Attachments(self.visible_fields(item)).files:
            if file.media_type == media_types.PDF:
                require("pypdf", extra="documents", purpose=f"Sending {file.name} to a model")
            for name in names:
                where = self.pointers.documents[name].where("name")
                file_support.check_accepted(self.pointers[name], file, where)

    def not_allowed(self, tool: str, key: str) -> UsageError:
        return UsageError(
            f'{self.policy_where(key)}: the agent {self.name} uses "{tool}", which its policy '
            f'does not allow; add it to the policy\'s "{key}"'
        )

    @cached_property
    def uses(self) -> list[source_scan.Use]:
        return (
            list(source_scan.find_uses(self._root, self.spec.function))
            if self.spec.function
            else []
        )

    @property
    def index_names(self) -> set[str]:
        """The indexes that it is known to search."""
        named = {use.name for use in self.uses if use.kind == "index" and use.name}
        return named | ({self.spec.retrieve.index} if self.spec.retrieve else set())

    @property
    def pointer_names(self) -> list[str]:
        """The model pointers that it is known to use, its own first."""
        named = (use.name for use in self.uses if use.kind == "model" and use.name in self.pointers)
        return list(dict.fromkeys([self.spec.model, *map(str, named)]))

    def require_index(self, name: str, where: str) -> None:
        self._index_specs.need(name, where)
        if not self.indexes[name].path.exists():
            raise UsageError(
                f"{where}: {path_of('index', name)} is not in the bundle; dvc.yaml needs the "
                "stage `index`, and build/indexes among the deps of the stage `bundle`"
            )
        self.embedder_of(name)

    def embedder_of(self, index: str) -> str | None:
        """The pointer that embeds an index's queries, which must be as it was at the build."""
        if (built := self.indexes[index].hosted) is None:
            return None
        now = pointers.identity(self.pointers.need(built.pointer, path_of("index", index)))
        if changed := [key for key in now | built.model if now.get(key) != built.model.get(key)]:
            raise UsageError(
                f"{self.pointers.documents[built.pointer].where(changed[0])}: "
                f'{path_of("index", index)} was built with another "{changed[0]}"; restore it, or '
                "build the index again with: dvc repro --force index"
            )
        return built.pointer

    @property
    def embedder_names(self) -> list[str]:
        """The pointers of the indexes that it is known to search."""
        return sorted(filter(None, map(self.embedder_of, self.index_names)))

    def index_sha256(self, name: str) -> str:
        return self._index_hashes.get(name) or hashes.hash_file(self.indexes[name].path).sha256

    @cached_property
    def mcp_schemas(self) -> dict[str, dict[str, ToolSchema]]:
        """The frozen schemas of each MCP server's tools."""
        return {
            server.name: self._frozen("tool", McpServer.frozen_as(self.name, server.name))
            for server in self.mcp_clients
        }

    @cached_property
    def mcp_tools(self) -> list[McpTool]:
        return [
            McpTool(server, schema)
            for server in self.mcp_clients
            for schema in server.select(self.mcp_schemas[server.name]).values()
        ]

    @cached_property
    def offered(self) -> dict[str, Tool | Action | McpTool]:
        """All that the model may ask for."""
        return {**self.tools, **{tool.name: tool for tool in self.mcp_tools}}

    @cached_property
    def output_schema(self) -> dict[str, Any]:
        return self._frozen("output", self.name)

    @cached_property
    def tool_schemas(self) -> list[dict[str, Any]]:
        own = [self._frozen("tool", name) for name in self.tools]
        return [*own, *(tool.schema for tool in self.mcp_tools)]

    def _frozen(self, kind: Kind, name: str) -> dict[str, Any]:
        """The model is sent the bundle's schema, not the one that today's Pydantic would derive."""
        path = path_of(kind, name)
        return dict(json.loads(self._schemas.get(path) or (self._root / path).read_bytes()))


def as_judged(item: Item) -> Item:
    """The item with every field that a judge will see, before there is an output to judge."""
    return Item(item.id, item.fields | item.outputs | dict.fromkeys(FOR_JUDGES))


def _output_model(reference: str, where: str) -> type[BaseModel]:
    found = code.resolve(reference, where)
    if not (inspect.isclass(found) and issubclass(found, BaseModel)):
        raise UsageError(f"{where}: {reference} must be a subclass of pydantic.BaseModel")
    return found


def _function(reference: str, where: str) -> Callable[..., Any]:
    found: Callable[..., Any] = code.resolve(reference, where)
    try:
        signature = inspect.signature(found)
        signature.bind({}, **({"feedback": []} if "feedback" in signature.parameters else {}))
    except (TypeError, ValueError):
        raise UsageError(
            f"{where}: {reference} must be a function of the item, and of `feedback` if it likes"
        ) from None
    return found


def _tool(reference: str, where: str, variation: Variation) -> Tool | Action:
    found = code.resolve(reference, where)
    if action := Action.declared_by(found):
        action.check_importable()
        return action
    if not inspect.isfunction(inspect.unwrap(found)):
        raise UsageError(f"{where}: {reference} must be a function")
    if stand_in := variation.tools.get(found.__name__):
        return Tool(found, code.resolve(stand_in, f"the stand-in for {found.__name__}"))
    return Tool(found)


def _lookup(reference: str, where: str, variation: Variation) -> Tool:
    found = _tool(reference, where, variation)
    if isinstance(found, Action):
        raise UsageError(f"{where}: {reference} is an action, and a lookup may only read")
    return found
