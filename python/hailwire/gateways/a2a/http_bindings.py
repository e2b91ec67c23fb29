"""A2A over HTTP: cards, JSON-RPC and HTTP+JSON. Our checks, then the library's routes."""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from email.utils import formatdate
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.response_helpers import agent_card_to_dict, build_error_response
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from a2a.types.a2a_pb2 import TaskState
from a2a.utils.error_handlers import build_rest_error_payload
from a2a.utils.errors import (
    A2AError,
    ContentTypeNotSupportedError,
    InvalidParamsError,
    InvalidRequestError,
    MethodNotFoundError,
)
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hailwire.gateways.a2a.callers import Caller, Callers
from hailwire.gateways.a2a.cards import Cards
from hailwire.gateways.a2a.errors import check_version
from hailwire.gateways.a2a.files import download
from hailwire.gateways.a2a.operations import Operations
from hailwire.gateways.refusals import refusal_headers
from hailwire.gateways.statuses import http_status
from hailwire.rpc.errors import Error, ResourceExhausted

MAX_BODY_BYTES = 8 * 2**20
CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
FILE_PATH = re.compile(r"/tasks/([^/]+)/files/([^/]+)")
JSON_TYPES = ("application/json", "application/a2a+json")


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        return ServerCallContext(state=request.scope["a2a"])


class HttpBindings:
    def __init__(
        self, operations: Operations, callers: Callers, cards: Cards, serves_old: bool
    ) -> None:
        self._callers = callers
        self._cards = cards
        self._first_served: dict[tuple[str, bool], tuple[str, str]] = {}
        self._serves_old = serves_old
        rest = [
            each
            for each in create_rest_routes(operations, _Contexts(), serves_old)
            if isinstance(each, Route)
        ]
        unknown = _protocol_error(MethodNotFoundError("A2A has no such method and path"), {}, "")
        self._routes = Router(
            [
                *create_jsonrpc_routes(operations, "/", _Contexts(), serves_old),
                *rest,
                Route("/{anything:path}", unknown),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = re.fullmatch(r"(?:/agents/([^/]+))?(.*)", scope["path"], re.DOTALL)
        assert found is not None
        request = Request({**scope, "path": found[2] or "/"}, receive)
        try:
            app = await self._app_for(found[1] or "", request)
        except Error as error:
            app = _refusal(error)
        await app(request.scope, receive, send)

    async def _app_for(self, agent: str, request: Request) -> ASGIApp:
        path, headers = request.scope["path"], request.headers
        version = headers.get("a2a-version") or request.query_params.get("A2A-Version", "")
        if path in CARD_PATHS or (path == "/" and request.method == "GET"):
            return self._card(
                agent, request, is_old=self._serves_old and not version.startswith("1")
            )
        body = bytearray()
        if not agent and path == "/":  # It may name its agent as the tenant, so read it first.
            agent = _tenant_in(body := await _read(request))
        caller = await self._callers.admit(
            agent, headers, request.client.host if request.client else ""
        )
        if request.method == "GET" and (link := FILE_PATH.fullmatch(path)):
            return await download(caller, link[1], link[2])
        body = body or await _read(request)
        if len(body) > MAX_BODY_BYTES:
            return _refusal(ResourceExhausted("the request is over 8 MiB"), 413)
        call = _json_object(body) if path == "/" else {}
        # A 1.0 method or path with no version can only mean 1.0.
        is_new = (
            str(call.get("method", "A"))[:1].isupper()
            if path == "/"
            else not path.startswith("/v1/")
        )
        if is_new and not version:
            version, body = "1.0", _tidied(call) if call else body
        is_old = self._serves_old and not is_new and not version.startswith("1")
        media_type = headers.get("content-type", JSON_TYPES[0]).partition(";")[0].strip().lower()
        try:
            if re.search("[\ud800-\udfff]", str(call.get("id"))):
                del call["id"]  # No answer could repeat it.
                raise InvalidRequestError("the id is not valid Unicode")
            if body and media_type not in JSON_TYPES:
                raise ContentTypeNotSupportedError(
                    "the body must be application/json or application/a2a+json"
                )
            if call or path != "/":
                check_version(version, is_old)
            if path == "/tasks" or call.get("method") == "ListTasks":
                _check_status(call.get("params") if call else request.query_params)
        except A2AError as error:
            return _protocol_error(error, call, path)
        request.scope["a2a"] = {
            "caller": caller,
            "is_old": is_old,
            "headers": {"a2a-version": version},
        }
        wants_a2a_type = JSON_TYPES[1] in (media_type, headers.get("accept"))
        return _replaying(_refusing(self._routes, caller), bytes(body), wants_a2a_type)

    def _card(self, agent: str, request: Request, is_old: bool) -> Response:
        response = JSONResponse(agent_card_to_dict(self._cards.build(agent, is_old)))
        tag = f'"{hashlib.sha256(response.body).hexdigest()[:32]}"'
        if tag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers={"etag": tag})
        if self._first_served.get(key := (agent, is_old), ("", ""))[0] != tag:
            self._first_served[key] = tag, formatdate(usegmt=True)
        response.headers["last-modified"] = self._first_served[key][1]
        response.headers.update({"etag": tag, "cache-control": "max-age=60", "vary": "A2A-Version"})
        return response


async def _read(request: Request) -> bytearray:
    body = bytearray()
    with suppress(RuntimeError):  # It has been read, and was empty.
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    return body


def _json_object(body: bytes | bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(call := json.loads(body), dict):
            return call
    return {}


def _tenant_in(body: bytearray) -> str:
    params = _json_object(body).get("params") if b'"tenant"' in body else None
    return str(params.get("tenant") or "") if isinstance(params, dict) else ""


def _check_status(params: Any) -> None:
    """The library reads an unknown name as no filter at all."""
    status = params.get("status") if isinstance(params, Mapping) else None
    if status and not str(status).isdigit() and status not in TaskState.keys():  # noqa: SIM118
        raise InvalidParamsError("status must be a known state, such as TASK_STATE_WORKING")


def _tidied(call: dict[str, Any]) -> bytearray:
    """A request typed by hand has no version, and may lack what no person would think of."""
    params = call.get("params")
    if isinstance(params, dict) and isinstance(message := params.get("message"), dict):
        message.setdefault("messageId", message.get("message_id") or str(uuid.uuid4()))
        message.pop("message_id", None)
        if message.get("role", "user") == "user":
            message["role"] = "ROLE_USER"
    return bytearray(json.dumps(call).encode())


def _replaying(app: ASGIApp, body: bytes, wants_a2a_type: bool) -> ASGIApp:
    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        status = 0

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def amend(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if not wants_a2a_type:
                    message["headers"] = [
                        (name, value.replace(b"a2a+json", b"json"))
                        for name, value in message["headers"]
                    ]
            elif status == 400 and (not body or _json_object(body)):
                # Sound JSON with a bad field, named as on JSON-RPC. The space keeps the length.
                message["body"] = message["body"].replace(
                    b'"reason":"INVALID_REQUEST"', b'"reason": "INVALID_PARAMS"'
                )
            await send(message)

        await app(scope, replay, amend)

    return run


def _refusing(app: ASGIApp, caller: Caller) -> ASGIApp:
    """Puts a 429 in place of the library's answer to a request that overload has refused."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def amend(message: Message) -> None:
            nonlocal is_replaced
            if message["type"] == "http.response.start" and caller.refusal:
                is_replaced = True
                await _refusal(caller.refusal)(scope, receive, send)
            elif not is_replaced:
                await send(message)

        await app(scope, receive, amend)

    return run


def _refusal(error: Error, status: int | None = None) -> Response:
    status = status or http_status(error)
    return JSONResponse(
        {"error": {"code": status, "status": error.code().name, "message": str(error)}},
        status,
        refusal_headers(error),
    )


def _protocol_error(error: A2AError, call: dict[str, Any], path: str) -> Response:
    if path == "/":
        call_id = call.get("id")
        return JSONResponse(
            build_error_response(call_id if type(call_id) in (str, int) else None, error)
        )
    payload = build_rest_error_payload(error)
    if isinstance(error, ContentTypeNotSupportedError):
        payload["error"]["code"] = 415
    return JSONResponse(payload, payload["error"]["code"])
