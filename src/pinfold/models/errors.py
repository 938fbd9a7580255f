"""How a model request can fail. The kind decides whether to wait, retry, fall back or stop."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from pinfold.errors import ServiceError
from pinfold.records.recording import Reply, Violation, coded

_MAX_REASON = 2000
_CODE_FIELDS = ("code", "type", "status", "error_code", "reason")

# Codes and phrases are in lower case.
_QUOTA_CODES = {
    *("insufficient_quota", "billing_hard_limit_reached", "credit_balance_exhausted"),
    *("organization_spend_limit_exceeded", "project_spend_limit_exceeded"),
    *("organization_usage_limit_exceeded", "usage_limit_reached"),
    *("billing_error", "enforced_spend_limit_reached"),
    *("servicequotaexceededexception", "exceeded_current_quota_error"),
}
_QUOTA_PHRASES = re.compile(
    "credit balance is too low|reached your specified .*usage limits|please enable billing"
)
_CONTEXT_CODES = {"context_length_exceeded", "exceed_context_size_error"}
_CONTEXT_PHRASES = re.compile(
    "max(imum)? context length|reduce the length of the messages|(prompt|input) is too long|"
    "exceeds? (the )?(available )?context|input tokens exceeded|number of tokens allowed"
)
_FILTER_CODES = {"content_filter", "content_policy_violation", "responsibleaipolicyviolation"}
_FILTER_PHRASES = re.compile("content filtering policy|(prompt|input) was flagged")
_TRANSIENT_CODES = {
    *("modelerrorexception", "modelstreamerrorexception", "modelnotreadyexception"),
    "mpagreementbeingcreated",
}
_STATUS_OF_CODE = {
    **dict.fromkeys(["invalid_request_error", "invalid_prompt", "validationexception"], 400),
    **dict.fromkeys(["authentication_error", "invalid_api_key"], 401),
    "permission_error": 403,
    **dict.fromkeys(["not_found_error", "model_not_found"], 404),
    "request_too_large": 413,
    **dict.fromkeys(["rate_limit_exceeded", "rate_limit_error", "too_many_requests"], 429),
    "throttlingexception": 429,
    **dict.fromkeys(["server_error", "api_error"], 500),
    **dict.fromkeys(["service_unavailable", "server_is_overloaded", "overloaded"], 503),
    "overloaded_error": 529,
}
"""For an error that comes inside a response whose own status is 200."""


@dataclass(eq=False)
class ProviderError(ServiceError):
    """A request that failed, and would fail again. The subclasses are the exceptions to that."""

    message: str
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    retry_after: float | None = None

    def __str__(self) -> str:
        return self.message


class Throttled(ProviderError):
    """The provider is up, and wants fewer requests."""


class QuotaSpent(ProviderError):
    """The account is out of credit or over a spending limit, which no wait will mend."""


class TransientError(ProviderError):
    """A server error, a time-out or a broken reply: an outage, or one request's bad luck."""

    @property
    def is_about_the_provider(self) -> bool:
        """A 500 or a time-out, unlike these, may come from what the request holds."""
        return self.status in (502, 503, 529) or isinstance(self, Unreachable)


class Unreachable(TransientError):
    """No connection could be made, so the request's content is not to blame."""


class Declined(ProviderError):
    """The provider will not answer this item. That is a verdict, and is recorded as a reply."""

    def __init__(self, violation: Violation, status: int | None, headers: Mapping[str, str]):
        super().__init__(violation.message, status, headers)
        self.reply = Reply(rejection=violation, cost=0.0)


class ProviderUnavailable(ServiceError):
    """The run has given up on a provider, and sends it nothing more."""


def refusal(reason: str) -> Violation:
    """The violation for a model's refusal or a provider's content filter."""
    reason = reason[:_MAX_REASON]
    return Violation.of("refusal", coded(f"refused:{reason}", f"the provider refused: {reason}"))


def connection_failed(
    model: str, address: str, *, connected: bool, timed_out: bool
) -> ProviderError:
    """The error for a request that got no whole response."""
    if connected and timed_out:
        return TransientError(f"{model} did not answer in time")
    return (TransientError if connected else Unreachable)(f"the connection to {address} failed")


def classify(
    model: str,
    status: int | None,
    body: Any,
    headers: Mapping[str, str],
    more_codes: Iterable[str | None] = (),
) -> ProviderError:
    """The error that a response reports, in any provider's format.

    `body` is text or parsed JSON. `status` is None or 200 for an error inside a stream or a reply.
    `headers` have lower-case names, and `more_codes` are those that an SDK has found.
    """
    if isinstance(body, str):
        with suppress(ValueError):
            body = json.loads(body)
    fields, said = list(_fields(body)), _own_words(body)[:_MAX_REASON]
    given: list[str | None] = [value for name, value in fields if name in _CODE_FIELDS]
    given += [*more_codes, headers.get("x-amzn-errortype", "").partition(":")[0]]
    codes = [each.lower() for each in given if each]
    if status and status >= 300:
        message = f"{model} answered HTTP {status}: {said}"
    else:
        message, status = f"{model} reported an error: {said}", _implied_status(codes)
    # A gateway such as OpenRouter passes the provider's own error on as `raw`.
    text = " ".join([said, *(value for name, value in fields if name == "raw")]).lower()
    phrases = text if status in (None, 400, 403, 413, 422) else ""
    daily = any(name == "quotaid" and "PerDay" in value for name, value in fields)

    kind: type[ProviderError]
    if status == 402 or daily or _QUOTA_CODES.intersection(codes) or _QUOTA_PHRASES.search(phrases):
        kind = QuotaSpent
    elif _CONTEXT_CODES.intersection(codes) or _CONTEXT_PHRASES.search(phrases):
        words = coded(f"too_long:{said}", f"the request is over the model's context length: {said}")
        return Declined(Violation.of("context-length", words), status, headers)
    elif _FILTER_CODES.intersection(codes) or _FILTER_PHRASES.search(phrases):
        return Declined(refusal(said), status, headers)
    elif headers.get("x-should-retry") == "false":
        kind = ProviderError
    elif status is None or status >= 500 or status in (408, 409) or _TRANSIENT_CODES & {*codes}:
        kind = TransientError
    else:
        kind = Throttled if status == 429 and not _is_over_the_whole_limit(text) else ProviderError
    return kind(message.removesuffix(": "), status, headers, _retry_after(headers, dict(fields)))


def _fields(body: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text or whole number at any depth, with its key in lower case."""
    if isinstance(body, dict):
        for key, value in body.items():
            yield from _fields(value, str(key).lower())
    elif isinstance(body, list):
        for value in body:
            yield from _fields(value, name)
    elif isinstance(body, str | int):
        yield name, str(body)


def _own_words(body: Any) -> str:
    if isinstance(body, list) and body:
        return _own_words(body[0])
    if isinstance(body, dict):
        keys = ("message", "Message", "error", "Error", "detail")
        inner = next(filter(None, map(body.get, keys)), None)
        return _own_words(inner) if inner else json.dumps(body, default=str)
    return "" if body is None else str(body)


def _implied_status(codes: list[str]) -> int | None:
    numbers = [int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)]
    known = [_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE]
    # 400 goes with the vaguest types, which a more exact code overrules.
    return max(numbers or known, default=None)


def _is_over_the_whole_limit(text: str) -> bool:
    """Whether a 429 says that this one request needs more than a full quota holds."""
    sizes = re.search(r"limit:? (\d+),.*?requested:? ~?(\d+)", text)
    return "request too large" in text or bool(sizes and int(sizes[2]) > int(sizes[1]))


def _retry_after(headers: Mapping[str, str], fields: Mapping[str, str]) -> float | None:
    waits = [
        (headers.get("retry-after-ms", ""), 1000),
        (headers.get("retry-after", ""), 1),
        (fields.get("retrydelay", "").removesuffix("s"), 1),  # Gemini's is in the body.
    ]
    for text, per_second in waits:
        with suppress(ValueError):
            if 0 <= (seconds := float(text) / per_second) < math.inf:
                return seconds
    with suppress(KeyError, TypeError, ValueError):
        until = parsedate_to_datetime(headers["retry-after"])
        return max((until - datetime.now(UTC)).total_seconds(), 0)
    return None
