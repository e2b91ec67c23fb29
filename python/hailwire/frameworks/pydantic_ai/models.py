"""Makes each model request a step, recorded in pydantic-ai's own JSON form."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext, exceptions
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from hailwire.frameworks.durable_run import DurableRun
from hailwire.rpc.errors import StepFailed

log = logging.getLogger(__name__)

TRANSIENT_STATUSES = (408, 409, 429)

_RESPONSE = TypeAdapter(ModelResponse)
# The most specific first. The agent's fallbacks and compaction choose by these.
_REFUSALS = (
    exceptions.ModelContextWindowExceededError,
    exceptions.ModelAuthenticationError,
    exceptions.ModelNotFoundError,
    exceptions.ModelSchemaTooComplexError,
    exceptions.ModelRequestRejectedError,
    exceptions.ModelQuotaExceededError,
)


class JournaledModel(WrapperModel):
    def __init__(self, wrapped: Model, run: DurableRun) -> None:
        super().__init__(wrapped)
        self._run = run

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        return await self._step(
            "request", lambda: self._stream(messages, model_settings, model_request_parameters)
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """The agent's own event handlers get whole parts, which are the same on replay."""
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        return await self._step(
            "compaction",
            lambda: self.wrapped.compact_messages(request_context, instructions=instructions),
        )

    async def _step(
        self, place: str, call: Callable[[], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        async def record() -> Any:
            try:
                response = await call()
            except ModelHTTPError as error:
                kind = next((each.__name__ for each in _REFUSALS if isinstance(error, each)), "")
                status = error.status_code
                if not kind and (status >= 500 or status in TRANSIENT_STATUSES):
                    raise
                log.warning("task %s: %s", self._run.task.id, error)  # It may quote a key.
                return {"refusal": kind, "status": status}
            await self._run.charge(response.usage.total_tokens)
            return _RESPONSE.dump_python(response, mode="json")

        try:
            reply = await self._run.model(place, record)
        except StepFailed as failure:
            raise ModelAPIError(self.model_name, str(failure)) from failure
        if "refusal" in reply:
            raise ModelHTTPError.for_category(
                next((each for each in _REFUSALS if each.__name__ == reply["refusal"]), None),
                status_code=reply["status"],
                model_name=self.model_name,
                hint="The agent's log has the provider's reason",
            )
        return _RESPONSE.validate_python(reply)

    async def _stream(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        if not _can_stream(self.wrapped):
            response = await self.wrapped.request(messages, settings, parameters)
            await self._run.stream(response.text or "")
            return response
        async with self.wrapped.request_stream(messages, settings, parameters) as stream:
            async for event in stream:
                match event:
                    case (
                        PartStartEvent(part=TextPart(content=text))
                        | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                    ):
                        await self._run.stream(text)
        return stream.get()


def _can_stream(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        # One that changes only `request` would be passed by.
        changes_request = type(model).request is not WrapperModel.request
        if changes_request and type(model).request_stream is WrapperModel.request_stream:
            return False
        return _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return False  # Once a stream has begun, it no longer falls back.
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream
