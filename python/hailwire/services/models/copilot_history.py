"""A chat as the event log of a Copilot session. Resuming one is the only way to keep its roles."""

import base64
import datetime
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from hailwire.v1.model_pb2 import ChatMessage, ModelToolCall


def write_session(home: Path, messages: Sequence[ChatMessage]) -> str:
    """Gives the session's id. System messages are no part of the log."""
    session_id, now = str(uuid4()), datetime.datetime.now(datetime.UTC).isoformat()
    start = {"sessionId": session_id, "startTime": now, "version": 1}
    start |= {"producer": "hailwire", "copilotVersion": "0"}
    folder = home / "session-state" / session_id
    folder.mkdir(parents=True)
    with (folder / "events.jsonl").open("w") as log:
        parent_id = None
        for kind, data in [("session.start", start), *_events(messages)]:
            event = {"id": str(uuid4()), "parentId": parent_id, "timestamp": now}
            print(json.dumps(event | {"type": kind, "data": data}), file=log)
            parent_id = event["id"]
    return session_id


def _events(messages: Sequence[ChatMessage]) -> Iterator[tuple[str, dict[str, Any]]]:
    for message in messages:
        if message.role == "user":
            yield "user.message", _question(message)
        elif message.role == "assistant":
            said = {"messageId": str(uuid4()), "content": message.text}
            yield "assistant.message", said | {"toolRequests": [*map(_call, message.tool_calls)]}
        elif message.role == "tool":
            result = {"success": True, "result": {"content": message.text}}
            yield "tool.execution_complete", result | {"toolCallId": message.tool_call_id}


def _question(message: ChatMessage) -> dict[str, Any]:
    # Copilot takes no image by its address, and the server must not fetch one for a caller.
    links = [f"\n[an image that you cannot see: {each.url}]" for each in message.images if each.url]
    blobs = [
        {"type": "blob", "mimeType": each.media_type, "data": base64.b64encode(each.raw).decode()}
        for each in message.images
        if each.raw
    ]
    return {"content": message.text + "".join(links), "attachments": blobs}


def _call(call: ModelToolCall) -> dict[str, Any]:
    arguments = {}  # A provider may refuse a whole history for one call's broken JSON.
    with suppress(ValueError):
        if isinstance(parsed := json.loads(call.arguments_json), dict):
            arguments = parsed
    return {"toolCallId": call.id, "name": call.name, "arguments": arguments}
