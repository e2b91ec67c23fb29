"""Reads a request's body before the library does."""

import json
import uuid
from contextlib import suppress
from typing import Any

from starlette.requests import Request

MAX_BODY_BYTES = 8 * 2**20


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    with suppress(RuntimeError):  # It has been read, and was empty.
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    return body


def json_object(body: bytes | bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(call := json.loads(body), dict):
            return call
    return {}


def tenant_in(body: bytearray) -> str:
    params = json_object(body).get("params") if b'"tenant"' in body else None
    return str(params.get("tenant") or "") if isinstance(params, dict) else ""


def tidied(call: dict[str, Any]) -> bytearray:
    """A request typed by hand has no version, and may lack what no person would think of."""
    params = call.get("params")
    if isinstance(params, dict) and isinstance(message := params.get("message"), dict):
        message.setdefault("messageId", message.get("message_id") or str(uuid.uuid4()))
        message.pop("message_id", None)
        if message.get("role", "user") == "user":
            message["role"] = "ROLE_USER"
    return bytearray(json.dumps(call).encode())
