"""Turns what a server answered into a tool's result. Bytes become references to files."""

import base64
from collections.abc import Sequence
from typing import Any

from mcp import types

from hailwire.rpc.errors import Error, FailedPrecondition, Internal, clip
from hailwire.rpc.json_text import dump_json
from hailwire.sdk.served_call import ToolCall

MAX_INLINE_BYTES = 2**20


async def tool_result(result: types.CallToolResult, call: ToolCall) -> Any:
    texts = [each.text for each in result.content if isinstance(each, types.TextContent)]
    if result.is_error:  # It is the tool's answer, so a task must not retry it.
        raise FailedPrecondition(f"{call.tool} failed: {clip(' '.join(texts), 4000)}")
    if len(texts) < len(result.content):  # Then any structured form repeats the bytes.
        return await fitted(await blocks(result.content, call), call)
    structured = result.structured_content
    return await fitted("\n".join(texts) if structured is None else structured, call)


async def blocks(content: Sequence[Any], call: ToolCall) -> list[Any]:
    return [await _block(each, call) for each in content]


async def fitted(value: Any, call: ToolCall) -> Any:
    if len(data := dump_json(value)) <= MAX_INLINE_BYTES:
        return value
    if isinstance(value, str):
        return await _stored(value.encode(), "text/plain", call)
    return await _stored(data, "application/json", call)


def plain(model: Any) -> dict[str, Any]:
    fields: dict[str, Any] = model.model_dump(
        mode="json", exclude_none=True, exclude={"meta", "icons", "annotations"}
    )
    return fields


async def _block(block: Any, call: ToolCall) -> Any:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource():
            return await _block(block.resource, call)
        case types.ImageContent() | types.AudioContent():
            return await _stored(base64.b64decode(block.data), block.mime_type, call)
        case types.BlobResourceContents():
            stored = await _stored(base64.b64decode(block.blob), block.mime_type or "", call)
            return stored | {"uri": str(block.uri)}
    return plain(block)


async def _stored(data: bytes, media_type: str, call: ToolCall) -> dict[str, Any]:
    try:
        file = await call.mesh.upload(data, name=call.tool, media_type=media_type)
    except Error as error:
        raise Internal(f"{call.tool} ran, but its result cannot be stored: {error}") from None
    return {"file_id": file.id, "media_type": file.media_type, "size_bytes": file.size_bytes}
