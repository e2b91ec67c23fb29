"""The model of each tier, and what answers for it."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from hailwire.rpc.errors import FailedPrecondition, ResourceExhausted
from hailwire.settings import NO_MODEL, Behaviour, Settings, SetupError
from hailwire.v1.model_pb2 import TIER_BALANCED, TIER_HIGH, TIER_LOW, ChatReply, ChatRequest, Tier

OnText = Callable[[str], Awaitable[None]]

# A model that has failed gives way to an abler one before a weaker one.
FALLBACKS = (TIER_BALANCED, TIER_HIGH, TIER_LOW)


class Busy(ResourceExhausted):
    """The provider asks for a pause."""

    seconds: float | None = None


@dataclass(eq=False)
class Model:
    id: str
    provider_name: str
    endpoint: str
    api_key: str = field(repr=False)
    behaviour: Behaviour
    timeout_seconds: float
    """The longest silence."""
    not_before: float = 0
    """When its provider's Retry-After ends, on the clock of `time.monotonic`."""


class Provider(Protocol):
    async def chat(self, model: Model, request: ChatRequest, on_text: OnText) -> ChatReply:
        """Gives the message, and the usage if it is known. Images have `raw` or `url`.

        Calls `on_text` for each piece, even one with nothing to show, since that is paid for too.
        Raises the errors that ModelService.Chat names, or Busy, and never puts the key in one.
        """

    async def close(self) -> None: ...


class Providers:
    def __init__(self, settings: Settings, given: Provider | None) -> None:
        self._given = given
        self._loaded: dict[str, Provider] = {}
        self._tiers = _tiers(settings) if settings.has_model or given else {}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        try:
            yield self
        finally:
            for provider in self._loaded.values():
                await provider.close()

    @property
    def tiers(self) -> dict[Tier.ValueType, Model]:
        if not self._tiers:
            raise FailedPrecondition(NO_MODEL)
        return self._tiers

    def in_order(self, tier: Tier.ValueType) -> list[Model]:
        return [
            *dict.fromkeys(self.tiers[each] for each in (tier, *FALLBACKS) if each in FALLBACKS)
        ]

    async def of(self, model: Model) -> Provider:
        """Its library is slow to import, so that waits for the first call."""
        if self._given:
            return self._given
        if (name := model.provider_name) not in self._loaded:
            module = await asyncio.to_thread(
                importlib.import_module, f"{__package__}.{name}_provider"
            )
            self._loaded.setdefault(name, module.new_provider())
        return self._loaded[name]


def _tiers(settings: Settings) -> dict[Tier.ValueType, Model]:
    def model(model_id: str, provider_name: str, endpoint: str, api_key: str) -> Model:
        # Gateways put the maker first, as in "openai/gpt-5".
        names = model_id.strip().lower(), model_id.strip().lower().rpartition("/")[2]
        fitting = [p for p in settings.models if any(n.startswith(p.lower()) for n in names)]
        merged: dict[str, Any] = {}
        for prefix in sorted(fitting, key=len):
            merged |= settings.models[prefix].model_dump(exclude_unset=True)
        timeout = settings.llm_timeout_seconds
        return Model(
            model_id.strip(), provider_name, endpoint, api_key, Behaviour(**merged), timeout
        )

    usual = settings.llm_provider, settings.llm_endpoint, settings.llm_api_key
    tiers = dict.fromkeys(
        (TIER_LOW, TIER_BALANCED, TIER_HIGH), model(settings.llm_model_id, *usual)
    )
    for tier, name in ((TIER_LOW, "llm_low"), (TIER_HIGH, "llm_high")):
        model_id, endpoint, key = (
            getattr(settings, f"{name}_{part}") for part in ("model_id", "endpoint", "api_key")
        )
        if model_id and endpoint:  # The usual key never goes to another endpoint.
            is_usual = endpoint == settings.llm_endpoint
            tiers[tier] = model(model_id, "openai", endpoint, key or usual[2] * is_usual)
        elif model_id:
            tiers[tier] = model(model_id, *usual[:2], key or usual[2])
        elif endpoint or key:
            raise SetupError(f"{name.upper()}_MODEL_ID is needed beside that tier's other settings")
    return tiers
