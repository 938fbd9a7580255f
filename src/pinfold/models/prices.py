"""What a reply costs: by the pointer's own price, or else by genai-prices."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from pinfold.specs import Pointer


def cost(pointer: Pointer, usage: Any, answered_by: str | None = None) -> float | None:
    """US dollars for a reply's usage, or None where no price is known."""
    if price := pointer.price:
        tokens = usage.input_tokens * price.input + usage.output_tokens * price.output
        return round(float(tokens) / 1e6, 10)
    if pointer.provider == "local":
        return 0.0

    import genai_prices

    provider = {"bedrock": "aws"}.get(pointer.provider, pointer.provider.split("-")[0])
    for name in (answered_by, pointer.name):
        if name and _is_listed(name, provider):
            with suppress(ValueError):
                total = genai_prices.calc_price(usage, name, provider_id=provider).total_price
                return round(float(total), 10)
    return None


@lru_cache
def _is_listed(model: str, provider: str) -> bool:
    """The price list remembers the names that it has found, but searches anew for any other."""
    import genai_prices

    try:
        genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider)
    except (LookupError, ValueError):
        return False
    return True


def is_priced(pointer: Pointer) -> bool:
    import genai_prices

    return cost(pointer, genai_prices.Usage(input_tokens=1, output_tokens=1)) is not None
