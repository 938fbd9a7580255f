"""How a model request can fail. The kind decides whether to wait, retry, fall back or stop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pinfold.errors import ServiceError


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


class ProviderUnavailable(ServiceError):
    """The run has given up on a provider, and sends it nothing more."""
