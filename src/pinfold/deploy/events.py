"""Releases and alarms as Prefect events, for a team's own automations to act on."""

from pinfold.prefect_api.events import emit

__all__ = ["emit"]
