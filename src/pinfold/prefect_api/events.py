"""Releases, alarms and approvals as Prefect events, for a team's own automations to act on."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pinfold.log import logger


def _may_have_a_server() -> bool:
    """Importing Prefect takes a second, which a rollback with no server should not wait for."""
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    places = (home / "profiles.toml", Path("prefect.toml"), Path(".env"))
    with suppress(OSError, ValueError):
        if "prefect" in tomllib.loads(Path("pyproject.toml").read_text("utf-8")).get("tool", ()):
            return True
    variables = {"PREFECT_API_URL", "PREFECT_PROFILES_PATH"} & set(map(str.upper, os.environ))
    return bool(variables) or any(place.exists() for place in places)


def has_server() -> bool:
    if not _may_have_a_server():
        return False
    from pinfold.prefect_api import server

    return bool(server.configured_url())


def emit(name: str, flow: str, channel: str, payload: dict[str, Any]) -> bool:
    """Whether a server took it. The store has the fact, so one that is down costs a warning."""
    if not has_server():
        return False

    import httpx
    from prefect.events import Event, Resource
    from prefect.exceptions import PrefectException

    from pinfold.prefect_api import outages

    resource = {
        "prefect.resource.id": f"pinfold.channel.{flow}.{channel}",
        "prefect.resource.name": f"{flow}/{channel}",
    }
    event = Event(event=f"pinfold.{name}", resource=Resource(resource), payload=payload)
    try:
        with outages.client_without_retries(seconds=5) as client:
            client.request("POST", "/events", json=[event.model_dump(mode="json")])
    except (httpx.HTTPError, PrefectException, RuntimeError) as error:
        logger.warning(f"Prefect did not take the event {event.event} ({outages.describe(error)})")
        return False
    return True
