"""Any endpoint that speaks OpenAI's chat completions."""

import base64
import email.utils
import re
import time
from contextlib import suppress
from typing import Any

import httpx2
import openai
from pydantic_core import from_json

from hailwire.rpc.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutOfRange,
    ResourceExhausted,
    Unavailable,
    clip,
)
from hailwire.services.models.chunks import Assembly
from hailwire.services.models.providers import Busy, Model, OnText
from hailwire.settings import is_local_url
from hailwire.v1.message_pb2 import Part
from hailwire.v1.model_pb2 import ChatMessage, ChatReply, ChatRequest, ModelTool, ModelToolCall

CONNECT_SECONDS = 10
MAX_QUOTED_BYTES = 400

_OVERFLOW = re.compile(
    r"(?i)context_length_exceeded|exceed_context_size|context (length|size|window)"
    r"|prompt is too long|too many (input )?tokens"
)


class _Client(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """The library's own would give any endpoint OPENAI_CUSTOM_HEADERS and the account's ids."""
        return {
            "Accept": "application/json",
            "Authorization": f"Bearer {self.api_key}",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
        }


class OpenAiProvider:
    def __init__(self) -> None:
        self._clients: dict[Model, openai.AsyncOpenAI] = {}

    async def chat(self, model: Model, request: ChatRequest, on_text: OnText) -> ChatReply:
        assembly = Assembly()
        try:
            # Plain JSON both ways: providers stray from the library's types, which are also slow.
            stream = await self._client(model).post(
                "/chat/completions",
                body=_body(model, request),
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
            async with stream:
                async for chunk in stream:
                    await on_text(assembly.add(chunk))
        except (openai.APITimeoutError, httpx2.TimeoutException):
            raise DeadlineExceeded(f"the model {model.id} did not answer in time") from None
        except (openai.APIConnectionError, httpx2.HTTPError):
            raise Unavailable(f"cannot reach {_where(model)}, or it hung up") from None
        except openai.APIError as error:
            raise _error_of(error, model) from None
        except (ValueError, TypeError, AttributeError, KeyError):
            raise Unavailable(f"{_where(model)} sent something other than a chat stream") from None
        if assembly.finish_reason == "content_filter":
            raise FailedPrecondition(f"the content filter of {_where(model)} stopped the reply")
        if assembly.finish_reason in ("", "error"):
            raise Unavailable(f"the reply from {_where(model)} was cut off, or was no chat stream")
        if rest := assembly.flush():
            await on_text(rest)
        return assembly.reply()

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    def _client(self, model: Model) -> openai.AsyncOpenAI:
        if model not in self._clients:
            self._clients[model] = _Client(
                base_url=model.endpoint.rstrip("/").removesuffix("/chat/completions"),
                api_key=model.api_key or "none",  # Or the library would send OPENAI_API_KEY.
                max_retries=0,
                timeout=httpx2.Timeout(model.timeout_seconds, connect=CONNECT_SECONDS),
                http_client=openai.DefaultAsyncHttpx2Client(
                    trust_env=not is_local_url(model.endpoint)
                ),
            )
        return self._clients[model]


def new_provider() -> OpenAiProvider:
    return OpenAiProvider()


def _body(model: Model, request: ChatRequest) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model.id, "messages": [*map(_message, request.messages)]}
    if request.tools:
        body["tools"] = [*map(_tool, request.tools)]
        body |= {"tool_choice": "none"} if request.forbids_tool_calls else {}
    if request.output_schema_json:
        schema = {"name": "reply", "schema": from_json(request.output_schema_json)}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.max_output_tokens:
        # OpenAI's newer models refuse the old name, and several other servers ignore the new one.
        is_openai = "openai" in httpx2.URL(model.endpoint).host
        body["max_completion_tokens" if is_openai else "max_tokens"] = request.max_output_tokens
    if request.HasField("temperature"):
        body["temperature"] = request.temperature
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return body | streaming | model.behaviour.extra_body


def _message(message: ChatMessage) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.images:
        sent["content"] = [{"type": "text", "text": message.text}, *map(_image, message.images)]
    if message.tool_calls:
        sent |= {"content": message.text or None, "tool_calls": [*map(_call, message.tool_calls)]}
        sent |= {"reasoning_content": message.reasoning} if message.reasoning else {}
    return sent | ({"tool_call_id": message.tool_call_id} if message.tool_call_id else {})


def _image(image: Part) -> dict[str, Any]:
    url = image.url or f"data:{image.media_type};base64,{base64.b64encode(image.raw).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _call(call: ModelToolCall) -> dict[str, Any]:
    arguments = "{}"  # Some servers refuse a whole history for one call's broken JSON.
    with suppress(ValueError):
        arguments = (
            call.arguments_json if isinstance(from_json(call.arguments_json), dict) else "{}"
        )
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(tool: ModelTool) -> dict[str, Any]:
    schema = {"type": "object", "properties": {}} | from_json(tool.input_schema_json or "{}")
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


def _error_of(error: openai.APIError, model: Model) -> Error:
    body = error.body if isinstance(error.body, dict) else {"message": error.body or error.message}
    # An error inside a stream has its status in the body, if anywhere.
    status = str(getattr(error, "status_code", None) or body.get("code"))
    said = str(body.get("message") or body)
    said = clip(said.replace(model.api_key, "[key]") if model.api_key else said, MAX_QUOTED_BYTES)
    where = _where(model)
    if status in ("401", "403"):  # Its words may quote a part of the key.
        return FailedPrecondition(f"{where} refused the key ({status}); check LLM_API_KEY")
    if status == "402" or "insufficient_quota" in str(body):
        return ResourceExhausted(f"the account at {where} has no quota left: {said}")
    if status == "429":
        busy = Busy(f"{where} is limiting the rate of calls: {said}")
        response = getattr(error, "response", None)
        busy.seconds = _retry_after(response.headers) if response else None
        return busy
    if status == "413" or _OVERFLOW.search(str(body)):
        return OutOfRange(f"the request is too long for the model {model.id}: {said}")
    if status == "404" or "model_not_found" in str(body):
        return FailedPrecondition(
            f"{where} has no model {model.id!r}; check LLM_MODEL_ID and LLM_ENDPOINT: {said}"
        )
    if status in ("400", "422"):
        return InvalidArgument(f"the model {model.id} refused the request: {said}")
    return Unavailable(f"{where} failed: {said}")


def _retry_after(headers: httpx2.Headers) -> float | None:
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError):
        date = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        return date.timestamp() - time.time()
    return None


def _where(model: Model) -> str:
    return httpx2.URL(model.endpoint).netloc.decode()
