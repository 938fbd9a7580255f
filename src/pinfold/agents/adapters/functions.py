"""A project's own function as an agent, and what it may ask of the bundle while it runs."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue

from pinfold import hashes
from pinfold.agents.invocation import Invocation, Rejected
from pinfold.artifacts.catalog import path_of
from pinfold.errors import UsageError, suggest
from pinfold.gate import parsing
from pinfold.gate.verdict import Verdict
from pinfold.models import http_bodies, pointers
from pinfold.models.client import ModelClient
from pinfold.recording import tape as tapes
from pinfold.recording import tools
from pinfold.recording.tape import CallFailed, Diverged
from pinfold.records.encoding import dumps
from pinfold.records.recording import Failure, Reply
from pinfold.threads import in_thread

T = TypeVar("T")

_GRACE_SECONDS = 5
"""After the time limit, so that a recorded call's time-out, which replays, comes first."""


class FunctionAgent:
    """Runs the function in a thread, and does its calls on the event loop that made this."""

    def __init__(self, case: Invocation, function: Callable[..., Any]) -> None:
        self.case, self._function = case, function
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + case.agent.policy.limits.seconds + _GRACE_SECONDS
        self._pending: list[Future[Any]] = []
        self._failed: dict[str, Exception] = {}
        self._admitting = threading.Lock()
        self._running = False
        self.stop: Exception | None = None
        """What ends the item, whatever the function or its libraries go on to make of it."""

    async def conduct(self) -> Verdict:
        case, feedback = self.case, list[str]()
        repairable = "feedback" in inspect.signature(self._function).parameters
        while True:
            text = self._written(await self._run({"feedback": feedback} if repairable else {}))
            case.settle_choices()
            verdict = await case.judge(text)
            if not verdict.violations:
                return verdict
            case.refuse(text, verdict.violations)
            if not repairable:
                raise Rejected(verdict.violations)
            case.repair(verdict.violations)
            feedback = [each.message for each in verdict.violations]

    async def _run(self, options: dict[str, Any]) -> object:
        def call() -> object:
            tools.overseer.set(self)
            result = self._function(copy.deepcopy(self.case.given.item), **options)
            return asyncio.run(result) if inspect.iscoroutine(result) else result

        self._running = True
        work = in_thread(call)
        try:
            await asyncio.wait([_ended(work)], timeout=self._deadline - self._loop.time())
            self._running = False
            # A request that the function stopped waiting for is still paid for, and recorded.
            await asyncio.gather(*map(_ended, self._pending))
        finally:
            self._running = False
            for each in self._pending:
                each.cancel()
        if self.stop:
            raise self.stop
        if not work.done():
            seconds = self.case.agent.policy.limits.seconds
            message = f"the limit of {seconds:g} seconds ran out in {self.case.agent.spec.function}"
            raise CallFailed(Failure(kind="timeout", message=message))
        if isinstance(work.exception(), asyncio.CancelledError):
            raise RuntimeError("the function was cancelled by its own code")
        return work.result()

    def _written(self, output: object) -> str:
        """As a model would have written it, since the gate takes nothing on trust."""
        if isinstance(output, BaseModel):
            output = parsing.as_written(output.model_dump(mode="json", by_alias=True), type(output))
        return output if isinstance(output, str) else dumps(tools.as_json(output))

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except (CallFailed, Diverged, Rejected) as error:
            self.stop = self.stop or error
            raise

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        async def done() -> T:
            with self._stopping():
                return await work()

        self._check_running()
        self._pending.append(future := asyncio.run_coroutine_threadsafe(done(), self._loop))
        return future

    def _check_running(self) -> None:
        if not self._running:
            raise UsageError(f"the agent {self.case.agent.name} is done with this item")

    def search(self, index: str, query: str, k: int) -> list[dict[str, Any]]:
        self.case.agent.need_index(index, "pinfold.index")
        return copy.deepcopy(self._submit(lambda: self.case.retrieve(index, query, k)).result())

    def ask(
        self, request: JsonValue, live: Callable[[ModelClient], Awaitable[Reply]]
    ) -> Future[Reply]:
        """One model call. `live` makes it, where the recording does not have it."""
        case, key = self.case, hashes.digest(request)

        async def produce() -> Reply:
            assert case.services.models
            return await case.pay_for(partial(live, case.services.models))

        async def asked() -> Reply:
            if isinstance(self.stop, Rejected):
                raise self.stop
            if key in self._failed:
                # The function's own retries would multiply with those that were made already.
                raise self._failed[key]
            case.use("model_calls")
            if not case.given.prompt:
                opening = "\n".join(text for _, text in http_bodies.transcript(request))
                case.given = replace(case.given, prompt=opening)
            try:
                response = await case.tape.acall("model", case.agent.spec.model, request, produce)
            except CallFailed as error:
                self._failed[key] = error
                raise
            case.count(reply := Reply.model_validate(response))
            return reply

        return self._submit(asked)

    def check_allowed(self, tool: str) -> None:
        agent = self.case.agent
        if agent.spec.policy and tool not in agent.policy.tools:
            self.stop = self.stop or agent.forbidden(tool, "tools")
            raise self.stop

    def admit(self, tool: str, arguments: JsonValue) -> dict[str, Any]:
        """The call as rules see it. A refusal uses a repair, and may be passed on to the model."""
        case = self.case
        self._check_running()
        self.check_allowed(tool)
        with self._admitting, self._stopping():
            case.use("tool_calls")
            violations = case.agent.gate.judge_call(tool, arguments, case.given)
            if not violations:
                case.given.calls.append({"tool": tool, "arguments": arguments, "result": None})
                return case.given.calls[-1]
            case.refuse(f"{tool}({dumps(arguments)})", violations)
            case.repair(violations)
        raise Rejected(violations)


def _ended(future: Future[Any]) -> asyncio.Future[None]:
    """Done when `future` is, however that ends. Cancelling it leaves `future` alone."""
    ended = Future[None]()
    ended.set_running_or_notify_cancel()
    future.add_done_callback(lambda _: ended.set_result(None))
    return asyncio.wrap_future(ended)


async def awaited(future: Future[T]) -> T:
    """Its result, for a caller on another event loop."""
    await _ended(future)
    return future.result()


def current(what: str) -> FunctionAgent:
    host = tools.overseer.get()
    if not isinstance(host, FunctionAgent):
        raise UsageError(
            f"{what} works only while an agent's function is running on an item: not at import, "
            "and in a thread that the function starts only through contextvars.copy_context().run"
        )
    if tapes.current() is not host.case.tape:
        raise UsageError(
            f"{what} does not work inside a recorded tool, which a replay does not run; take "
            '@pinfold.tool off it, or give a Pydantic AI tool metadata={"recorded": False}'
        )
    return host


def prompt(name: str, /, **variables: Any) -> str:
    """The running bundle's `artifacts/prompts/NAME.md`, rendered for the item in hand.

    It has the variables of any prompt, such as `item` and `params`, and those given here.
    """
    case = current("pinfold.prompt").case
    if name not in (prompts := case.agent.templates.prompts):
        raise UsageError(f"there is no {path_of('prompt', name)}; {suggest(name, prompts)}")
    return case.agent.templates.prompt(name, case.context | variables)


@dataclass(frozen=True)
class Index:
    name: str

    def search(self, query: str, k: int = 5) -> list[dict[str, Any]]:
        """Up to `k` hits, best first. They are recorded, and the gate sees them in `retrieved`."""
        return current("pinfold.index").search(self.name, query, k)


def index(name: str) -> Index:
    """The running bundle's index `artifacts/indexes/NAME.yaml`."""
    return Index(name)


@dataclass(frozen=True)
class Model:
    name: str
    base_url: str | None
    api_key: str = field(repr=False)
    settings: dict[str, Any]


def model() -> Model:
    """The agent's model pointer, as an SDK needs it. A replay gets a stand-in for the key."""
    case = current("pinfold.model").case
    pointer, live = case.agent.pointer, case.services.models is not None
    base_url, key = pointer.base_url, None
    if pointer.provider != "local":
        key = pointers.api_key(pointer, case.agent.pointer_where("api_key_env")) if live else None
    elif live:
        from pinfold.models.local import llama_server

        endpoint = llama_server.serve(pointer)
        base_url, key = endpoint.base_url, endpoint.api_key
    else:
        base_url = "http://127.0.0.1/v1"
    # With no key at all, an SDK would send the one in its usual variable to this endpoint.
    return Model(pointer.name, base_url, key or "none", copy.deepcopy(pointer.settings))
