"""A model call in a run that uses batches: answered from one that has ended, or left to wait."""

import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from pinfold.agents import budgets
from pinfold.log import logger
from pinfold.models import errors, pointers, prices
from pinfold.models.batches import api, capture, files
from pinfold.models.client import LiveRequest
from pinfold.models.errors import ProviderError
from pinfold.models.http_relay import MAX_TOKENS_FIELDS
from pinfold.recording import waiting
from pinfold.recording.reader import Recording
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.batches import Amount, Answer, BatchRequest, Destination
from pinfold.records.recording import COST_FIELDS, Failure, Reply, Unknown
from pinfold.secrets import Secrets
from pinfold.specs import Pointer, Policy

if TYPE_CHECKING:
    import httpx2

_KEPT_HEADERS = (
    *("anthropic-beta", "anthropic-workspace-id"),
    *("openai-organization", "openai-project"),
)
_ASSUMED_OUTPUT_TOKENS = 4096
_CHARACTERS_PER_TOKEN = 3
_OR_LIVE = "or run with --live"


def unsupported(pointer: Pointer) -> str | None:
    """Why this pointer's requests cannot go in a batch, if they cannot."""
    if pointer.provider in api.PROVIDERS:
        return None
    return (
        f"Pinfold has no batch API for the provider {pointer.provider}; use openai or anthropic, "
        f"{_OR_LIVE}"
    )


@dataclass(frozen=True)
class Batching:
    """One attempt's view of the run's batches."""

    pointers: Mapping[str, Pointer]
    secrets: Secrets
    retries: int
    recording: Recording | None
    in_flight: frozenset[str]
    """The questions of the batches that are open."""
    first_attempt: int
    """A request that failed before this one is sent again, as any failed call is by a resume."""
    sends: bool
    """False where new requests go live, and only those that were sent already are waited for."""

    async def stored_reply(
        self, live: LiveRequest, load_files: Callable[[], Awaitable[None]]
    ) -> Reply | None:
        """The call's reply, if it is paid for. Raises where its request has failed for good."""
        failures = 0
        for attempt, answer in self._answers():
            is_recent = attempt >= self.first_attempt
            try:
                if answer.paid:
                    await load_files()
                    reply = await capture.reply_from(live, answer.response)
                    return reply.model_copy(
                        update={k: getattr(answer.paid, k) for k in COST_FIELDS}
                    )
                if is_recent and answer.kind == "refused":
                    raise ProviderError(answer.response)
                if is_recent and answer.kind == "failed":
                    raise errors.classify(live.pointer.name, answer.status, answer.response, {})
            except errors.Declined as declined:
                return declined.reply
            except (errors.TransientError, errors.Throttled) as error:
                if (failures := failures + is_recent) > self.retries and self.sends:
                    raise ProviderError(f"{error} (tried in {failures} batches)") from None
            except ProviderError:
                if is_recent:
                    raise
        return None

    async def request(
        self, live: LiveRequest, tape: Tape, policies: Sequence[Policy], characters: int
    ) -> BatchRequest | None:
        """What to put in a batch. None where the call is to be made live."""
        answers = self._answers()
        released = any(n >= self.first_attempt and each.kind == "live" for n, each in answers)
        is_sent = waiting.question_id() in self.in_flight
        if live.always_live or (not is_sent and (released or not self.sends)):
            return None
        if reason := live.not_in_batches or unsupported(live.pointer):
            raise _refusal(reason)
        sent = await capture.request_of(live)
        body, named = files.take_out(json.loads(sent.content), tape.file_hashes)
        body.pop("stream", None)
        if self.secrets.clean(body) != body:
            _warn_of_secret(tape.step)
            return None
        budget = _least_budget(policies)
        return BatchRequest(
            to=self._destination(live.pointer, sent, body),
            body=body,
            files=named,
            answers=len(answers),
            budget=budget,
            at_most=budget and _at_most(live.pointer, body, characters, policies, tape.step),
        )

    def check_repeatable(self, tape: Tape, most_calls: int | None) -> None:
        """Stop an item whose requests change from attempt to attempt: it would buy for ever."""
        paid = self.recording.paid_rounds(tape.step, tape.item) if self.recording else 0
        used = any(call.kind == "model" for call in tape.calls)
        if (paid >= 2 and not used) or (most_calls and paid > most_calls):
            raise _refusal(
                f"{tape.step} makes another request each time that it runs on this item, so no "
                "batch's answer fits; use pinfold.now(), pinfold.random() or a @pinfold.tool for "
                f"what changes, {_OR_LIVE}"
            )

    def _answers(self) -> list[tuple[int, Answer]]:
        return self.recording.answers(waiting.question_id()) if self.recording else []

    def _destination(self, pointer: Pointer, sent: "httpx2.Request", body: Any) -> Destination:
        """A batch is sent by another process, which has only the bundle's pointers to go by."""
        kind = api.api_of(sent.url)
        given = sent.headers.get("authorization", "") + sent.headers.get("x-api-key", "")

        def fits(known: Pointer) -> bool:
            key = os.environ.get(pointers.key_variable(known) or "", "").strip()
            place = known.provider, known.base_url, known.api_key_env
            return place == (pointer.provider, pointer.base_url, pointer.api_key_env) and (
                key in given
            )

        names = [name for name, known in self.pointers.items() if fits(known)]
        if not (kind and names and (kind == "messages") == (pointer.provider == "anthropic")):
            raise _refusal(
                f"no model pointer has the provider, endpoint and key of a request to "
                f"{sent.url.host}, so it cannot go in a batch; add one, {_OR_LIVE}"
            )
        return Destination(
            pointer=next((name for name in names if self.pointers[name] == pointer), names[0]),
            model=str(body.get("model") or pointer.name),
            api=kind,
            headers=tuple((key, sent.headers[key]) for key in _KEPT_HEADERS if key in sent.headers),
        )


def _refusal(reason: str) -> CallFailed:
    return CallFailed(Failure(kind="stopped", message=reason, code="not_in_batches"))


@cache
def _warn_of_secret(step: str) -> None:
    logger.warning(
        f"a request of {step} holds a credential, which is never stored, so it cannot wait for a "
        "batch; such requests go live, at the full price"
    )


def _least_budget(policies: Sequence[Policy]) -> Amount | None:
    tokens = min((each.budget.tokens for each in policies if each.budget.tokens), default=0)
    usd = min((each.budget.usd for each in policies if each.budget.usd), default=0)
    return Amount(tokens=tokens, usd=usd) if tokens or usd else None


def _at_most(
    pointer: Pointer, body: Any, characters: int, policies: Sequence[Policy], step: str
) -> Amount:
    # `characters` counts a file by its pages, and the body has the schemas that it leaves out.
    read = max(characters, len(json.dumps(body))) // _CHARACTERS_PER_TOKEN
    written = next(filter(None, map(body.get, MAX_TOKENS_FIELDS)), _ASSUMED_OUTPUT_TOKENS)
    usd = prices.estimate(pointer, read, written, prices.BATCH)
    for policy in policies if usd is None else ():
        missing = "price.tiers.batch" if pointer.price else "price"
        unpriced = Reply(unknown=Unknown(missing=missing, model=pointer.name))
        if failure := budgets.unenforceable(policy, step, unpriced):
            raise CallFailed(failure)
    return Amount(tokens=read + written, usd=usd or 0)
