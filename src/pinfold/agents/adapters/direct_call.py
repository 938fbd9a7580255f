"""An agent's function that is called outside a run, as by a unit test: it gets the working tree."""

import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

from pinfold.agents.agent import Agent
from pinfold.artifacts.catalog import Catalog
from pinfold.bundles.project import Project
from pinfold.errors import UsageError
from pinfold.gate.draft import CONTEXT, Draft
from pinfold.retrieval.hosted import HostedEmbedder

_RETRIEVED = "__pinfold_retrieved__"


@dataclass(frozen=True)
class DirectCall:
    agent: Agent
    draft: Draft

    @classmethod
    def of_caller(cls, what: str) -> "DirectCall":
        """The nearest call on the stack of a function that an agent's spec names."""
        frame, catalogs = inspect.currentframe(), dict[Path, Catalog]()
        while frame := frame and frame.f_back:
            if project := Project.nearest(Path(frame.f_code.co_filename).parent):
                if project.root not in catalogs:
                    catalogs[project.root] = Catalog.read(project.root)
                if found := cls._of_frame(frame, project, catalogs[project.root]):
                    return found
        raise UsageError(
            f"{what} works only while an agent's function is running, in a run or called by a "
            'test, and not at import; name that function under "function" in '
            "artifacts/agents/NAME.yaml"
        )

    @classmethod
    def _of_frame(cls, frame: FrameType, project: Project, catalog: Catalog) -> "DirectCall | None":
        for name, spec in catalog.agents.items():
            if spec.function and _is_running(frame, spec.function):
                params = _params_for(name, project, catalog)
                item: Any = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
                retrieved = frame.f_locals.setdefault(_RETRIEVED, [])
                draft = replace(Draft({}), item=item, retrieved=retrieved, params=params)
                return cls(Agent(project.root, catalog, name, params), draft)
        return None

    @property
    def variables(self) -> dict[str, Any]:
        return {name: getattr(self.draft, name) for name in CONTEXT}

    def search(self, index: str, query: str, k: int) -> list[dict[str, Any]]:
        self.agent.require_index(index, "pinfold.index")
        vector, known = None, self.agent.pointers
        if (name := self.agent.embedder_of(index)) and query.strip():
            embedder = HostedEmbedder(known[name], known.documents[name].where())
            [vector] = embedder.embed_batch([query], "query")
        self.draft.retrieved.extend(hits := self.agent.indexes[index].search(query, k, vector))
        return hits


def _params_for(agent: str, project: Project, catalog: Catalog) -> dict[str, Any]:
    """Those of the project's only flow, or of the only one that names this agent's model."""
    fitting = []
    for flow in project.sections() if catalog.agents[agent].param_paths else ():
        with suppress(UsageError):  # It is another flow's section, or another tool's.
            catalog.agent(agent, params := project.section(flow).params)
            fitting.append(params)
    if len(fitting) > 1:
        raise UsageError(
            f'{catalog.agents.documents[agent].where("model")}: several flows choose a "model" '
            f"for {agent}, so a direct call cannot tell which to use; test it with: pinfold run"
        )
    return fitting[0] if fitting else project.default_params()


def _is_running(frame: FrameType, reference: str) -> bool:
    module, _, name = reference.partition(":")
    function = getattr(sys.modules.get(module), name, None)
    return getattr(function and inspect.unwrap(function), "__code__", None) is frame.f_code
