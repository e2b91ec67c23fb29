"""What the stand-ins for paid providers share.

A stand-in refuses what its provider refuses, and each rule names its source. "Recorded" means seen
in the real traffic in github.com/pydantic/pydantic-ai, under tests/. An error body with no source
beside it was written from memory of that provider's errors, and has not been confirmed.
"""

import base64
import inspect
import json
import re
import secrets
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

KEY = "sk-Zugzwang"
TEXT_TOKENS, REASONING_TOKENS = 41, 94
OUTPUT_TOKENS = TEXT_TOKENS + REASONING_TOKENS
# So long that ModelService reports the limit and does not wait for its end.
RETRY_AFTER = {"retry-after": "3600"}


@dataclass
class Call:
    name: str
    arguments: dict
    id: str = field(default_factory=lambda: secrets.token_hex(5)[:9])

    @property
    def pieces(self):
        text = json.dumps(self.arguments)
        return text[:5], text[5:]


@dataclass
class Reply:
    text: str = ""
    calls: tuple[Call, ...] = ()
    thought: str = field(default_factory=lambda: f"Let me see. {secrets.token_hex(4)}\n")
    signature: str = field(
        default_factory=lambda: base64.b64encode(secrets.token_hex(12).encode()).decode()
    )

    @property
    def words(self):
        return re.findall(r"\s*\S+", self.text)


class StandIn:
    """A subclass gives `faults`, `stream`, `refusal` and `errors` for its wire format."""

    provider = model = ""
    endpoint = "/v1"
    route = ""
    """A pattern for the path, with the group `model` if the path names the model."""
    state = None
    """The field of a `Reply` that must come back with its calls."""
    counts = ("cached_tokens", "reasoning_tokens")
    """What its usage tells apart."""

    def __init__(self):
        self.script, self.otherwise = [], Reply("none")
        self.requests, self.replies, self.refusals = [], [], []
        self.input_tokens = self.cached_tokens = 0
        self.app = Starlette(routes=[Route("/{path:path}", self.serve, methods=["GET", "POST"])])

    def will(self, *answers):
        """Each is a `Reply`, a key of `errors`, or a function of the request that gives either."""
        self.script += answers

    async def serve(self, request):
        if not (found := re.fullmatch(self.route, request.url.path)):
            return JSONResponse({"error": {"code": "404", "message": "Resource not found"}}, 404)
        if not self.is_authorized(request.headers):
            return self.errors()["key"]
        body = await request.json()
        if (found.groupdict().get("model") or body.get("model")) != self.model:
            return self.errors()["unknown model"]
        if fault := next(self.faults(body, request), None):
            self.refusals.append(fault)
            return self.refusal(fault)
        self.requests.append(body)
        answer = self.script.pop(0) if self.script else self.otherwise
        if callable(answer):
            answer = answer(body)
            answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, str):
            return self.errors()[answer]
        self.replies.append(answer)
        self.input_tokens = self.count(body)
        self.cached_tokens = self.input_tokens // 2
        return self.stream(answer, body)

    def is_authorized(self, headers):
        return headers.get("authorization") == f"Bearer {KEY}"

    def count(self, body):
        return len(json.dumps(body)) // 4

    def reply_with(self, call_id):
        """The reply in which this stand-in made the call, or None."""
        fitting = (r for r in self.replies if any(call_id == each.id for each in r.calls))
        return next(fitting, None)


def events(*items, is_named=False, end=""):
    names = (f"event: {each['type']}\n" if is_named else "" for each in items)
    text = "".join(f"{n}data: {json.dumps(each)}\n\n" for n, each in zip(names, items, strict=True))
    return Response(text + end, media_type="text/event-stream")


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs"):
            for each in schema.get(key, {}).values():
                yield from subschemas(each)
        for key in ("anyOf", "oneOf", "allOf"):
            for each in schema.get(key, ()):
                yield from subschemas(each)
        yield from subschemas(schema.get("items"))


def open_objects(schema):
    objects = (each for each in subschemas(schema) if each.get("type") == "object")
    return [each for each in objects if each.get("additionalProperties") is not False]


def openai_schema_faults(schema, is_strict):
    # github.com/langchain-ai/langchainjs/issues/9804
    if schema.get("type") != "object" or {"oneOf", "anyOf", "allOf", "enum", "not"} & {*schema}:
        yield (
            "Invalid schema: schema must have type 'object' and not have "
            "'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level."
        )
    for each in subschemas(schema):
        # github.com/digitalocean-labs/mcp-digitalocean/issues/265
        if "array" in each.get("type", "") and "items" not in each:
            yield "Invalid schema: array schema missing items."
        # github.com/kevinwatt/mysql-mcp/issues/5
        if is_strict and {*each.get("properties", ())} - {*each.get("required", ())}:
            yield "Invalid schema: 'required' is required to include every key in properties."
    # The `openai` package closes every object for strict mode, in lib/_pydantic.py.
    if is_strict and open_objects(schema):
        yield "Invalid schema: 'additionalProperties' is required to be supplied and to be false."


def name_faults(names):
    # The `openai` package, types/shared_params/function_definition.py; Bedrock's ToolName in
    # botocore; and Mistral's validator.
    for name in names:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            yield f"Invalid tool name {name!r}: it must match '^[a-zA-Z0-9_-]{{1,64}}$'."


def openai_error(status, message, code=None, kind="invalid_request_error", headers=None):
    error = {"message": message, "type": kind, "param": None, "code": code}
    return JSONResponse({"error": error}, status, headers)
