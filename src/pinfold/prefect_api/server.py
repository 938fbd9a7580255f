"""The Prefect server that a run reports to: the configured one, or else a temporary one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from pinfold.errors import ServiceError
from pinfold.prefect_api import internals, outages, temporary_server

_START_SECONDS = 180
_ANSWER_SECONDS = 30


def configured_url() -> str | None:
    return get_current_settings().api.url


def connection_variables() -> dict[str, str]:
    """The environment variables with which another process reaches the configured server."""
    given = get_current_settings().to_environment_variables(exclude_unset=True)
    return {name: value for name, value in given.items() if name.startswith("PREFECT_API_")}


def connection_problem() -> str | None:
    """Why the configured server cannot be used, if it cannot."""
    with outages.client_without_retries(_ANSWER_SECONDS) as client:
        place = httpx.URL(configured_url() or "").copy_with(userinfo=b"")
        try:
            # Not the health check, which answers even where the login is wrong.
            client.read_flows(limit=1)
        except httpx.HTTPError as error:
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
            if status in (401, 403):
                return (
                    f"the Prefect server at {place} refuses the login; check "
                    "PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
                )
            return (
                f"the Prefect server at {place} does not answer ({outages.describe(error)}); "
                "start it, or unset PREFECT_API_URL to use a temporary one"
            )
    return None


@contextmanager
def connection(*, fall_back: bool = False) -> Iterator[Callable[[], None]]:
    """Yields a function that waits until the server answers, so a build can go on meanwhile."""
    internals.detach_console_logs()
    if configured_url():
        problem = connection_problem()
        if problem and not fall_back:
            raise ServiceError(problem)
        if not problem:
            with outages.bounded():
                yield lambda: None
            return
    home = get_current_settings().home
    with ExitStack() as stack:
        url = stack.enter_context(temporary_server.shared(home))
        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        try:
            yield lambda: _wait_for(url, home / temporary_server.LOG)
        finally:
            outages.flush()


def _wait_for(url: str, log: object) -> None:
    try:
        # Its socket is open from the start, so this request waits until the server takes it.
        httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError:
        raise ServiceError(f"Prefect's temporary server did not start; see {log}") from None
