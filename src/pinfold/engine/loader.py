"""Loading a job's flow and agents from its bundle, once for each process."""

import threading
from collections.abc import Callable
from typing import Any

import prefect

from pinfold.agents.agent import Agent, GateJudge, load_judges
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle, variation_of
from pinfold.engine import flow_scan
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
        self._judges: dict[str, dict[str, GateJudge]] = {}

    def preload(self) -> None:
        """Load every agent and judge that the flow is known to use."""
        bundle, flow = self._job.bundle, self._job.plan.flow
        for name in bundle.manifest.flows[flow].agents:
            self.load(name)
        if judged := [name for name, policy in bundle.catalog.policies.items() if policy.judges]:
            named = (step for step in flow_scan.steps_in_bundle(bundle, flow) if step.name)
            for policy in flow_scan.output_policies(named, judged):
                self.output_judges(policy)

    def load(self, name: str) -> Agent:
        if name not in self._agents:
            with importing:
                if name not in self._agents:
                    agent = self._build(name)
                    if name not in self.variation.skipped:
                        self._connect(agent, on_workers=self._job.on_workers)
                    self._agents[name] = agent
        return self._agents[name]

    def output_judges(self, policy: str) -> dict[str, GateJudge]:
        """The judges of a computed output. Like its step, they run in the flow's process."""
        with importing:
            if policy not in self._judges:
                judges = load_judges(self._job.bundle.catalog, policy, self._build)
                for agent in dict.fromkeys(judge.agent for judge in judges.values()):
                    self._connect(agent, on_workers=False)
                self._judges[policy] = judges
        return self._judges[policy]

    def _build(self, name: str) -> Agent:
        bundle, flow = self._job.bundle, self._job.plan.flow
        root, catalog, manifest = bundle.root, bundle.catalog, bundle.manifest
        if name not in catalog.agents:
            raise UsageError(f'there is no agent "{name}"; {suggest(name, catalog.agents)}')
        catalog.agent(name, params := manifest.flow_params(flow), flow)  # Its error names the flow.
        hashes = {file.name: file.sha256 for file in manifest.files if file.kind == "index"}
        return Agent(root, catalog, name, params, variation=self.variation, index_hashes=hashes)

    def _check_batches(self, agent: Agent) -> None:
        from pinfold.agents import batching

        known = self._job.bundle.catalog.pointers
        for name in agent.pointer_names:
            if reason := batching.unsupported(known[name]):
                raise UsageError(f"{known.documents[name].where('provider')}: {reason}")

    def _connect(self, agent: Agent, *, on_workers: bool) -> None:
        """Open its model, indexes and MCP servers, if this process will run it live."""
        job, catalog = self._job, self._job.bundle.catalog
        if job.replay or not job.plan.input.items:
            return
        if job.in_batches:
            self._check_batches(agent)
        elsewhere = on_workers and job.on_other_machines
        spares = [n for used in agent.pointer_names for n in catalog.pointers[used].fallback]
        for name in [*agent.pointer_names, *(n for n in spares if n in job.fallbacks)]:
            where = catalog.pointers.documents[name].where("api_key_env")
            if not on_workers:
                connections_for(job.settings).connect(catalog.pointers[name], where)
            elif not elsewhere:
                pointers.api_key(catalog.pointers[name], where)
        for name in agent.embedder_names if not elsewhere else ():
            where = catalog.pointers.documents[name].where("api_key_env")
            connections_for(job.settings).embedder(catalog.pointers[name], where)
        if not on_workers:
            for index in agent.index_names:
                agent.indexes[index].prepare()
            for server in agent.mcp_clients:
                server.start(agent.mcp_schemas[server.name])
        for judge in dict.fromkeys(each.agent for each in agent.judges.values()):
            self._connect(judge, on_workers=on_workers)
