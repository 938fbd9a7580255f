"""Sending the questions of a run's last attempt that no batch has taken."""

import math
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from pinfold import cache, hashes
from pinfold.engine.batches.collecting import LOST_PROBE, warn_once
from pinfold.engine.batches.run_batches import RunBatches
from pinfold.errors import DamageError
from pinfold.log import logger
from pinfold.models import errors
from pinfold.models.batches import files
from pinfold.progress import counted
from pinfold.recording.reader import Recording, segment_names
from pinfold.records.batches import ANSWERS, Amount, BatchRequest, Destination, Intent, Result
from pinfold.store import batches, liveness
from pinfold.store.batches import StoredBatch
from pinfold.store.objects import file_key
from pinfold.store.runs import segment_prefix

PAUSE = timedelta(seconds=60)
"""Before a provider that had no room for a batch is offered another."""
_PROBES = 3
"""One request may be refused for what its item holds. So many in a row are the agent's fault."""


class _Overtaken(Exception):
    """Another process is sending this run's questions."""


class _Unsent(NamedTuple):
    id: str
    step: str
    to: Destination
    at_most: Amount | None
    budget: Amount | None


@dataclass
class _Draft:
    """A batch whose file is being written."""

    token: str = field(default_factory=lambda: secrets.token_hex(8))
    questions: list[_Unsent] = field(default_factory=list)


class Sender:
    def __init__(self, run: RunBatches, attempt: int) -> None:
        self._run, self._attempt, self._settings = run, attempt, run.job.settings
        self._asked = run.asked_in(attempt)

    def send(self) -> bool:
        """Says whether nothing is left that must go out before the next attempt."""
        unsent = list(self._unsent())
        is_whole_round = not any(each.intent.attempt == self._attempt for each in self._run.all)
        try:
            if is_whole_round and len(unsent) <= self._settings.batch_stragglers:
                self._answer(unsent, Result(kind="live"))
                return True
            by_destination: dict[Destination, list[_Unsent]] = {}
            for each in self._probed(self._affordable(unsent)):
                by_destination.setdefault(each.to, []).append(each)
            finished = [self._send_to(to, some) for to, some in by_destination.items()]
        except _Overtaken:
            return False
        return all(finished)

    def _unsent(self) -> Iterator[_Unsent]:
        """Each batch gives each of its questions one answer, so a count tells what is owed."""
        taken = Counter(key for each in self._standing() for key in each.intent.questions)
        shared: dict[Any, Any] = {}
        for question in self._asked.questions("batch"):
            request = BatchRequest.model_validate(question.request)
            if taken[question.id] <= request.answers:
                alike = (question.step, request.to, request.budget)
                step, to, budget = shared.setdefault(alike, alike)
                yield _Unsent(question.id, step, to, request.at_most, budget)

    def _standing(self) -> list[StoredBatch]:
        """The batches that have given answers, or may yet."""
        return [each for each in self._run.all if not (end := each.closing) or end.has_answers]

    def _affordable(self, unsent: list[_Unsent]) -> list[_Unsent]:
        """As many as the budget could pay for at their dearest. The others wait for a round."""
        if not any(each.budget for each in unsent):
            return unsent
        counts = (e for e in self._standing() if e.is_open or e.intent.attempt == self._attempt)
        reserved = sum((each.intent.reserved for each in counts), Amount())
        spent, chosen = self._spent_before(), []
        for each in unsent:
            wanted = reserved + (each.at_most or Amount())
            # As in a live run, one request may begin for as long as anything is left.
            needed = spent + wanted if reserved.tokens else spent
            if not each.budget or _is_below(needed, each.budget):
                reserved = wanted
                chosen.append(each)
        if chosen and len(chosen) < len(unsent):
            logger.info(
                f"The budget allows {len(chosen):,} of {counted(len(unsent), 'request')} in this "
                "round; a lower max_tokens in the model's settings lets more go at once"
            )
        return chosen

    def _spent_before(self) -> Amount:
        folder, own = self._run.folder, segment_prefix(self._attempt, ANSWERS)
        earlier = Recording(folder, [n for n in segment_names(folder) if not n.startswith(own)])
        tokens, usd = 0, 0.0
        for _, reply in earlier.replies():
            tokens += reply.input_tokens + reply.output_tokens
            usd += reply.budgeted_cost or 0
        return Amount(tokens=tokens, usd=usd)

    def _probed(self, unsent: list[_Unsent]) -> list[_Unsent]:
        """Try one request of each large step live, since a batch may take a day to refuse them."""
        groups: dict[tuple[str, Destination], list[_Unsent]] = {}
        for each in unsent:
            groups.setdefault((each.step, each.to), []).append(each)
        for (step, to), group in groups.items():
            if 0 < self._settings.batch_probe <= len(group):
                self._probe_step(step, to, group)
        return [each for group in groups.values() for each in group]

    def _probe_step(self, step: str, to: Destination, group: list[_Unsent]) -> None:
        """Takes what it has dealt with out of `group`."""
        while group:
            earlier = [e for e in self._run.all if (e.intent.probe, e.intent.to) == (step, to)]
            if any(each.is_open for each in earlier):
                raise _Overtaken
            closings = [(each.intent.attempt, end) for each in earlier if (end := each.closing)]
            if any(end.outcome != "refused" for _, end in closings):
                return
            if sum(attempt == self._attempt for attempt, _ in closings) >= _PROBES:
                reason = f"it was not sent, since {_PROBES} like it were tried live and refused"
                self._answer(group, Result(kind="refused", response=reason))
                group.clear()
            elif self._probe(group[0]):
                del group[0]

    def _probe(self, question: _Unsent) -> bool:
        """Says whether it has its answer. One that met an outage goes in the batch."""
        run, body = self._run, self._body(question)
        api = run.api(question.to)
        batch = self._begin([question], probe=question.step)
        logger.info(f"Trying one request of {question.step} live, as batch {batch.number}")
        try:
            result = api.ask_live(body)
        except errors.Unreachable:
            batch.close("not created")
            return False
        except errors.ProviderError:
            result = LOST_PROBE
        except BaseException:
            batch.doubt()
            raise
        error = None
        if result.kind == "failed":
            error = errors.classify(question.to.model, result.status, result.response, {})
        if isinstance(error, errors.TransientError | errors.Throttled):
            batch.close("not created")
            return False
        run.store_answers(batch, [(question.id, result)])
        is_refused = error and not isinstance(error, errors.Declined)  # That is the item's verdict.
        batch.close("refused" if is_refused else "ended")
        return True

    def _send_to(self, to: Destination, unsent: list[_Unsent]) -> bool:
        while unsent:
            if not (room := self._room(to)):
                return False
            with cache.scratch() as scratch:
                draft = self._write(to, unsent[:room], scratch / "batch")
                if not draft.questions:
                    reason = f"the request is larger than a whole batch for {to.model} may be"
                    self._answer([unsent.pop(0)], Result(kind="refused", response=reason))
                    continue
                if not self._create(draft, scratch / "batch"):
                    return False
            del unsent[: len(draft.questions)]
        return True

    def _in_queue(self, to: Destination) -> list[StoredBatch]:
        sent = (e for e in self._run.all if e.intent.probe is None and not e.intent.instead)
        return [each for each in sent if each.intent.to.model == to.model]

    def _room(self, to: Destination) -> int:
        """The most requests for the next batch. Once the queue was full, one is sent at a time."""
        most = limit = self._run.api(to).max_requests
        queue, was_full, now = self._in_queue(to), False, self._run.job.store.steady_time()
        for batch in queue:
            closing, size = batch.closing, len(batch.intent.questions)
            outcome = closing.outcome if closing else None
            was_full |= outcome == "queue full"
            if outcome == "queue full" and batch.intent.alone:
                limit = max(size // 2, 1)
            elif outcome == "ended" and size >= limit:  # Others may have left the queue since.
                limit = min(math.ceil(limit * 1.25), most)
            no_room = outcome == "throttled" or (outcome == "queue full" and size == 1)
            if closing and no_room and now - closing.at < PAUSE:
                return 0
        return 0 if was_full and any(each.is_open for each in queue) else limit

    def _write(self, to: Destination, unsent: list[_Unsent], path: Path) -> _Draft:
        api, draft = self._run.api(to), _Draft()
        with path.open("wb") as file:
            size = file.write(api.head) + len(api.tail)
            for each in unsent:
                entry = api.entry(f"{each.id}-{draft.token}", self._body(each))
                entry = (api.separator if draft.questions else b"") + entry
                if (size := size + len(entry)) > api.max_bytes:
                    break
                file.write(entry)
                draft.questions.append(each)
            file.write(api.tail)
        return draft

    def _body(self, question: _Unsent) -> Any:
        def read(sha256: str) -> bytes:
            if hashes.sha256(data := self._run.job.store.get(file_key(sha256))) != sha256:
                raise DamageError(f"{file_key(sha256)} does not match its hash")
            return data

        request: Any = self._asked.question(question.id).request
        return files.put_back(request["body"], request.get("files", ()), read)

    def _create(self, draft: _Draft, path: Path) -> bool:
        """Says whether the next batch may follow at once."""
        run, to, creating = self._run, draft.questions[0].to, False
        api, alone = run.api(to), not any(each.is_open for each in self._in_queue(to))
        batch = self._begin(draft.questions, draft.token, alone=alone)
        try:
            uploaded = api.upload(path, draft.token)
            if batch.has_now("doubt"):  # This process was taken for dead.
                raise _Overtaken
            creating = True
            batch.accept(provider_id := api.create(path, uploaded, draft.token))
        except errors.ProviderError as error:
            return self._not_confirmed(batch, error, creating=creating)
        except BaseException:
            batch.doubt()
            raise
        requests = counted(len(draft.questions), "request")
        logger.info(f"Sent batch {batch.number}: {requests} for {to.model}, as {provider_id}")
        return True

    def _not_confirmed(
        self, batch: StoredBatch, error: errors.ProviderError, *, creating: bool
    ) -> bool:
        is_passing = isinstance(error, errors.TransientError | errors.Throttled)
        is_refusal = 400 <= (error.status or 0) < 500 and error.status not in (408, 409)
        if creating and not (is_refusal or isinstance(error, errors.Unreachable)):
            warn_once(f"{error}; batch {batch.number} may exist, and will be looked for")
            batch.doubt()
        elif is_passing:
            warn_once(f"{error}; the batch was not created, and will be sent again")
            batch.close("throttled")
        else:
            advice = "; if it has no batch API, run with --live" if error.status == 404 else ""
            self._run.answer_all(batch, Result(kind="refused", response=f"{error}{advice}"))
            return True
        return False

    def _answer(self, questions: list[_Unsent], result: Result) -> None:
        if questions:
            self._run.answer_all(self._begin(questions, instead=result), result)

    def _begin(self, questions: list[_Unsent], token: str = "", **fields: Any) -> StoredBatch:
        run, buys = self._run, "instead" not in fields
        if run.folder.attempts() != self._attempt:  # It was cancelled, or has gone on.
            raise _Overtaken
        intent = Intent(
            token=token or secrets.token_hex(8),
            attempt=self._attempt,
            by=liveness.this_process(),
            at=run.job.store.steady_time(),
            to=questions[0].to,
            questions=[each.id for each in questions],
            reserved=sum((each.at_most for each in questions if each.at_most and buys), Amount()),
            **fields,
        )
        if batch := batches.begin(run.folder, run.all, intent):
            return batch
        raise _Overtaken


def _is_below(amount: Amount, budget: Amount) -> bool:
    return amount.tokens < (budget.tokens or math.inf) and amount.usd < (budget.usd or math.inf)
