"""MCP servers over stdio: starting them, listing their tools, and calling those."""

import asyncio
import atexit
import base64
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from pinfold import cache
from pinfold.artifacts import code, import_guard
from pinfold.artifacts.variables import Shape
from pinfold.errors import ServiceError, UsageError, require, suggest
from pinfold.gate.parsing import SchemaError
from pinfold.recording.divergence import difference
from pinfold.recording.tape import Tape
from pinfold.records.recording import coded
from pinfold.secrets import Secrets
from pinfold.specs import McpServer

ToolSchema = dict[str, Any]

_PURPOSE = "An MCP server"
_STARTING_SECONDS = 60
_CALLING_SECONDS = 86_400
"""In effect none: the policy's time limit is what ends a call."""


class _Connection:
    """A running server. Its client has a thread of its own, so that any caller can close it."""

    def __init__(self, spec: McpServer, folder: Path, where: str) -> None:
        mcp = require("mcp", extra="mcp", purpose=_PURPOSE)
        from anyio.from_thread import start_blocking_portal

        if name := next((name for name in spec.env if name not in os.environ), None):
            raise UsageError(f"{where}: the variable {name} is not set; export it for this server")
        given = {name: os.environ[name] for name in spec.env}
        self._secrets = Secrets(given)
        # `python` is then the one with the project's packages, and leaves the bundle as it is.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        roots = os.pathsep.join(import_guard.import_roots(folder))
        # A server with an environment of its own, as under `uvx`, must not get ours.
        if (overlay := cache.active_overlay()) and spec.command[0] not in ("uv", "uvx", "pipx"):
            roots, path = f"{roots}{os.pathsep}{overlay}", f"{overlay}/bin{os.pathsep}{path}"
        parameters = mcp.StdioServerParameters(
            command=spec.command[0],
            args=spec.command[1:],
            env={"PYTHONPATH": roots} | given | {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"},
            cwd=folder,
        )
        self._stack = ExitStack()
        log = self._stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        try:
            self._portal = self._stack.enter_context(start_blocking_portal())
            transport = mcp.stdio_client(parameters, log)
            client = mcp.Client(transport, read_timeout_seconds=_STARTING_SECONDS)
            session = self._portal.wrap_async_context_manager(client)
            self._client = self._stack.enter_context(session)
            self.tools = self._portal.call(self._list)
        except Exception as error:
            log.seek(0)
            said = log.read().strip().splitlines()[-1:] or [_innermost(error)]
            self.close()
            raise UsageError(
                f"{where}: the MCP server did not start: {self._secrets.scrub(said[0])}; check "
                "its command, and that its files are among the deps of the bundle stage"
            ) from None

    async def _list(self) -> dict[str, ToolSchema]:
        found, cursor = {}, None
        while True:
            page = await self._client.list_tools(cursor=cursor)
            for tool in page.tools:
                found[tool.name] = {
                    "name": tool.name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                    "returns": tool.output_schema,
                }
            if not (cursor := page.next_cursor):
                return dict(sorted(found.items()))

    async def call(self, tool: str, arguments: Mapping[str, Any]) -> object:
        call = self._portal.start_task_soon(
            self._client.call_tool, tool, arguments, _CALLING_SECONDS
        )
        try:
            result = await asyncio.wrap_future(call)
        except Exception as error:
            message = f"the MCP server of {tool} failed: {_innermost(error)}"
            raise ServiceError(self._secrets.scrub(message)) from None
        text = "\n".join(map(_block_text, result.content))
        value = text if result.structured_content is None else result.structured_content
        return self._secrets.clean({"error": text} if result.is_error else value)

    def close(self) -> None:
        # A server that has died makes its client complain, and there is nothing left to do.
        with suppress(Exception):
            self._stack.close()


def _block_text(block: Any) -> str:
    """One block of a tool's result, as the model gets it."""
    if block.type == "resource_link":
        return f"[resource_link: {block.uri}]"
    content = block.resource if block.type == "resource" else block
    if hasattr(content, "blob") and (content.mime_type or "").startswith("text/"):
        return base64.b64decode(content.blob).decode(errors="replace")
    return str(getattr(content, "text", f"[{block.type}]"))


def _innermost(error: BaseException) -> str:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error)


_starting = threading.Lock()
_running: dict[tuple[object, ...], _Connection] = {}


@atexit.register
def stop_all() -> None:
    while _running:
        _running.popitem()[1].close()


class McpClient:
    """An agent's client for one server. Nothing starts until `list_tools` or `start`."""

    def __init__(self, name: str, spec: McpServer, root: Path, where: str) -> None:
        self.name, self.spec, self.where = name, spec, where
        # A varied bundle shares its code, and so its servers, with the one that it came from.
        self._folder = code.active_root() or root
        self._key = (self._folder, tuple(spec.command), tuple(spec.env))

    @property
    def connection(self) -> _Connection:
        return _running[self._key]

    def list_tools(self) -> dict[str, ToolSchema]:
        """The schemas to freeze."""
        with closing(_Connection(self.spec, self._folder, self.where)) as connection:
            wanted = self.spec.tools or ()
            if name := next((name for name in wanted if name not in connection.tools), None):
                raise UsageError(
                    f'{self.where}: the server has no tool "{name}"; '
                    f"{suggest(name, connection.tools)}"
                )
            return self.select(connection.tools)

    def select(self, tools: dict[str, ToolSchema]) -> dict[str, ToolSchema]:
        wanted = tools if self.spec.tools is None else self.spec.tools
        return {name: schema for name, schema in tools.items() if name in wanted}

    def start(self, frozen: dict[str, ToolSchema]) -> None:
        """Run the server until this process ends. Its tools must still be those in the bundle."""
        with _starting:
            if self._key not in _running:
                _running[self._key] = _Connection(self.spec, self._folder, self.where)
        before: Any = self.select(frozen)
        now: Any = self.select(self.connection.tools)
        if before != now:
            lines = difference(before, now).splitlines()[2:]
            raise UsageError(
                f"{self.where}: the tools of the MCP server {self.name} are not those in the "
                "bundle. Go back to the server's earlier version, or accept the change with: "
                "dvc repro --force --single-item bundle\n"
                + "\n".join(["--- in the bundle", "+++ the server now", *lines])
            )


class McpTool:
    def __init__(self, server: McpClient, schema: ToolSchema) -> None:
        self.name: str = schema["name"]
        self.server, self.schema = server, schema
        self.parameters: Shape = dict.fromkeys(schema["parameters"].get("properties", ())) or None

    def bind(self, arguments: dict[str, JsonValue]) -> dict[str, Any]:
        """The arguments, if they fit the frozen schema."""
        validators = require("jsonschema.validators", extra="mcp", purpose=_PURPOSE)
        # An empty registry, so that a `$ref` in a server's schema fetches nothing.
        registry = require("referencing", extra="mcp", purpose=_PURPOSE).Registry()
        parameters = self.schema["parameters"]
        validator = validators.validator_for(parameters)(parameters, registry=registry)
        faults = {
            (
                ".".join(map(str, error.absolute_path)),
                f'"{error.validator}": {error.validator_value}',
            )
            for error in validator.iter_errors(arguments)
        }
        reasons = sorted(
            coded(
                f"invalid-{path}:{rule}", f"{path or 'the arguments'} must meet the schema's {rule}"
            )
            for path, rule in faults
        )
        if reasons:
            raise SchemaError(*reasons, rule="tools")
        return arguments

    async def invoke(self, tape: Tape, arguments: dict[str, Any]) -> JsonValue:
        return await tape.acall(
            "tool", self.name, arguments, lambda: self.server.connection.call(self.name, arguments)
        )
