"""A project's own function as an agent: its model calls, tools and repairs."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue

from pinfold import hashes, threads
from pinfold.agents.invocation import Invocation, Rejected
from pinfold.artifacts import code
from pinfold.errors import UsageError
from pinfold.gate import parsing
from pinfold.gate.verdict import Verdict
from pinfold.models import wire_formats
from pinfold.models.client import LiveRequest
from pinfold.recording import scope, tools
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import CallFailed
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply

T = TypeVar("T")


class FunctionAgent:
    """Runs the function in a thread, and does its calls on the event loop that made this."""

    def __init__(self, invocation: Invocation) -> None:
        function = invocation.agent.function
        assert function
        self.invocation, self.agent, self._function = invocation, invocation.agent, function
        self._loop = asyncio.get_running_loop()
        self._pending: list[Future[Any]] = []
        self._failed: dict[str, Exception] = {}
        self._unwrapped: dict[str, str] = {}
        """The JSON that each reply's text was read as, for a function that returns that text."""
        self.pointer_names = [self.agent.spec.model]
        """The agent's own and those given to `pinfold.model`, the latest first."""
        self._admitting = threading.Lock()
        self._running = False
        self.error: Exception | None = None
        """The error that ends the item, even if the function or its libraries catch it."""

    async def answer(self) -> Verdict:
        invocation, feedback = self.invocation, list[str]()
        repairable = "feedback" in inspect.signature(self._function).parameters
        while True:
            text = self._as_text(await self._run({"feedback": feedback} if repairable else {}))
            invocation.evaluate_choices()
            verdict = await invocation.judge(self._unwrapped.get(text.strip(), text))
            if not verdict.violations:
                return verdict
            violations = invocation.refuse(text, verdict.violations)
            if not repairable:
                raise Rejected(violations)
            invocation.use_repair(violations)
            feedback = [each.message for each in violations]

    async def _run(self, options: dict[str, Any]) -> object:
        def call() -> object:
            with scope.enter(agent=self):
                result = self._function(copy.deepcopy(self.invocation.draft.item), **options)
                return asyncio.run(result) if inspect.iscoroutine(result) else result

        self._running = True
        work = threads.in_thread(call)
        try:
            with suppress(TimeoutError):
                async with self.invocation.tape.time_limit.enforced(grace=True):
                    await threads.finished(work)
            self._running = False
            # A request that the function stopped waiting for is still paid for, and recorded.
            await asyncio.gather(*map(threads.finished, self._pending))
        finally:
            self._running = False
            for each in self._pending:
                each.cancel()
        if self.error:
            raise self.error
        if not work.done():
            raise self.invocation.tape.timed_out(str(self.agent.spec.function))
        if isinstance(work.exception(), asyncio.CancelledError):
            raise RuntimeError("the function was cancelled by its own code")
        return work.result()

    def _as_text(self, output: object) -> str:
        """The output as a model would have written it, since the gate takes nothing on trust."""
        if isinstance(output, BaseModel):
            output = parsing.as_written(output.model_dump(mode="json", by_alias=True), type(output))
        return output if isinstance(output, str) else dumps(tools.as_json(output))

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except (CallFailed, Diverged, Rejected) as error:
            self.error = self.error or error
            raise

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        async def done() -> T:
            with self._keeping_error():
                return await work()

        self._check_running()
        self._pending.append(future := asyncio.run_coroutine_threadsafe(done(), self._loop))
        return future

    def _check_running(self) -> None:
        if not self._running:
            raise UsageError(f"the agent {self.agent.name} has already finished this item")

    def search(self, index: str, query: str, k: int) -> list[dict[str, Any]]:
        self.agent.require_index(index, "pinfold.index")
        hits = self._submit(lambda: self.invocation.retrieve(index, query, k)).result()
        return copy.deepcopy(hits)

    def call_model(self, request: JsonValue, live: LiveRequest) -> Future[Reply]:
        invocation, key = self.invocation, hashes.digest(request)

        async def call() -> Reply:
            if isinstance(self.error, Rejected):
                raise self.error
            if key in self._failed:
                # The function's own retries would multiply with those that were made already.
                raise self._failed[key]
            if not invocation.draft.prompt:
                opening = "\n".join(text for _, text in wire_formats.transcript(request))
                opening = invocation.tape.without_files(opening)
                invocation.draft = replace(invocation.draft, prompt=opening)
            try:
                reply = Reply.model_validate(await invocation.call_model(request, live))
            except CallFailed as error:
                self._failed[key] = error
                raise
            if reply.unwrapped:
                self._unwrapped[reply.text.strip()] = reply.unwrapped
            return reply

        return self._submit(call)

    def check_allowed(self, tool: str) -> None:
        if self.agent.spec.policy and tool not in self.agent.policy.tools:
            self.error = self.error or self.agent.not_allowed(tool, "tools")
            raise self.error

    def admit(self, tool: str, arguments: JsonValue) -> dict[str, Any]:
        """The call as rules see it. A refusal uses a repair, and may be passed on to the model."""
        self._check_running()
        self.check_allowed(tool)
        with self._admitting, self._keeping_error():
            self.invocation.count("tool_calls")
            try:
                return self.invocation.admit(tool, arguments, f"{tool}({dumps(arguments)})")
            except Rejected as refusal:
                self.invocation.use_repair(violations := refusal.violations)
        raise Rejected(violations)


def inside_pinfold() -> bool:
    """Inside, a request that belongs to no item is refused, or a replay would make it live."""
    return code.active_root() is not None or scope.current().agent is not None


def current(what: str) -> FunctionAgent:
    """The function agent that is calling `what`, a public function."""
    adapter = scope.current().agent
    if not isinstance(adapter, FunctionAgent):
        raise UsageError(
            f"{what} works only while an agent's function is running on an item: not at import, "
            "and in a thread that the function starts only through contextvars.copy_context().run"
        )
    if scope.current().tape is not adapter.invocation.tape:
        raise UsageError(
            f"{what} does not work inside a recorded tool, which a replay does not run; take "
            '@pinfold.tool off it, or give a Pydantic AI tool metadata={"recorded": False}'
        )
    return adapter
