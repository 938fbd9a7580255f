"""A run's stored batches, the clients for their providers, and the storing of their answers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache

from pinfold.engine.job import Job
from pinfold.errors import require
from pinfold.models import prices, wire_formats
from pinfold.models.batches.api import PATHS, BatchApi
from pinfold.recording.reader import Recording, segment_names
from pinfold.records.batches import Answer, Destination, Result
from pinfold.records.recording import COST_FIELDS, Reply
from pinfold.secrets import Secrets
from pinfold.store import batches, rewrites, runs
from pinfold.store.backend import Missing
from pinfold.store.batches import StoredBatch

_NO_LINE = Result(kind="failed", response="the batch ended with no line for this request")


class RunBatches(ExitStack):
    """`all` are the run's batches, as they were when this was made and as it has changed them."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.folder = job, runs.RunFolder(job.store, job.plan.run_id)
        self.all = batches.load(self.folder)
        self.secrets = Secrets.from_env(job.bundle.catalog.pointers.values())
        self.asked_in = lru_cache(1)(self._asked_in)
        self._apis: dict[Destination, BatchApi] = {}

    @property
    def open(self) -> list[StoredBatch]:
        return [each for each in self.all if each.is_open]

    def _asked_in(self, attempt: int) -> Recording:
        return Recording.of_last_attempt(runs.load(self.job.store, self.folder.run_id, attempt))

    def api(self, to: Destination) -> BatchApi:
        if to not in self._apis:
            self._apis[to] = self._connect(to)
            self.callback(self._apis[to].close)
        return self._apis[to]

    def _connect(self, to: Destination) -> BatchApi:
        pointer = self.job.bundle.catalog.pointers[to.pointer]
        if to.api == "messages":
            require("anthropic", extra="anthropic", purpose="A batch at Anthropic")
            from pinfold.models.batches.anthropic_api import AnthropicBatches

            return AnthropicBatches(pointer, to)
        from pinfold.models.batches.openai_api import OpenAIBatches

        return OpenAIBatches(pointer, to)

    def answer_all(self, batch: StoredBatch, result: Result) -> None:
        self.store_answers(batch, (), result)
        batch.close("ended")

    def store_answers(
        self, batch: StoredBatch, results: Iterable[tuple[str, Result]], rest: Result = _NO_LINE
    ) -> int:
        """Returns how many are paid for. `results` are by question, and the others get `rest`."""
        rewrites.check_none(self.job.store, self.folder.run_id)
        # What comes after an erasure may be about an erased item, so only its cost is kept.
        erased = bool(self.folder.start(1).erasures)
        asked, left = self.asked_in(batch.intent.attempt), dict.fromkeys(batch.intent.questions)

        cancelled, kinds = batch.has_now("cancelled"), Counter[str]()

        def answer(question: str, result: Result) -> Answer:
            del left[question]
            kinds[result.kind] += 1
            if cancelled and result.kind == "failed":
                result = Result(kind="withdrawn")
            step, item = asked.place_of(question)
            return Answer(
                kind=result.kind,
                status=result.status,
                response="" if erased else self.secrets.clean(result.response),
                id=question,
                step=step,
                item="" if erased else item,
                batch=batch.number,
                paid=self._paid(batch, result.response) if result.kind == "answered" else None,
            )

        def answers() -> Iterator[Answer]:
            yield from (answer(*pair) for pair in results if pair[0] in left)
            yield from (answer(question, rest) for question in list(left))

        batch.add_answers(answers())
        return kinds["answered"]

    def check_answers_present(self) -> None:
        """Without one, each attempt would ask a question that no batch may take again."""
        present = set(segment_names(self.folder))
        for closing in filter(None, (each.closing for each in self.all)):
            if lost := set(closing.segments) - present:
                raise Missing(f"{self.folder.prefix}recording/{min(lost)}")

    def _paid(self, batch: StoredBatch, body: str) -> Reply:
        to, is_probe = batch.intent.to, batch.intent.probe is not None
        pointer = self.job.bundle.catalog.pointers[to.pointer]
        if pointer.name != to.model:
            pointer = pointer.model_copy(update={"name": to.model, "price": None})
        try:
            tier = None if is_probe else prices.BATCH
            reply = wire_formats.parse_reply(
                pointer, PATHS[to.api], body, streamed=False, tier=tier
            )
        except wire_formats.IncompleteReply:
            reply = Reply()
        reply = prices.mark_unmetered(reply, pointer, None)
        fields = {name: getattr(reply, name) for name in COST_FIELDS}
        return Reply.model_validate(fields | {"via": "probe" if is_probe else "batch"})
