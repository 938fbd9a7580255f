"""What a scheduled run does before its first item. A bad release can die in any part of it."""

from pathlib import Path

from pinfold.bundles.bundle import Bundle
from pinfold.engine import inputs, loader
from pinfold.engine.inputs import InputSpec
from pinfold.environments import lockfile
from pinfold.errors import UsageError
from pinfold.records.runs import Input
from pinfold.store import Address, Store


def start_up(address: Address, bundle: Bundle, flow: str, spec: InputSpec, target: Path) -> Input:
    """Check the lock, import the flow, and snapshot the input. Call it in a child process."""
    lockfile.check_satisfied(bundle.root)
    with loader.importing:
        loader.load_flow(bundle, flow)
        try:
            return inputs.read_input(
                spec, inputs.project_root(), Store(address), bundle, flow, target
            )
        except UsageError as error:
            raise UsageError(f"{inputs.UNREADABLE}{error}") from None
