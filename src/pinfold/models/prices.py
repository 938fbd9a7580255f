"""A reply's tokens and cost: by the pointer's own price, or else by genai-prices.

What the provider does not report, or no price covers, is marked as `Unknown` and is never zero.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from pinfold.records.recording import Reply, Unknown
from pinfold.specs import Pointer, Price

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelResponse

BATCH = "batch"
"""The tier of a batch. Unless a pointer has rates for it, they are half the usual ones."""
_DEFAULT_TIER = "default"
_DEFAULT_TIER_NAMES = ("auto", "standard", "on_demand", "unspecified", "traffic_type_unspecified")
_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_DEAREST = {"cache_read": 1, "cache_write": 2}
"""The most that a provider charges for a cached token, as a multiple of its input rate."""
_FREE_PATH = re.compile(
    r"(/count_tokens|/input_tokens|:countTokens|/(de)?tokenize|/moderations|/files|/cancel)$"
)


def usage_of_response(pointer: Pointer, response: "ModelResponse") -> dict[str, Any]:
    """The usage fields of a `Reply`, from Pydantic AI's response."""
    # Not every provider says which tier served the request.
    tier = _served_tier(response.provider_details or {}) or _asked_tier(pointer)
    has_output = bool(response.text or response.tool_calls)
    return _usage_fields(pointer, response.usage, response.model_name, tier, has_output)


def usage_of_embedding(pointer: Pointer, usage: Any, answered_by: str) -> dict[str, Any]:
    """The usage fields of a `Reply`, from the usage in Pydantic AI's embedding result."""
    return _usage_fields(pointer, usage, answered_by, _asked_tier(pointer), has_output=False)


def usage_of_body(
    pointer: Pointer,
    body: Mapping[str, Any],
    provider: str,
    api: str,
    read: Reply,
    tier: str | None = None,
) -> dict[str, Any]:
    """The usage fields of a `Reply`, from an HTTP body. `read` is the rest of that reply."""
    import genai_prices

    try:
        # Without the model's name, since one that genai-prices does not know would be refused.
        counts = {"usage": body["usage"]}
        usage = genai_prices.extract_usage(counts, provider_id=provider, api_flavor=api).usage
    except (AttributeError, LookupError, TypeError, ValueError):
        return _without_usage(pointer, body.get("model"))
    tier = tier or _served_tier(body) or _served_tier(body["usage"]) or _DEFAULT_TIER
    has_output = bool(read.text or read.tool_calls)
    return _usage_fields(pointer, usage, body.get("model"), tier, has_output)


def mark_unmetered(reply: Reply, pointer: Pointer, request: JsonValue) -> Reply:
    """Mark a reply with no token counts as free, where its request is, and otherwise as unknown."""
    declined_unread = reply.rejection and reply.cost == 0
    if reply.input_tokens or reply.output_tokens or declined_unread:
        return reply
    if isinstance(request, dict) and (
        request.get("method", "POST") != "POST" or _FREE_PATH.search(str(request.get("path")))
    ):
        return reply.model_copy(update={"cost": 0.0, "unknown": None})
    return reply if reply.unknown else reply.model_copy(update=_without_usage(pointer, reply.model))


def missing_price(pointer: Pointer) -> Unknown | None:
    """What the pointer lacks to price a request in the service tier that it asks for."""
    import genai_prices

    usage = genai_prices.Usage(input_tokens=1, output_tokens=1)
    cost = _cost(pointer, usage, None, _asked_tier(pointer))
    return Unknown(missing=cost, model=pointer.name) if isinstance(cost, str) else None


def estimate(
    pointer: Pointer, input_tokens: int, output_tokens: int, tier: str | None = None
) -> float | None:
    """What so many tokens would cost with none of them cached, if a price is known."""
    import genai_prices

    usage = genai_prices.Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    cost = _cost(pointer, usage, None, tier or _asked_tier(pointer))
    return None if isinstance(cost, str) else cost


def _usage_fields(
    pointer: Pointer, usage: Any, answered_by: str | None, tier: str, has_output: bool
) -> dict[str, Any]:
    counts = {name: getattr(usage, name) or 0 for name in _COUNTS}
    # SDKs and proxies put a zero in the place of a count that is missing.
    if not counts["input_tokens"] or (has_output and not counts["output_tokens"]):
        return counts | _without_usage(pointer, answered_by)
    cost = _cost(pointer, usage, answered_by, tier)
    if isinstance(cost, str):
        at_most = _upper_bound(pointer, usage, tier)
        unknown = Unknown(missing=cost, model=answered_by or pointer.name, at_most=at_most)
        return counts | {"unknown": unknown}
    return counts | {"cost": round(cost, 10)}


def _without_usage(pointer: Pointer, answered_by: str | None) -> dict[str, Any]:
    unknown = Unknown(missing="usage", model=answered_by or pointer.name)
    return {"cost": 0.0 if _is_free(pointer) else None, "unknown": unknown}


def _is_free(pointer: Pointer) -> bool:
    if pointer.price:
        return not any(pointer.price.model_dump().values())
    return pointer.provider == "local"


def _served_tier(details: Mapping[str, Any]) -> str | None:
    if details.get("speed") == "fast":
        return "fast"
    return _tier_name(details.get("service_tier") or details.get("traffic_type"))


def _asked_tier(pointer: Pointer) -> str:
    settings = pointer.settings
    if pointer.provider == "anthropic":
        # Its `service_tier` only allows or forbids capacity that was bought beforehand.
        return "fast" if settings.get("anthropic_speed") == "fast" else _DEFAULT_TIER
    own = [value for key, value in settings.items() if key.endswith("_service_tier")]
    extra = settings.get("extra_body")
    in_body = extra.get("service_tier") if isinstance(extra, dict) else None
    asked = in_body or next(iter(own), None) or settings.get("service_tier")
    return _tier_name(asked.get("type") if isinstance(asked, dict) else asked) or _DEFAULT_TIER


def _tier_name(written: object) -> str | None:
    """One name for a tier, which Google also writes as `ON_DEMAND_FLEX` or `pt_then_flex`."""
    if not written or not isinstance(written, str):
        return None
    name = re.sub("^(on_demand_|pt_then_)|_only$", "", written.lower())
    return _DEFAULT_TIER if name in _DEFAULT_TIER_NAMES else name


def _cost(pointer: Pointer, usage: Any, answered_by: str | None, tier: str) -> float | str:
    """US dollars, or else the key that the pointer would need for them."""
    if _is_free(pointer):
        return 0.0
    if _is_halved(pointer, tier):
        usual = _cost(pointer, usage, answered_by, _DEFAULT_TIER)
        return usual if isinstance(usual, str) else usual / 2
    if pointer.price:
        return _own_cost(pointer.price, usage, tier, _asked_tier(pointer))

    import genai_prices

    provider = {"bedrock": "aws"}.get(pointer.provider, pointer.provider.split("-")[0])
    for name in (answered_by, pointer.name):
        if name and _is_listed(name, provider, _DEFAULT_TIER):
            if not _is_listed(name, provider, tier):
                return f"price.tiers.{tier}"
            with suppress(ValueError):
                context = _price_context(provider, tier)
                found = genai_prices.calc_price(
                    usage, name, provider_id=provider, price_context=context
                )
                return float(found.total_price)
    return "price"


def _is_halved(pointer: Pointer, tier: str) -> bool:
    return tier == BATCH and not (pointer.price and BATCH in pointer.price.tiers)


def _upper_bound(pointer: Pointer, usage: Any, tier: str) -> float | None:
    if pointer.price is None:
        return None
    if _is_halved(pointer, tier):
        usual = _upper_bound(pointer, usage, _DEFAULT_TIER)
        return usual and usual / 2
    cost = _own_cost(pointer.price, usage, tier, _asked_tier(pointer), dearest=True)
    return None if isinstance(cost, str) else round(cost, 10)


def _own_cost(
    price: Price, usage: Any, tier: str, asked_tier: str, *, dearest: bool = False
) -> float | str:
    if tier not in price.tiers and tier != asked_tier:
        return f"price.tiers.{tier}"
    rates = price.tiers.get(tier, price)
    cached = {"cache_read": usage.cache_read_tokens, "cache_write": usage.cache_write_tokens}
    uncached = max(usage.input_tokens - sum(cached.values()), 0)
    total = uncached * rates.input + usage.output_tokens * rates.output
    for key, tokens in cached.items():
        rate = getattr(rates, key)
        if rate is None and dearest:
            rate = _DEAREST[key] * rates.input
        if tokens and rate is None and rates.input:
            return f"price.{key}" if rates is price else f"price.tiers.{tier}.{key}"
        total += tokens * (rate or 0)
    return float(total) / 1e6


def _price_context(provider: str, tier: str) -> dict[str, str] | None:
    if tier == _DEFAULT_TIER:
        return None
    return {"speed" if provider == "anthropic" else "service_tier": tier}


@lru_cache
def _is_listed(model: str, provider: str, tier: str) -> bool:
    """Whether genai-prices has this price. Cached, since it searches anew for an unknown name."""
    import genai_prices

    try:
        usual, in_tier = (
            genai_prices.calc_price(
                genai_prices.Usage(), model, provider_id=provider, price_context=context
            ).model_price
            for context in (None, _price_context(provider, tier))
        )
    except (LookupError, ValueError):
        return False
    # For a tier that it does not know, it gives the usual price.
    return tier == _DEFAULT_TIER or bool(in_tier != usual)
