"""Which releases in a channel's history are still good, and which were rolled back."""

from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.records.releases import Release


@dataclass(frozen=True)
class ReleaseLineage:
    active: list[Release]
    """The releases that rollbacks would return to, one after another. The last is live."""
    rolled_back: dict[str, Release]
    """By bundle, the rollback that took it off the channel."""

    @classmethod
    def from_history(cls, history: Sequence[Release]) -> "ReleaseLineage":
        active: list[Release] = []
        rolled_back: dict[str, Release] = {}
        for release in history:
            if release.kind == "rollback" and release.previous:
                rolled_back[release.previous] = release
                bundles = [each.bundle_id for each in active]
                if release.bundle_id in bundles:
                    # What was promoted after the target has been passed over, too.
                    del active[bundles.index(release.bundle_id) :]
            rolled_back.pop(release.bundle_id, None)
            gone = {release.bundle_id, *rolled_back}
            active = [*(each for each in active if each.bundle_id not in gone), release]
        return cls(active, rolled_back)

    @property
    def known_good(self) -> Release | None:
        """The latest release before the live one that was not itself rolled back."""
        return self.active[-2] if len(self.active) > 1 else None


def known_good_for(history: Sequence[Release], bundle_id: str) -> Release | None:
    """The known-good release when this bundle was last live. If it never was, the live one."""
    for release in reversed(history):
        if release.bundle_id == bundle_id:
            return ReleaseLineage.from_history(history[: release.number]).known_good
    return history[-1] if history else None
