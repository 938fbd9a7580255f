"""`pinfold serve`: the server, the deployments and their workers, for a single machine."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.workers.process import ProcessWorker

from pinfold.errors import ServiceError, UsageError
from pinfold.log import logger
from pinfold.prefect_api import outages, server

_START = "-P -m prefect server start --host=127.0.0.1"
_START_SECONDS = 180


@contextmanager
def prefect_server(port: int) -> Iterator[None]:
    """Use the configured server, or else start one on loopback with a scheduler and a UI."""
    if server.configured_url():
        yield
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        raise UsageError(
            f"port {port} is taken; pass --port, or if that is Prefect, set PREFECT_API_URL"
        ) from None
    url, log = f"http://127.0.0.1:{port}", get_current_settings().home / "pinfold" / "serve.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *_START.split(), f"--port={port}"],
            env=os.environ
            | {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_API_URL": f"{url}/api"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Out of a Ctrl-C's reach, since the workers need it while they stop.
            start_new_session=True,
        )
    try:
        with temporary_settings({PREFECT_API_URL: f"{url}/api"}):
            deadline = time.monotonic() + _START_SECONDS
            while server.connection_problem():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ServiceError(f"the Prefect server did not start; see {log}")
                time.sleep(0.5)
            logger.info(f"Prefect is at {url}. In other shells: export PREFECT_API_URL={url}/api")
            yield
    finally:
        process.terminate()
        process.wait()


def run_workers(pools: Collection[str]) -> None:
    """Run a process worker for each work pool, until interrupted."""

    async def every() -> None:
        await asyncio.gather(*(ProcessWorker(work_pool_name=pool).start() for pool in pools))

    try:
        asyncio.run(every())
    except Exception as error:
        # A worker rides out an outage for some minutes, and then raises.
        problem = server.connection_problem() or outages.describe(error)
        raise ServiceError(f"a Prefect worker stopped: {problem}") from error
    finally:
        outages.flush()
