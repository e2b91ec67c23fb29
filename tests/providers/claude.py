"""Stand-ins for Claude, on Anthropic's Messages API and on Bedrock's ConverseStream."""

import json
import re
import struct
import zlib

from starlette.responses import JSONResponse, Response

from tests.providers.stand_in import (
    KEY,
    OUTPUT_TOKENS,
    REASONING_TOKENS,
    RETRY_AFTER,
    StandIn,
    events,
    name_faults,
    open_objects,
    subschemas,
)

STALE_THINKING = (
    "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
)
CACHE_WRITE_TOKENS = 7


def without_cache_marks(value):
    if isinstance(value, list):
        kept = (each for each in value if not (isinstance(each, dict) and "cachePoint" in each))
        return [*map(without_cache_marks, kept)]
    if isinstance(value, dict):
        return {k: without_cache_marks(v) for k, v in value.items() if k != "cache_control"}
    return value


class Claude(StandIn):
    """The model's own rules. They read a request in Anthropic's form, which `plain` gives."""

    state = "signature"

    def __init__(self):
        super().__init__()
        self._prefixes = {}

    def faults(self, body, request):
        plain = self.plain(without_cache_marks(body))
        for tool in plain["tools"]:
            yield from name_faults([tool["name"]])
            # github.com/makenotion/notion-mcp-server/issues/341, and for Bedrock
            # github.com/zereight/gitlab-mcp/issues/550
            if {"oneOf", "allOf", "anyOf"} & {*tool["input_schema"]}:
                yield "input_schema does not support oneOf, allOf, or anyOf at the top level"
            if tool["input_schema"].get("type") != "object":
                yield "input_schema.type: Input should be 'object'"
        awaited = []
        for index, message in enumerate(plain["messages"]):
            blocks = message["content"]
            # github.com/anthropics/anthropic-sdk-typescript/issues/653
            first = {each.get("tool_use_id") for each in blocks[: len(awaited)]}
            results = [each for each in blocks if each["type"] == "tool_result"]
            if first != {*awaited} or len(results) != len(awaited):
                yield "Messages following tool_use blocks must begin with a matching number of tool_result blocks."  # noqa: E501
            awaited = [each["id"] for each in blocks if each["type"] == "tool_use"]
            # github.com/NousResearch/hermes-agent/issues/55092
            if not blocks or any(each.get("text") == "" for each in blocks):
                yield "messages: text content blocks must be non-empty"
            yield from self._thinking_faults(plain, index)

    def _thinking_faults(self, plain, index):
        # platform.claude.com/docs/en/build-with-claude/thinking/reference/tool-use
        signed = {(each.thought, each.signature) for each in self.replies}
        binding = (plain.get("thinking") or {}).get("block_binding") or {}
        for block in plain["messages"][index]["content"]:
            if block["type"] != "thinking":
                continue
            if (block["thinking"], block.get("signature")) not in signed:
                yield "Invalid `signature` in `thinking` block"
            # platform.claude.com/docs/en/build-with-claude/preserved-thinking and
            # docs.aws.amazon.com/bedrock/latest/userguide/claude-messages-thinking-block-binding
            elif binding.get("prefix_mismatch_behavior") != "drop_block" and (
                self._prefixes[block["signature"]] != self._prefix(plain, index)
            ):
                yield STALE_THINKING

    def _prefix(self, plain, length=None):
        return plain.get("system"), plain["tools"], plain["messages"][:length]

    def stream(self, reply, body):
        self._prefixes[reply.signature] = self._prefix(self.plain(without_cache_marks(body)))
        # Claude caches only when the request asks for it.
        asks = without_cache_marks(body) != body
        read, written = (self.cached_tokens, CACHE_WRITE_TOKENS) if asks else (0, 0)
        return self.encode(reply, self.input_tokens - read - written, read, written)


class Anthropic(Claude):
    provider, model, route = "anthropic", "claude-sonnet-5-6", "/v1/messages"

    def is_authorized(self, headers):
        # The `anthropic` package, _client.py.
        return headers.get("x-api-key") == KEY

    def plain(self, body):
        def blocks(content):
            return [{"type": "text", "text": content}] if isinstance(content, str) else content

        messages = [each | {"content": blocks(each["content"])} for each in body["messages"]]
        return body | {"messages": messages, "tools": body.get("tools", [])}

    def faults(self, body, request):
        # The `anthropic` package: _client.py and types/message_create_params.py.
        if "anthropic-version" not in request.headers:
            yield "anthropic-version: header is required"
        if "max_tokens" not in body:
            yield "max_tokens: Field required"
        for name in {"response_format", "max_completion_tokens", "stream_options"} & {*body}:
            yield f"{name}: Extra inputs are not permitted"
        # The `anthropic` package removes these from an output schema, in lib/_parse/_transform.py.
        schema = ((body.get("output_config") or {}).get("format") or {}).get("schema")
        if open_objects(schema):
            yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
        if any({"minimum", "maximum"} & {*each} for each in subschemas(schema)):
            yield "For 'integer' type, properties maximum, minimum are not supported"
        yield from super().faults(body, request)

    def encode(self, reply, fresh, read, written):
        thinking = [
            {"type": "thinking_delta", "thinking": reply.thought},
            {"type": "signature_delta", "signature": reply.signature},
        ]
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thinking)]
        if reply.text:
            words = [{"type": "text_delta", "text": word} for word in reply.words]
            blocks.append(({"type": "text", "text": ""}, words))
        for call in reply.calls:
            pieces = [{"type": "input_json_delta", "partial_json": each} for each in call.pieces]
            blocks.append(
                ({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, pieces)
            )
        usage = {"input_tokens": fresh, "output_tokens": 1}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        stream = [{"type": "message_start", "message": message | {"content": [], "usage": usage}}]
        for index, (block, deltas) in enumerate(blocks):
            stream.append({"type": "content_block_start", "index": index, "content_block": block})
            stream += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            stream.append({"type": "content_block_stop", "index": index})
        usage = usage | {"output_tokens": OUTPUT_TOKENS}
        usage["output_tokens_details"] = {"thinking_tokens": REASONING_TOKENS}
        delta = {"stop_reason": "tool_use" if reply.calls else "end_turn"}
        stream.append({"type": "message_delta", "delta": delta, "usage": usage})
        return events(*stream, {"type": "message_stop"}, is_named=True)

    def error(self, status, kind, message, headers=None):
        body = {"type": "error", "error": {"type": kind, "message": message}}
        return JSONResponse(body, status, headers)

    def refusal(self, message):
        return self.error(400, "invalid_request_error", message)

    def errors(self):
        credit = "Your credit balance is too low to access the Anthropic API. Please go to Plans & Billing to upgrade or purchase credits."  # noqa: E501
        rate = "This request would exceed your organization's rate limit of 30,000 input tokens per minute. Reduce the prompt length or the maximum tokens requested, or try again later."  # noqa: E501
        return {
            "key": self.error(401, "authentication_error", "invalid x-api-key"),
            "credit": self.refusal(credit),
            "moderation": self.refusal("Output blocked by content filtering policy"),
            "context": self.refusal("prompt is too long: 210000 tokens > 200000 maximum"),
            "unknown model": self.error(404, "not_found_error", "model: claude-0"),  # Recorded.
            "rate": self.error(429, "rate_limit_error", rate, RETRY_AFTER),
        }


def frame(kind, payload):
    """One message of AWS's event stream, as botocore/eventstream.py reads it."""
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))


class Bedrock(Claude):
    provider, model = "bedrock", "global.anthropic.claude-sonnet-5-6"
    endpoint, route = "", "/model/(?P<model>.+)/converse-stream"
    counts = ("cached_tokens",)

    def plain(self, body):
        def block(each):
            [(kind, value)] = each.items()
            if kind == "toolUse":
                return {"type": "tool_use", "id": value["toolUseId"], "input": value["input"]}
            if kind == "toolResult":
                return {"type": "tool_result", "tool_use_id": value["toolUseId"]} | value
            if kind == "reasoningContent":
                return {"type": "thinking", "thinking": value["reasoningText"]["text"]} | {
                    "signature": value["reasoningText"].get("signature")
                }
            return {"type": kind} | each

        specs = [each["toolSpec"] for each in body.get("toolConfig", {}).get("tools", ())]
        return {
            "system": body.get("system"),
            "thinking": body.get("additionalModelRequestFields", {}).get("thinking"),
            "tools": [each | {"input_schema": each["inputSchema"]["json"]} for each in specs],
            "messages": [m | {"content": [*map(block, m["content"])]} for m in body["messages"]],
        }

    def faults(self, body, request):
        uses = [b["toolUse"] for m in body["messages"] for b in m["content"] if "toolUse" in b]
        # github.com/langgenius/dify/issues/17545
        if uses and "toolConfig" not in body:
            yield "The toolConfig field must be defined when using toolUse and toolResult content blocks."  # noqa: E501
        # botocore's model of bedrock-runtime: ToolUseId and ToolSpecification.
        if not all(re.fullmatch(r"[a-zA-Z0-9_.:-]{1,64}", each["toolUseId"]) for each in uses):
            yield "Value at 'toolUseId' failed to satisfy constraint"
        if any(
            each.get("description") == "" for each in self.plain(without_cache_marks(body))["tools"]
        ):
            yield "Value at 'toolSpec.description' failed to satisfy constraint"
        yield from super().faults(body, request)

    def encode(self, reply, fresh, read, written):
        thinking = [{"text": reply.thought}, {"signature": reply.signature}]
        blocks = [(None, [{"reasoningContent": each} for each in thinking])]
        if reply.text:
            blocks.append((None, [{"text": word} for word in reply.words]))
        for call in reply.calls:
            start = {"toolUse": {"toolUseId": call.id, "name": call.name}}
            blocks.append((start, [{"toolUse": {"input": each}} for each in call.pieces]))
        frames = [frame("messageStart", {"role": "assistant"})]
        for index, (start, deltas) in enumerate(blocks):
            place = {"contentBlockIndex": index}
            if start:
                frames.append(frame("contentBlockStart", place | {"start": start}))
            frames += [frame("contentBlockDelta", place | {"delta": each}) for each in deltas]
            frames.append(frame("contentBlockStop", place))
        usage = {"inputTokens": fresh, "outputTokens": OUTPUT_TOKENS}
        usage |= {"cacheReadInputTokens": read, "cacheWriteInputTokens": written}
        usage["totalTokens"] = sum(usage.values())
        frames += [
            frame("messageStop", {"stopReason": "tool_use" if reply.calls else "end_turn"}),
            frame("metadata", {"usage": usage, "metrics": {"latencyMs": 1}}),
        ]
        return Response(b"".join(frames), media_type="application/vnd.amazon.eventstream")

    def error(self, status, kind, message, headers=None):
        # The kinds and their statuses are from botocore's model of bedrock-runtime.
        headers = {"x-amzn-errortype": kind} | (headers or {})
        return JSONResponse({"message": message}, status, headers)

    def refusal(self, message):
        return self.error(400, "ValidationException", message)

    def errors(self):
        key = "Authentication failed: Please make sure your API Key is valid."
        rate = "Too many tokens, please wait before trying again."
        return {
            "key": self.error(403, "AccessDeniedException", key),
            "context": self.refusal("Input is too long for requested model."),
            "unknown model": self.refusal("The provided model identifier is invalid."),  # Recorded.
            "rate": self.error(429, "ThrottlingException", rate, RETRY_AFTER),
        }
