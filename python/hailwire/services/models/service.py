import asyncio
import logging
import time
from collections import Counter

from hailwire.rpc.call import Call
from hailwire.rpc.errors import DataLoss, Error, InvalidArgument, OutOfRange
from hailwire.rpc.model_errors import BudgetSpent, RateLimited
from hailwire.rpc.schemas.json_text import load_json
from hailwire.rpc.telemetry.tracing import model_span, note_tokens
from hailwire.services.models.budgets import (
    TOKEN_KINDS,
    Budgets,
    micro_usd,
    require_no_money_budget,
)
from hailwire.services.models.prices import PriceList
from hailwire.services.models.priority_semaphore import PrioritySemaphore
from hailwire.services.models.providers import Busy, Model, Providers
from hailwire.services.models.requests import check_chat, output_schema, with_images
from hailwire.settings import Settings
from hailwire.store.store import Store
from hailwire.v1 import model_pb2 as pb

BUSY_ROUNDS = 4
FIRST_PAUSE_SECONDS = 1
# A longer Retry-After is reported to the caller instead of being waited out.
MAX_PAUSE_SECONDS = 60
BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
INFO_FIELDS = set(pb.ModelInfo.DESCRIPTOR.fields_by_name)

log = logging.getLogger(__name__)


class _CutOffError(Exception):
    """Text has been sent, so no other model can take over. `__cause__` is why."""


class ModelService:
    def __init__(self, settings: Settings, store: Store, providers: Providers) -> None:
        self._settings = settings
        self._store = store
        self._providers = providers
        self._budgets = Budgets(settings, store)
        self._prices = PriceList()
        self._semaphore = PrioritySemaphore(settings.llm_concurrency)
        self.token_counts: Counter[tuple[str, str]] = Counter()
        """Since the start, by model and kind."""
        self.costs: Counter[str] = Counter()
        """Since the start, in millionths of a US dollar, by model."""

    async def chat(self, request: pb.ChatRequest, call: Call) -> None:
        models, schema = self._providers.in_order(request.tier), output_schema(request)
        check_chat(request)
        reply = await self._first_reply(models, await with_images(self._store, request, call), call)
        if schema and not reply.message.tool_calls:
            try:
                schema.check_value(load_json(reply.message.text, "the reply"))
            except InvalidArgument as error:
                raise DataLoss(f"what {reply.model_id} wrote does not fit: {error}") from None
        await call.send(pb.ChatResponse(reply=reply))

    async def list_models(self, request: pb.ListModelsRequest, call: Call) -> pb.ListModelsResponse:
        tiers = self._providers.tiers.items()
        return pb.ListModelsResponse(models=[await self._info(*each) for each in tiers])

    async def get_usage(self, request: pb.GetUsageRequest, call: Call) -> pb.GetUsageResponse:
        days = await self._budgets.history(call.space, request.day_count or 1)
        return pb.GetUsageResponse(
            days=days,
            daily_token_limit=self._settings.llm_space_daily_tokens,
            daily_cost_limit_micro_usd=micro_usd(self._settings.llm_space_daily_usd),
            shared_daily_cost_limit_micro_usd=micro_usd(self._settings.llm_daily_usd),
        )

    async def _info(self, tier: pb.Tier.ValueType, model: Model) -> pb.ModelInfo:
        fields = model.behaviour.model_dump(include=INFO_FIELDS)
        fields["context_tokens"] = await self._providers.context_tokens(model)
        return pb.ModelInfo(tier=tier, model_id=model.id, provider=model.provider_name, **fields)

    async def _first_reply(
        self, models: list[Model], request: pb.ChatRequest, call: Call
    ) -> pb.ChatReply:
        """If all fail, the error is that of the model asked for."""
        errors: dict[Model, Error] = {}
        waiting = list(models)
        for round_number in range(BUSY_ROUNDS):
            for model in [each for each in waiting if each.not_before <= time.monotonic()]:
                try:
                    with model_span(model.provider_name, model.id):
                        return await self._reply(model, request, call)
                except _CutOffError as cut:
                    raise cut.__cause__ from None  # type: ignore[misc]
                except Busy as busy:
                    errors[model] = busy
                    usual = FIRST_PAUSE_SECONDS * 2**round_number
                    model.not_before = time.monotonic() + min(max(0, busy.seconds or usual), 86_400)
                except Error as error:
                    await self._budgets.require_room(call.space)
                    if isinstance(error, OutOfRange):  # Shortening it beats asking a dearer model.
                        raise
                    if isinstance(error, BudgetSpent) and model is models[0]:
                        raise  # It has no price, which another tier's answer would hide for good.
                    log.warning("the model %s failed: %s", model.id, error.code().name)
                    errors[model] = error
                    waiting.remove(model)
            pause = min((each.not_before for each in waiting), default=0) - time.monotonic()
            if not waiting or pause > MAX_PAUSE_SECONDS or round_number + 1 == BUSY_ROUNDS:
                break
            await asyncio.sleep(pause + 0.002)  # Timers are rounded to the millisecond.
        if (error_of_first := errors.get(models[0])) and not isinstance(error_of_first, Busy):
            raise error_of_first
        raise RateLimited(
            f"the provider of {models[0].id} is limiting the rate of calls; "
            f"try again in {max(1, pause):.0f} s"
        )

    async def _reply(self, model: Model, request: pb.ChatRequest, call: Call) -> pb.ChatReply:
        task, sent_count, piece_count = call.identity.task, 0, 0

        async def send_text(text: str) -> None:
            nonlocal sent_count, piece_count
            sent_count, piece_count = sent_count + len(text), piece_count + 1
            if text:
                await call.send(pb.ChatResponse(text_delta=text))

        def charge(usage: pb.Usage) -> None:
            if price and not usage.HasField("cost_micro_usd"):
                usage.cost_micro_usd = price(usage)
            token_count = self._budgets.spend(call, model.id, usage)
            for kind in TOKEN_KINDS:
                self.token_counts[model.id, kind] += getattr(usage, f"{kind}_tokens")
            if usage.HasField("cost_micro_usd"):
                self.costs[model.id] += usage.cost_micro_usd
            else:
                self.token_counts[model.id, "unpriced"] += token_count
            note_tokens(usage.input_tokens, usage.output_tokens)
            if task:
                task.charge(token_count, usage.input_tokens)

        provider = await self._providers.of(model)
        if not (price := await self._prices.price_of(model)):
            require_no_money_budget(self._settings, model.id)
        async with self._semaphore.taken(
            request.is_background or bool(task and task.info.is_unattended)
        ):
            await self._budgets.require_room(call.space)
            try:
                reply = await provider.chat(model, request, send_text)
            except BaseException as fault:
                if piece_count or isinstance(fault, asyncio.CancelledError):  # It is paid for.
                    charge(_estimate(request, max(sent_count, piece_count * BYTES_PER_TOKEN)))
                if sent_count and isinstance(fault, Error):
                    raise _CutOffError from fault
                raise
        reply.model_id = model.id
        if not reply.usage.input_tokens:
            reply.usage.MergeFrom(_estimate(request, reply.message.ByteSize()))
        charge(reply.usage)
        await self._budgets.share()
        return reply


def _estimate(request: pb.ChatRequest, output_bytes: int) -> pb.Usage:
    images = [image for message in request.messages for image in message.images]
    text_bytes = request.ByteSize() - sum(len(image.raw) for image in images)
    return pb.Usage(
        input_tokens=text_bytes // BYTES_PER_TOKEN + TOKENS_PER_IMAGE * len(images),
        output_tokens=output_bytes // BYTES_PER_TOKEN + 1,
    )
