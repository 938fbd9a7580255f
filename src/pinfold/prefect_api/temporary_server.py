"""Prefect's temporary server, shared by all the runs that need one at the same time.

Servers that start together on one database time out, and each takes seconds. So the first run
starts one, later runs join it, and it stops by itself when the last has gone, however that went.
Three file locks say who is there: the kernel releases them even for a killed process.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

LOG = "pinfold/server.log"
_LINGER_SECONDS = 1.0
"""Time to store the last task runs, which the server does in the background."""


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[IO[str]]:
    with path.open("a+") as file:
        fcntl.flock(file, mode)
        yield file


@contextmanager
def shared(home: Path) -> Iterator[str]:
    """The server's API URL, which is good until the block ends."""
    folder = (home / LOG).parent
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _locked(folder / "door.lock", fcntl.LOCK_EX):
            stack.enter_context(_locked(folder / "users.lock", fcntl.LOCK_SH))
            address = folder / "server.lock"
            address.touch()
            # A server that has withdrawn its address is on its way out, and worth waiting for.
            mode = fcntl.LOCK_EX | (fcntl.LOCK_NB if address.read_text() else 0)
            with suppress(BlockingIOError), _locked(address, mode) as alive:
                _spawn(home, alive)
            url = address.read_text()
        yield url


def _spawn(home: Path, alive: IO[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener, (home / LOG).open("w") as log:
        alive.truncate(0)
        alive.write(f"http://127.0.0.1:{listener.getsockname()[1]}/api")
        alive.flush()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in ("PREFECT_API_URL", "PREFECT_API_KEY")
        }
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(home), str(listener.fileno())],
            env=inherited
            | {
                "PREFECT_HOME": str(home),
                "PREFECT_UI_ENABLED": "false",
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            },
            cwd=home,
            pass_fds=(listener.fileno(), alive.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _stop_when_unused(folder: Path) -> None:
    while True:
        with _locked(folder / "users.lock", fcntl.LOCK_EX):
            pass
        time.sleep(_LINGER_SECONDS)
        try:
            with (
                _locked(folder / "door.lock", fcntl.LOCK_EX),
                _locked(folder / "users.lock", fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                # door.lock is held until this process is gone, so nobody joins a dying server.
                (folder / "server.lock").write_text("")
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(5)
                os._exit(0)
        except BlockingIOError:
            continue
        except FileNotFoundError:
            os._exit(0)


def _serve(home: Path, descriptor: int) -> None:
    threading.Thread(target=_stop_when_unused, args=[(home / LOG).parent], daemon=True).start()

    import uvicorn

    from pinfold.prefect_api import internals

    config = uvicorn.Config(internals.temporary_server_app(), log_level="error", lifespan="on")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
