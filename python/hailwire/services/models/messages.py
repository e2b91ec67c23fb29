"""Translates between our chat messages and pydantic-ai's, and keeps the provider's state."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel
from pydantic_ai import messages as ai
from pydantic_core import from_json

from hailwire.rpc.ids import new_id
from hailwire.services.models.clients import api_of
from hailwire.services.models.tiers import Model
from hailwire.v1.message_pb2 import Part
from hailwire.v1.model_pb2 import ChatMessage, ChatRequest, ModelToolCall


class _State(BaseModel):
    """A response without its text and arguments, which the message holds and a caller may edit."""

    maker: str
    response: ai.ModelResponse
    text_lengths: list[int]


def to_library(model: Model, messages: Sequence[ChatMessage]) -> list[ai.ModelMessage]:
    history: list[ai.ModelMessage] = []
    tool_names: dict[str, str] = {}
    for message in messages:
        if message.role == "assistant":
            tool_names |= {each.id: _tool_name(each) for each in message.tool_calls}
            history.append(_response(model, message))
            continue
        part: ai.ModelRequestPart
        if message.role == "system":
            part = ai.SystemPromptPart(message.text)
        elif message.role == "tool":
            name = tool_names.get(message.tool_call_id, "unnamed")
            part = ai.ToolReturnPart(name, message.text, message.tool_call_id)
        elif message.images:
            part = ai.UserPromptPart([*filter(None, [message.text]), *map(_image, message.images)])
        else:
            part = ai.UserPromptPart(message.text)
        if history and isinstance(last := history[-1], ai.ModelRequest):
            last.parts = [*last.parts, part]
        else:
            history.append(ai.ModelRequest([part]))
    return history


def from_library(model: Model, response: ai.ModelResponse) -> ChatMessage:
    message, ids = ChatMessage(role="assistant"), {""}
    kept: list[ai.ModelResponsePart] = []
    lengths, has_state = [], False
    for part in response.parts:
        if isinstance(part, ai.ThinkingPart):
            message.reasoning += part.content
            kept.append(part)
        elif isinstance(part, ai.TextPart):
            text = part.content if message.text else part.content.lstrip()
            message.text += text
            lengths.append(len(text))
            kept.append(replace(part, content=""))
        elif isinstance(part, ai.ToolCallPart):
            call_id = f"call_{new_id()}" if part.tool_call_id in ids else part.tool_call_id
            ids.add(call_id)
            written = part.args if isinstance(part.args, str) else part.args_as_json_str()
            message.tool_calls.add(
                id=call_id, name=part.tool_name, arguments_json=written.strip() or "{}"
            )
            kept.append(replace(part, args=None, tool_call_id=call_id))
        else:
            continue
        has_state |= bool(isinstance(part, ai.ThinkingPart) or part.id or part.provider_details)
    if has_state:
        outline = replace(response, parts=kept, provider_url=None)
        state = _State(maker=_maker(model), response=outline, text_lengths=lengths)
        message.provider_state = state.model_dump_json(exclude_none=True)
    return message


def without_state(request: ChatRequest, end: int) -> ChatRequest:
    """A copy whose messages before `end` have no provider state."""
    bare = ChatRequest()
    bare.CopyFrom(request)
    for message in bare.messages[:end]:
        message.provider_state = ""
    return bare


def _maker(model: Model) -> str:
    return hashlib.sha256(repr((model.service, api_of(model), model.id)).encode()).hexdigest()[:16]


def _response(model: Model, message: ChatMessage) -> ai.ModelResponse:
    if message.provider_state:
        with suppress(ValueError):  # A state that cannot be read is as good as none.
            state = _State.model_validate_json(message.provider_state)
            if state.maker == _maker(model):
                return replace(state.response, parts=[*_filled(state, message)])
    parts: list[ai.ModelResponsePart] = [ai.TextPart(message.text)] if message.text else []
    parts += map(_call, message.tool_calls)
    # A caller may keep the reasoning but not the state. These providers take it as plain text.
    name, reasoning = model.provider_name, "" if message.provider_state else message.reasoning
    # DeepSeek wants the field on every message, even if it is empty.
    if name == "deepseek" or (name == "compatible" and reasoning and message.tool_calls):
        thought = ai.ThinkingPart(reasoning, id="reasoning_content", provider_name=name)
        return ai.ModelResponse([thought, *parts], provider_name=name)
    return ai.ModelResponse(parts)


def _filled(state: _State, message: ChatMessage) -> Iterator[ai.ModelResponsePart]:
    text, calls = message.text, {each.id: _call(each) for each in message.tool_calls}
    lengths = iter(state.text_lengths if sum(state.text_lengths) == len(text) else ())
    for part in state.response.parts:
        if isinstance(part, ai.ThinkingPart):
            yield part
        elif isinstance(part, ai.TextPart):
            length = next(lengths, len(text))
            if text[:length] or part.provider_details:
                yield replace(part, content=text[:length])
            text = text[length:]
        elif isinstance(part, ai.ToolCallPart) and (call := calls.pop(part.tool_call_id, None)):
            yield replace(
                call,
                id=part.id,
                provider_name=part.provider_name,
                provider_details=part.provider_details,
            )
    if text:
        yield ai.TextPart(text)
    yield from calls.values()


def _call(call: ModelToolCall) -> ai.ToolCallPart:
    arguments = "{}"  # Some servers refuse a whole history for one call's broken JSON.
    with suppress(ValueError):
        if isinstance(from_json(call.arguments_json), dict):
            arguments = call.arguments_json
    return ai.ToolCallPart(_tool_name(call), arguments, call.id)


def _tool_name(call: ModelToolCall) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"


def _image(image: Part) -> ai.UserContent:
    if image.url.startswith("data:"):
        return ai.BinaryContent.from_data_uri(image.url)
    if image.url:
        return ai.ImageUrl(image.url, media_type=image.media_type or "image/jpeg")
    return ai.BinaryContent(image.raw, media_type=image.media_type)
