"""What a call costs, for providers that do not say."""

import asyncio
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from urllib.parse import urlsplit

from hailwire.services.models.providers import Model
from hailwire.settings import Prices, is_local_url
from hailwire.v1.model_pb2 import Usage

Price = Callable[[Usage], int]
"""Gives millionths of a US dollar."""

# Where genai-prices has another name for a provider.
LISTED_AS = {"gemini": "google", "bedrock": "aws", "copilot": "github-copilot"}


class PriceList:
    def __init__(self) -> None:
        self._known: dict[Model, Price | None] = {}

    async def price_of(self, model: Model) -> Price | None:
        """None if it is unknown. The library is slow to load, so a thread does that."""
        if model not in self._known:
            self._known[model] = await asyncio.to_thread(_find, model)
        return self._known[model]


def _find(model: Model) -> Price | None:
    if model.behaviour.prices:
        return functools.partial(_cost_at, model.behaviour.prices)
    if _is_local(model):
        return lambda _: 0
    return _listed(model.provider_name, model.id, model.endpoint)


def _is_local(model: Model) -> bool:
    if model.provider_name == "ollama":
        is_hosted = urlsplit(model.endpoint).hostname == "ollama.com"
        return not (is_hosted or model.is_relayed)
    # One that takes a key may be a gateway to a paid provider.
    is_plain = model.provider_name == "compatible" and not model.api_key
    return is_plain and is_local_url(model.endpoint)


def _listed(provider: str, model_id: str, endpoint: str) -> Price | None:
    """From the list inside genai-prices, which fetches nothing unless it is told to."""
    import genai_prices
    from genai_prices.data_snapshot import get_snapshot

    name, url = (None, endpoint) if provider == "compatible" else (provider, None)
    try:
        seller, listed = get_snapshot().find_provider_model(
            model_id, None, LISTED_AS.get(provider, name), url
        )
    except LookupError:
        return None

    def cost(usage: Usage) -> int:
        _, cached, written = _input_parts(usage)
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=written,
            output_tokens=usage.output_tokens,
            output_reasoning_tokens=min(usage.reasoning_tokens, usage.output_tokens),
        )
        return math.ceil(listed.calc_price(counts, seller).total_price * 1_000_000)

    # The list also has entries with no price for tokens.
    is_priced = cost(Usage(input_tokens=1000, output_tokens=1000)) or model_id.endswith(":free")
    return cost if is_priced else None


def _cost_at(prices: Prices, usage: Usage) -> int:
    fresh, cached, written = _input_parts(usage)
    parts: list[tuple[int, Decimal | None]] = [
        (fresh, prices.input),
        (cached, prices.cached),
        (written, prices.cache_write),
        (usage.output_tokens, prices.output),
    ]
    return math.ceil(sum(count * (prices.input if rate is None else rate) for count, rate in parts))


def _input_parts(usage: Usage) -> tuple[int, int, int]:
    """Uncached, read from the cache and written to it. Some servers' counts do not add up."""
    cached = min(usage.cached_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens - cached)
    return usage.input_tokens - cached - written, cached, written
