"""Which stage of dvc.yaml builds a flow's bundle: one of its own, or the one that flows share."""

from collections.abc import Collection, Iterable

from pydantic import BaseModel

from pinfold.bundles.dvc_internals import DvcStage
from pinfold.errors import UsageError, suggest
from pinfold.records.bundles import BUNDLE_FOLDER, FLOW_BUNDLES


def output_of(flow: str | None) -> str:
    """The output of a flow's own stage, or with no flow, of the shared one."""
    return f"{FLOW_BUNDLES}/{flow}" if flow else BUNDLE_FOLDER


def owner_of(output: str) -> str | None:
    folder, _, flow = output.rpartition("/")
    return flow if folder == FLOW_BUNDLES else None


class BundleStages(BaseModel):
    names: dict[str, str] = {}
    """Each bundle stage's name, by its output."""
    sharing: list[str] = []
    """The flows whose params the shared stage lists. Only its build can tell of others."""

    @classmethod
    def among(cls, stages: Iterable[DvcStage]) -> "BundleStages":
        found = cls()
        for stage in stages:
            for out in stage.outs:
                if out == BUNDLE_FOLDER or owner_of(out):
                    found.names[out] = stage.name
                if out == BUNDLE_FOLDER:
                    found.sharing = [key.partition(".")[0] for keys in stage.params for key in keys]
        return found

    @property
    def owners(self) -> list[str]:
        """The flows that have a stage of their own."""
        return list(filter(None, map(owner_of, self.names)))

    @property
    def outputs(self) -> list[str]:
        return list(self.names) if self.owners else [BUNDLE_FOLDER]

    def find(self, flow: str | None) -> str | None:
        """The output that would hold the flow. With no flow, the only one."""
        if flow is None:
            return self.outputs[0] if len(self.outputs) == 1 else None
        return next((out for out in (output_of(flow), BUNDLE_FOLDER) if out in self.outputs), None)

    def choose(self, flow: str | None) -> str:
        if output := self.find(flow):
            return output
        if flow:
            raise self._no_such_flow(flow)
        unnamed = BUNDLE_FOLDER in self.names and not self.sharing
        others = f", or one that the stage {self.names[BUNDLE_FOLDER]} builds" if unnamed else ""
        raise UsageError(f"say which flow: {', '.join([*self.sharing, *self.owners])}{others}")

    def check_built(self, flow: str | None, built: Collection[str]) -> None:
        """A name with no stage of its own was taken for one of the shared stage's flows."""
        if flow and self.owners and flow not in built:
            raise self._no_such_flow(flow, built)

    def _no_such_flow(self, flow: str, shared: Iterable[str] = ()) -> UsageError:
        known = [*shared, *self.owners]
        return UsageError(f'no stage of dvc.yaml builds a flow "{flow}"; {suggest(flow, known)}')
