"""The `local` provider: llama.cpp in this process, serving Chat Completions on loopback."""

import atexit
import http.client
import json
import math
import os
import secrets
import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import psutil

from pinfold.errors import UsageError, require
from pinfold.models import weights
from pinfold.specs import Pointer

_HOST = "127.0.0.1"
# llama.cpp takes the memory for a whole context at the start, and a CPU needs minutes to fill this.
_MAX_CONTEXT = 8192
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str = field(repr=False)
    context: int
    """The most tokens that a request and its reply may hold together."""


_starting = threading.Lock()
_endpoints: dict[tuple[str | None, ...], Endpoint] = {}
# By port. A server runs for as long as something refers to it.
_servers: dict[int | None, object] = {}


def serve(pointer: Pointer) -> Endpoint:
    """Where the pointer's model answers, until this process ends. The first call loads it."""
    key = (pointer.name, pointer.revision, pointer.file, pointer.sha256)
    with _starting:
        if key not in _endpoints:
            _endpoints[key] = _start(pointer)
        return _endpoints[key]


def listens_on(port: int | None) -> bool:
    return port in _servers


def _start(pointer: Pointer) -> Endpoint:
    runtime = _runtime()
    model = _gguf(pointer)
    api_key = secrets.token_urlsafe()

    params = runtime.CommonParams()
    params.model.path = str(model)
    params.model_alias = {pointer.name}
    params.hostnames, params.port, params.api_keys = [_HOST], 0, [api_key]
    params.ui = params.endpoint_slots = False
    params.verbosity = -1
    params.n_gpu_layers = 0
    params.n_ctx = _MAX_CONTEXT
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = _usable_cpus()
    # A batch cannot be interrupted, so its size is how long an exit may have to wait.
    params.n_batch = params.n_ubatch = 128
    params.warmup = params.fit_params = False
    # Sums round by the shape of the batch, so a reply would depend on what ran beside it and on
    # how much of its prompt was cached. A request may still ask for `cache_prompt`; without flash
    # attention, that shows only in a batch of one token, as when a prompt is repeated whole.
    params.n_parallel = 1
    params.cache_prompt, params.cache_ram_mib = False, 0
    params.flash_attn_type = runtime.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED

    try:
        server = runtime.Server(params)
    except RuntimeError as error:
        raise UsageError(
            f"llama.cpp could not load {pointer.name} from {model}. Check that it is a whole GGUF "
            "file of a chat model, and that it fits in memory"
        ) from error
    address = server.listening_address
    _servers[urlsplit(address).port] = server
    return Endpoint(f"{address}/v1", api_key, _context(address, api_key))


@atexit.register
def _stop() -> None:
    """Hang up on every client, since a server that stops waits for ever on an open request."""
    if not _servers:
        return
    # Listeners first, so that no client can call again.
    for status in (psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED):
        for connection in psutil.Process().net_connections("tcp4"):
            host, port = connection.laddr or (None, None)
            if connection.status == status and host == _HOST and port in _servers:
                with (
                    suppress(OSError),
                    socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as line,
                ):
                    line.shutdown(socket.SHUT_RDWR)
    _servers.clear()


def _runtime() -> ModuleType:
    # By default an OpenMP thread spins for milliseconds before it sleeps, and two processes that
    # share cores spend their time waiting for each other. OpenMP reads this as it loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        return require("xllamacpp", extra="local", purpose="A local model")
    except UsageError as error:
        if "libgomp" in str(error.__cause__):
            raise UsageError(
                "A local model needs the system's OpenMP library. On Debian or Ubuntu, install "
                "it with: apt-get install libgomp1"
            ) from error
        raise


def _gguf(pointer: Pointer) -> Path:
    if pointer.file and pointer.file.endswith(".gguf"):
        return weights.fetch(pointer, pointer.file).file
    require("gguf", extra="local", purpose="A local model")
    from pinfold.models.local import gguf_conversion

    source = weights.fetch(pointer, gguf_conversion.WEIGHTS, also=gguf_conversion.COMPANIONS)
    return gguf_conversion.to_gguf(source, pointer.name)


def _usable_cpus() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    # No file means no cgroup, and "max" no quota.
    with suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


def _context(address: str, api_key: str) -> int:
    """What the server settled on: it gives no model more context than it was trained with."""
    # Not urllib, which would send this, key and all, to a proxy named in the environment.
    with closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)) as connection:
        connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
        return int(json.load(connection.getresponse())["default_generation_settings"]["n_ctx"])
