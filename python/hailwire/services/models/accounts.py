"""Asks OpenRouter what has been spent and what is left."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, FailedPrecondition, Unavailable
from hailwire.rpc.model_errors import KeyRefused
from hailwire.services.models.providers import Model, Providers
from hailwire.settings import Settings
from hailwire.v1.account_pb2 import GetAccountRequest, GetAccountResponse

TIMEOUT_SECONDS = 20
NEEDS_MANAGEMENT_KEY = (
    "OpenRouter tells the account's credits only to a management key; put one in LLM_MANAGEMENT_KEY"
)

Figures = TypeVar("Figures", bound=BaseModel)


class _Key(BaseModel):
    usage: float
    usage_daily: float | None = None
    usage_weekly: float | None = None
    usage_monthly: float | None = None
    limit: float | None = None
    limit_remaining: float | None = None


class _Credits(BaseModel):
    total_credits: float
    total_usage: float


class AccountService:
    def __init__(self, settings: Settings, providers: Providers) -> None:
        self._management_key = settings.llm_management_key
        self._model: Model | None = None
        with suppress(FailedPrecondition):  # No model is set.
            served = (m for m in providers.tiers.values() if m.provider_name == "openrouter")
            self._model = next(served, None)
        self.unusable_tools = () if self._model else ("get_provider_account",)

    async def get_account(self, request: GetAccountRequest, call: Call) -> GetAccountResponse:
        if not self._model:
            raise FailedPrecondition("only OpenRouter reports an account, and no tier uses it")
        url = self._model.endpoint.rstrip("/")
        key = await _get(_Key, f"{url}/key", self._model.api_key)
        account = GetAccountResponse(
            spent_today_usd=key.usage_daily,
            spent_this_week_usd=key.usage_weekly,
            spent_this_month_usd=key.usage_monthly,
            spent_usd=key.usage,
            key_limit_usd=key.limit,
            key_remaining_usd=key.limit_remaining,
        )
        try:
            got = await _get(
                _Credits, f"{url}/credits", self._management_key or self._model.api_key
            )
        except KeyRefused:
            account.note = NEEDS_MANAGEMENT_KEY
        except Error as error:
            account.note = f"the credits are missing: {error}"
        else:
            account.credits_bought_usd = got.total_credits
            account.credits_remaining_usd = round(got.total_credits - got.total_usage, 6)
        return account


async def _get(kind: type[Figures], url: str, key: str) -> Figures:
    import httpx

    client = await asyncio.to_thread(httpx.AsyncClient, timeout=TIMEOUT_SECONDS)  # Reads files.
    try:
        async with client:
            response = await client.get(url, headers={"Authorization": f"Bearer {key}"})
    except httpx.HTTPError as error:
        raise Unavailable(f"OpenRouter could not be reached ({type(error).__name__})") from None
    if response.status_code in (401, 403):
        raise KeyRefused("OpenRouter refused the key; check OPENROUTER_API_KEY or LLM_API_KEY")
    if not response.is_success:
        raise Unavailable(f"OpenRouter answered {response.status_code}; try again later")
    try:
        return kind.model_validate(response.json()["data"])
    except (ValidationError, ValueError, LookupError, TypeError):
        raise Unavailable("OpenRouter's answer does not hold the figures") from None
