"""Loading a job's flow and agents from its bundle, once for each process."""

import threading
from collections.abc import Callable
from typing import Any

import prefect

from pinfold.agents.agent import Agent
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle, variation_of
from pinfold.engine.job import Job
from pinfold.errors import UsageError, suggest
from pinfold.models import pointers
from pinfold.models.client import connections_for

FLOW_FUNCTION = "pinfold_function"
"""The attribute in which `@pinfold.flow` keeps the function that it decorated."""

importing = threading.RLock()
"""Trials share a process, and would otherwise import a project's modules at the same time."""


def function_of(value: object) -> Callable[..., Any] | None:
    """The function that the user wrote, if `value` is a Pinfold flow."""
    return vars(value).get(FLOW_FUNCTION) if isinstance(value, prefect.Flow) else None


def load_flow(bundle: Bundle, name: str) -> Any:
    """The Prefect flow, imported from the active bundle."""
    with importing:
        return code.resolve(bundle.manifest.flows[name].entrypoint, f"the flow {name}")


class AgentLoader:
    def __init__(self, job: Job) -> None:
        self._job, self.variation = job, variation_of(job.bundle)
        self._agents: dict[str, Agent] = {}

    def load(self, name: str) -> Agent:
        if name not in self._agents:
            with importing:
                if name not in self._agents:
                    self._agents[name] = self._connect(self._build(name))
        return self._agents[name]

    def _build(self, name: str) -> Agent:
        bundle = self._job.bundle
        root, catalog, manifest = bundle.root, bundle.catalog, bundle.manifest
        if name not in catalog.agents:
            raise UsageError(f'there is no agent "{name}"; {suggest(name, catalog.agents)}')
        params = manifest.flow_params(self._job.plan.flow)
        hashes = {file.name: file.sha256 for file in manifest.files if file.kind == "index"}
        return Agent(root, catalog, name, params, variation=self.variation, index_hashes=hashes)

    def _connect(self, agent: Agent) -> Agent:
        """Open its model, indexes and MCP servers, if this process will run it live."""
        job, catalog = self._job, self._job.bundle.catalog
        if job.replay or not job.plan.input.items or agent.name in self.variation.skipped:
            return agent
        spares = [n for used in agent.pointer_names for n in catalog.pointers[used].fallback]
        for name in [*agent.pointer_names, *(n for n in spares if n in job.fallbacks)]:
            where = catalog.pointers.documents[name].where("api_key_env")
            if not job.on_workers:
                connections_for(job.settings).connect(catalog.pointers[name], where)
            elif not job.on_other_machines:
                pointers.api_key(catalog.pointers[name], where)
        for name in agent.embedder_names if not job.on_other_machines else ():
            where = catalog.pointers.documents[name].where("api_key_env")
            connections_for(job.settings).embedder(catalog.pointers[name], where)
        if not job.on_workers:
            for index in agent.index_names:
                agent.indexes[index].prepare()
            for server in agent.mcp_clients:
                server.start(agent.mcp_schemas[server.name])
        return agent
