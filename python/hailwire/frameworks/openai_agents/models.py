"""Makes each model call a step, which records the reply in the Responses API's JSON."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from agents import Model, ModelProvider, ModelResponse, ModelSettings, Usage
from openai.types.responses import Response, ResponseCompletedEvent

from hailwire.frameworks.durable_run import DurableRun
from hailwire.rpc.errors import FailedPrecondition

_PARAMETERS = "system_instructions input model_settings tools output_schema handoffs tracing"
_COUNTS = ("input_tokens", "output_tokens", "total_tokens")
_DETAILS = ("input_tokens_details", "output_tokens_details")


@dataclass(slots=True)
class ModelCalls:
    """What the models of one run share."""

    run: DurableRun
    place: str
    last_call_id: str = ""
    """Tells this run from another of the same agent. It is recorded, so a replay has it too."""
    is_shown: bool = False


class DurableProvider(ModelProvider):
    def __init__(self, inner: ModelProvider, calls: ModelCalls) -> None:
        self._inner: ModelProvider = inner._inner if isinstance(inner, DurableProvider) else inner
        self._calls = calls

    def get_model(self, model_name: str | None) -> Model:
        return DurableModel(self._inner.get_model(model_name), self._calls)


class DurableModel(Model):
    def __init__(self, inner: Model, calls: ModelCalls) -> None:
        # An agent that is used as a tool inherits the run's model.
        self._inner: Model = inner._inner if isinstance(inner, DurableModel) else inner
        self._calls = calls

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._inner.get_default_model_settings()

    async def get_response(self, *positional: Any, **named: Any) -> ModelResponse:
        response = await self._respond(positional, named)
        counts = {name: getattr(response.usage, name, None) for name in _COUNTS + _DETAILS}
        usage = Usage(requests=1, **{name: value for name, value in counts.items() if value})
        reply = ModelResponse([], usage, response.id)
        reply.output = response.output  # Not validated again: providers bend the API's types.
        return reply

    async def stream_response(self, *positional: Any, **named: Any) -> AsyncIterator[Any]:
        response = await self._respond(positional, named)
        yield ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=0
        )

    async def _respond(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Response:
        calls = self._calls
        request = dict(zip(_PARAMETERS.split(), positional, strict=False)) | named
        reply = await calls.run.model(
            f"{calls.place}/{calls.last_call_id}", lambda: self._ask(request)
        )
        for item in reply["output"]:
            calls.last_call_id = item.get("call_id") or calls.last_call_id
        return Response.model_construct(**reply)

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        request = dict(request)
        if request["model_settings"].include_usage is None:  # Or some providers report none.
            request["model_settings"] = replace(request["model_settings"], include_usage=True)
        positional = [request.pop(name) for name in _PARAMETERS.split()]
        schema = positional[4]
        is_shown = self._calls.is_shown and (schema is None or schema.is_plain_text())
        try:
            return await self._stream(self._inner.stream_response(*positional, **request), is_shown)
        except NotImplementedError:
            reply = await self._inner.get_response(*positional, **request)
            await self._charge(reply.usage)
            recorded = _recorded(reply.response_id, reply.output, reply.usage)
            for item in reply.output:
                for part in item.content if is_shown and item.type == "message" else ():
                    await self._calls.run.stream(getattr(part, "text", ""))
            return recorded

    async def _stream(self, events: AsyncIterator[Any], is_shown: bool) -> dict[str, Any]:
        response, items, fault = None, [], "its stream ended early"
        async for event in events:
            if event.type == "response.output_text.delta" and is_shown:
                await self._calls.run.stream(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type == "response.completed":
                response = event.response
                await self._charge(response.usage)
            elif event.type in ("response.incomplete", "response.failed"):
                await self._charge(event.response.usage)
                fault = str(event.response.incomplete_details or event.response.error)
                raise FailedPrecondition(f"the model gave no whole reply: {fault}")
        if response is None:
            raise ConnectionError(f"the model gave no whole reply: {fault}")
        return _recorded(response.id, response.output or items, response.usage)

    async def _charge(self, usage: Any) -> None:
        if usage:
            tokens = usage.total_tokens or (usage.input_tokens or 0) + (usage.output_tokens or 0)
            await self._calls.run.charge(tokens)


def _recorded(response_id: str | None, output: list[Any], usage: Any) -> dict[str, Any]:
    counts = usage and {
        **{name: getattr(usage, name) or 0 for name in _COUNTS},
        **{name: _json(part) for name in _DETAILS if (part := getattr(usage, name, None))},
    }
    return {"id": response_id, "output": [_json(item) for item in output], "usage": counts}


def _json(item: Any) -> Any:
    return item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False) | (
        {"type": item.type} if hasattr(item, "type") else {}
    )
