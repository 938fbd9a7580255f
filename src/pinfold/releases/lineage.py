"""What a channel's history says: which releases still stand, and which were rolled back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from pinfold.records.releases import Release


@dataclass(frozen=True)
class Lineage:
    standing: list[Release]
    """The releases that rollbacks would return to, one after another. The last is live."""
    rolled_back: dict[str, Release]
    """By bundle, the rollback that took it off the channel."""

    @classmethod
    def of(cls, history: Sequence[Release]) -> "Lineage":
        standing: list[Release] = []
        rolled_back: dict[str, Release] = {}
        for release in history:
            if release.kind == "rollback" and release.previous:
                rolled_back[release.previous] = release
                bundles = [each.bundle_id for each in standing]
                if release.bundle_id in bundles:
                    # What was promoted after the target has been passed over, too.
                    del standing[bundles.index(release.bundle_id) :]
            rolled_back.pop(release.bundle_id, None)
            gone = {release.bundle_id, *rolled_back}
            standing = [*(each for each in standing if each.bundle_id not in gone), release]
        return cls(standing, rolled_back)

    @property
    def known_good(self) -> Release | None:
        """The latest release before the live one that was not itself rolled back."""
        return self.standing[-2] if len(self.standing) > 1 else None


def live_at(history: Sequence[Release], moment: datetime) -> Release | None:
    return next((each for each in reversed(history) if each.at <= moment), None)


def known_good_for(history: Sequence[Release], bundle_id: str) -> Release | None:
    """As it was when this bundle was last live. For one that never was, the live release."""
    for release in reversed(history):
        if release.bundle_id == bundle_id:
            return Lineage.of(history[: release.number]).known_good
    return history[-1] if history else None
