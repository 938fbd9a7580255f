"""The flow of a watcher's deployment."""

from typing import Any

import prefect

from pinfold.processes import commands


@prefect.flow(name="pinfold-watch")
def watch(
    flow: str, channel: str = "production", undo: bool = False, reprocess: bool = False
) -> dict[str, Any]:
    """Diagnose the channel's failures, and roll it back where its release is to blame."""
    options = {"channel": channel, "undo": undo, "reprocess": reprocess}
    return commands.run("watch", flow, options=options)
