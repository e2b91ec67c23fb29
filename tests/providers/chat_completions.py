"""Stand-ins for the providers that speak OpenAI's chat completions."""

import json
import re
import secrets
from itertools import pairwise

from starlette.responses import JSONResponse

from tests.providers.stand_in import (
    KEY,
    OUTPUT_TOKENS,
    REASONING_TOKENS,
    RETRY_AFTER,
    TEXT_TOKENS,
    StandIn,
    events,
    name_faults,
    openai_error,
    openai_schema_faults,
)

# The fields that Groq's, Cerebras's and Mistral's Python packages all give a request.
COMMON_FIELDS = {
    *("model", "messages", "stream", "tools", "tool_choice", "parallel_tool_calls", "n", "stop"),
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "logprobs"),
    *("top_logprobs", "response_format", "reasoning_effort", "service_tier"),
}


def functions(body):
    return [each["function"] for each in body.get("tools") or ()]


def assistant_messages(body):
    return [each for each in body["messages"] if each["role"] == "assistant"]


class ChatCompletions(StandIn):
    route = "/v1/chat/completions"
    reasoning_field = None
    request_fields = assistant_fields = None
    """If set, any other field is refused."""
    volunteers_usage = False

    def faults(self, body, request):
        yield from name_faults(each["name"] for each in functions(body))
        # Recorded from DeepSeek, and in Mistral's validator.
        awaited = []
        for message in body["messages"]:
            if message["role"] == "tool" and message["tool_call_id"] in awaited:
                awaited.remove(message["tool_call_id"])
            elif message["role"] == "tool":
                yield "A message with role 'tool' must be a response to a preceding tool call."
            elif awaited:
                break
            else:
                awaited = [each["id"] for each in message.get("tool_calls") or ()]
        if awaited:
            yield f"No tool output found for tool call {awaited[0]}."
        for name in {*body} - (self.request_fields or {*body}):
            yield f"property '{name}' is unsupported"
        for message in assistant_messages(body):
            for name in {*message} - (self.assistant_fields or {*message}):
                yield f"for 'role:assistant': property '{name}' is unsupported"

    def reply_of(self, message):
        return next((self.reply_with(each["id"]) for each in message.get("tool_calls") or ()), None)

    def refusal(self, message):
        return openai_error(400, message)

    def stream(self, reply, body):
        deltas = [*self.opening(reply), *({"content": word} for word in reply.words)]
        deltas += [{"tool_calls": each} for each in self.call_pieces(reply.calls)]
        chunks = [self.chunk(each) for each in deltas]
        chunks.append(self.chunk({}, "tool_calls" if reply.calls else "stop"))
        if self.volunteers_usage:
            chunks[-1] |= self.usage()
        elif (body.get("stream_options") or {}).get("include_usage"):
            chunks.append(self.chunk({}) | {"choices": []} | self.usage())
        return events(*chunks, end="data: [DONE]\n\n")

    def chunk(self, delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1798761600}
        return head | {"model": self.model, "choices": [choice]}

    def opening(self, reply):
        yield {"role": "assistant", "content": ""}
        if self.reasoning_field:
            yield {self.reasoning_field: reply.thought[:4]}
            yield {self.reasoning_field: reply.thought[4:]}

    def call_pieces(self, calls):
        for index, call in enumerate(calls):
            function = {"name": call.name, "arguments": ""}
            yield [{"index": index, "id": call.id, "type": "function", "function": function}]
            yield from ([{"index": index, "function": {"arguments": p}}] for p in call.pieces)

    def usage(self):
        usage = {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": self.input_tokens + OUTPUT_TOKENS,
        }
        if "cached_tokens" in self.counts:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        if "reasoning_tokens" in self.counts:
            usage["completion_tokens_details"] = {"reasoning_tokens": REASONING_TOKENS}
        return {"usage": usage}


def whole_calls(calls):
    return [
        {"index": index, "id": call.id, "type": "function"}
        | {"function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for index, call in enumerate(calls)
    ]


def openai_errors():
    quota = "You exceeded your current quota, please check your plan and billing details."
    rate = "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 4400."
    flagged = "Invalid prompt: your prompt was flagged as potentially violating our usage policy."
    context = "Your input exceeds the context window of this model."
    unknown = "The model `gpt-0` does not exist or you do not have access to it."
    return {
        "key": openai_error(401, f"Incorrect API key provided: {KEY}.", "invalid_api_key"),
        "credit": openai_error(429, quota, "insufficient_quota", "insufficient_quota"),
        "moderation": openai_error(400, flagged, "invalid_prompt"),
        "context": openai_error(400, context, "context_length_exceeded"),
        "unknown model": openai_error(404, unknown, "model_not_found"),  # Recorded.
        "rate": openai_error(429, rate, "rate_limit_exceeded", "tokens", RETRY_AFTER),
    }


class OpenAIChat(ChatCompletions):
    provider, model = "openai", "gpt-5.2"

    def faults(self, body, request):
        yield from super().faults(body, request)
        # The `openai` package, types/chat/completion_create_params.py.
        if "max_tokens" in body:
            yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        for each in functions(body):
            yield from openai_schema_faults(each["parameters"], each.get("strict"))
        if output := (body.get("response_format") or {}).get("json_schema"):
            yield from openai_schema_faults(output["schema"], output.get("strict"))

    def errors(self):
        return openai_errors()


class Azure(OpenAIChat):
    """Its endpoint is the "Target URI" that Azure's portal shows for a deployment."""

    provider = "azure"
    endpoint = "/openai/deployments/gpt-5.2/chat/completions?api-version=2025-04-01-preview"
    route = "/openai/deployments/(?P<model>[^/]+)/chat/completions"

    def is_authorized(self, headers):
        # The `openai` package, lib/azure.py.
        return headers.get("api-key") == KEY

    def faults(self, body, request):
        # learn.microsoft.com/en-us/answers/questions/1241073
        if not re.fullmatch(r"api-version=\d{4}-\d\d-\d\d(-preview)?", request.url.query):
            yield "Resource not found"
        yield from super().faults(body, request)

    def refusal(self, message):
        return openai_error(404 if message == "Resource not found" else 400, message)

    def stream(self, reply, body):
        # The content filter reports first, in a chunk with no choices and empty names.
        empty = {"id": "", "object": "", "created": 0, "model": "", "choices": []}
        rest = super().stream(reply, body).body.decode()
        return events(empty | {"prompt_filter_results": []}, end=rest)

    def errors(self):
        def error(status, code, message, headers=None):
            return JSONResponse({"error": {"code": code, "message": message}}, status, headers)

        key = "Access denied due to invalid subscription key or wrong API endpoint."
        filtered = "The response was filtered due to the prompt triggering Azure OpenAI's content management policy."  # noqa: E501
        unknown = "The API deployment for this resource does not exist."
        rate = "Requests have exceeded token rate limit of your current pricing tier. Please go here: https://aka.ms/oai/quotaincrease if you would like to further increase the default rate limit."  # noqa: E501
        return {
            "key": error(401, "401", key),
            "moderation": error(400, "content_filter", filtered),
            "context": openai_errors()["context"],
            # learn.microsoft.com/en-us/answers/questions/1299621
            "unknown model": error(404, "DeploymentNotFound", unknown),
            "rate": error(429, "429", rate, RETRY_AFTER),
        }


class OpenRouter(ChatCompletions):
    provider, model = "openrouter", "google/gemini-3.8-flash"
    endpoint, route = "/api/v1", "/api/v1/chat/completions"
    state, volunteers_usage = "signature", True

    def faults(self, body, request):
        yield from super().faults(body, request)
        # ai.google.dev/gemini-api/docs/thought-signatures. OpenRouter carries the signature in
        # `reasoning_details`, as recorded.
        for message in body["messages"][::-1]:
            if message["role"] == "user":
                break
            sent = [each.get("data") for each in message.get("reasoning_details") or ()]
            if (reply := self.reply_of(message)) and reply.signature not in sent:
                yield "Function call is missing a thought_signature in functionCall parts."

    def opening(self, reply):
        common = {"format": "google-gemini-v1", "index": 0}
        text = {"type": "reasoning.text", "text": reply.thought} | common
        yield {"role": "assistant", "reasoning": reply.thought, "reasoning_details": [text]}
        if reply.calls:
            signed = {"type": "reasoning.encrypted", "data": reply.signature}
            yield {"reasoning_details": [signed | {"id": reply.calls[0].id} | common]}

    def chunk(self, delta, finish_reason=None):
        chunk = super().chunk(delta, finish_reason) | {"provider": "Google"}
        chunk["choices"][0]["native_finish_reason"] = finish_reason and "STOP"
        return chunk

    def usage(self):
        return {"usage": super().usage()["usage"] | {"cost": 0.000837, "is_byok": False}}

    def error(self, status, message, headers=None, **metadata):
        error = {"code": status, "message": message} | ({"metadata": metadata} if metadata else {})
        return JSONResponse({"error": error}, status, headers)

    def refusal(self, message):
        # Recorded: the reason is only in `raw`.
        raw = json.dumps({"error": {"code": 400, "message": message}})
        return self.error(400, "Provider returned error", provider_name="Google", raw=raw)

    def errors(self):
        # The statuses and the shape are from openrouter.ai/docs/errors.
        flagged = f'{self.model} requires moderation. Your input was flagged for "violence".'
        context = "This endpoint's maximum context length is 1048576 tokens."
        rate = f"{self.model} is temporarily rate-limited upstream. Please retry shortly, or add your own key to accumulate your rate limits"  # noqa: E501
        return {
            "key": self.error(401, "User not found."),
            "credit": self.error(402, "Insufficient credits."),
            "moderation": self.error(403, flagged, reasons=["violence"], flagged_input="hi"),
            "context": self.error(400, context),
            "unknown model": self.error(400, "google/gemini-0 is not a valid model ID"),
            "rate": self.error(429, "Provider returned error", RETRY_AFTER, raw=rate),  # Recorded.
        }


class Groq(ChatCompletions):
    provider, model = "groq", "qwen/qwen3.8-27b"
    endpoint, route = "/openai/v1", "/openai/v1/chat/completions"
    reasoning_field, volunteers_usage = "reasoning", True
    # The `groq` package, types/chat/chat_completion_assistant_message_param.py.
    assistant_fields = frozenset(("role", "content", "name", "reasoning", "tool_calls"))

    def call_pieces(self, calls):
        return [[each] for each in whole_calls(calls)]

    def usage(self):
        usage = super().usage()
        return usage | {"x_groq": {"id": "req_1"} | usage}  # Recorded.

    def errors(self):
        context = "Please reduce the length of the messages or completion."
        rate = "Rate limit reached on tokens per day (TPD). Need more tokens? Upgrade to Dev Tier today at https://console.groq.com/settings/billing"  # noqa: E501
        return {
            "key": openai_error(401, "Invalid API Key", "invalid_api_key"),
            "credit": openai_error(400, "API access is blocked.", "blocked_api_access"),
            "context": openai_error(400, context),
            "unknown model": openai_errors()["unknown model"],  # Recorded.
            "rate": openai_error(429, rate, "rate_limit_exceeded", "tokens", RETRY_AFTER),
        }


class Cerebras(ChatCompletions):
    provider, model = "cerebras", "gemma-4-31b"
    reasoning_field, volunteers_usage = "reasoning", True
    # The `cerebras-cloud-sdk` package, types/chat/completion_create_params.py.
    assistant_fields = Groq.assistant_fields
    request_fields = COMMON_FIELDS | {
        *("max_completion_tokens", "stream_options", "seed", "user", "prompt_cache_key"),
        *("reasoning_format", "disable_reasoning", "clear_thinking", "logit_bias", "prediction"),
    }

    def error(self, status, message, code, headers=None):
        body = {"message": message, "type": "invalid_request_error", "param": "", "code": code}
        return JSONResponse(body, status, headers)

    def refusal(self, message):
        return self.error(400, message, "wrong_api_format")

    def errors(self):
        context = "Please reduce the length of the messages or completion."
        unknown = "Model gemma-0 does not exist or you do not have access to it."
        rate = "Tokens per minute limit exceeded - too many tokens processed."
        return {
            "key": self.error(401, "Wrong API Key", "wrong_api_key"),
            "credit": self.error(402, "Payment required.", "payment_required"),
            "context": self.error(400, context, "context_length_exceeded"),
            "unknown model": self.error(404, unknown, "model_not_found"),
            "rate": self.error(429, rate, "token_quota_exceeded", RETRY_AFTER),
        }


class Mistral(ChatCompletions):
    provider, model = "mistral", "mistral-medium-latest"
    volunteers_usage, counts = True, ("cached_tokens",)
    # The `mistralai` package: AssistantMessage and ChatCompletionStreamRequest.
    assistant_fields = frozenset(("role", "content", "tool_calls", "prefix"))
    request_fields = COMMON_FIELDS | {
        *("random_seed", "metadata", "prediction", "prompt_mode", "prompt_cache_key", "top_k"),
        *("safe_prompt", "guardrails", "min_tokens", "repetition_penalty"),
    }

    def faults(self, body, request):
        yield from super().faults(body, request)
        # github.com/mistralai/mistral-common, src/mistral_common/protocol/instruct/validator.py
        roles = [each["role"] for each in body["messages"]]
        for before, role in pairwise(roles):
            if (before, role) in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
                yield f"Unexpected role '{role}' after role '{before}'"
        if roles[-1] not in ("user", "tool"):
            yield f"Expected last role User or Tool but got {roles[-1]}"
        for message in assistant_messages(body):
            if not message.get("content") and not message.get("tool_calls"):
                yield "Assistant message must have either content or tool_calls."
            for call in message.get("tool_calls") or ():
                if not re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]):
                    yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."  # noqa: E501

    def call_pieces(self, calls):
        return [whole_calls(calls)] if calls else []

    def error(self, status, message, kind, headers=None):
        # The shape is from github.com/nearai/ironclaw/issues/1241.
        body = {"object": "error", "message": message, "type": kind, "param": None, "code": None}
        return JSONResponse(body, status, headers)

    def refusal(self, message):
        return self.error(400, message, "invalid_request_error")

    def errors(self):
        context = "Prompt contains 140000 tokens and 0 draft tokens, too large for model with 131072 maximum context length"  # noqa: E501
        return {
            "key": JSONResponse({"detail": "Unauthorized"}, 401),
            "context": self.refusal(context),
            "unknown model": self.error(400, "Invalid model: mistral-0", "invalid_model"),
            "rate": self.error(429, "Rate limit exceeded", "rate_limited", RETRY_AFTER),
        }


class DeepSeek(ChatCompletions):
    provider, model = "deepseek", "deepseek-flash"
    reasoning_field, state, volunteers_usage = "reasoning_content", "thought", True

    def faults(self, body, request):
        yield from super().faults(body, request)
        # api-docs.deepseek.com/guides/thinking_mode and github.com/qwersyk/Newelle/issues/404.
        # This is the guide's rule. Recordings show the service letting earlier turns pass.
        for message in assistant_messages(body) if body.get("tools") else ():
            sent, reply = message.get("reasoning_content"), self.reply_of(message)
            if sent is None or (reply and sent != reply.thought):
                yield "The `reasoning_content` in the thinking mode must be passed back to the API."
        # pydantic_ai/providers/deepseek.py
        if (body.get("response_format") or {}).get("type") == "json_schema":
            yield "This response_format type is unavailable now"

    def usage(self):
        missed = self.input_tokens - self.cached_tokens
        own = {"prompt_cache_hit_tokens": self.cached_tokens, "prompt_cache_miss_tokens": missed}
        return {"usage": super().usage()["usage"] | own}  # Recorded.

    def errors(self):
        context = "This model's maximum context length is 1048576 tokens. However, you requested 1200051 tokens."  # noqa: E501
        return {
            "key": openai_error(401, "Authentication Fails, Your api key is invalid"),
            "credit": openai_error(402, "Insufficient Balance", kind="unknown_error"),
            "moderation": self.refusal("Content Exists Risk"),
            "context": self.refusal(context),
            "unknown model": self.refusal("Model Not Exist"),
            "rate": openai_error(429, "Rate Limit Reached", headers=RETRY_AFTER),
        }


class Ollama(ChatCompletions):
    provider, model = "ollama", "qwen3.5:9b"
    reasoning_field, counts = "reasoning", ()
    window_tokens = 4096

    def __init__(self):
        super().__init__()
        self.cut_requests = []

    async def serve(self, request):
        # The `ollama` package, _types.py. Only a loaded model's entry shows the window in use.
        if request.url.path == "/api/ps":
            loaded = {"name": self.model, "model": self.model, "context_length": self.window_tokens}
            return JSONResponse({"models": [loaded] if self.requests else []})
        if request.url.path == "/api/show":
            info = {"general.architecture": "qwen35", "qwen35.context_length": 262144}
            return JSONResponse({"model_info": info, "capabilities": ["tools", "vision"]})
        return await super().serve(request)

    def is_authorized(self, headers):
        return True

    def count(self, body):
        # No request can widen the window: github.com/ralphgrewe/TradingAgents/issues/168. A longer
        # prompt is cut to half of it, with no error: github.com/ollama/ollama/issues/17427.
        if (tokens := super().count(body)) <= self.window_tokens:
            return tokens
        self.cut_requests.append(body)
        return self.window_tokens // 2 + 2

    def call_pieces(self, calls):
        return [whole_calls(calls)] if calls else []

    def errors(self):
        return {"unknown model": openai_error(404, "model 'qwen0' not found", kind="api_error")}


class Compatible(ChatCompletions):
    """No one server: it sends no role, and leaves reasoning out of `completion_tokens`."""

    provider, model = "compatible", "homemade"
    counts = ("reasoning_tokens",)

    def opening(self, reply):
        return ()

    def usage(self):
        usage = super().usage()["usage"] | {"completion_tokens": TEXT_TOKENS}
        return {"usage": usage}

    def errors(self):
        # llama.cpp's, which `make test-model` meets live.
        context = "the request exceeds the available context size, try increasing it"
        return {
            "key": openai_error(401, "Invalid API Key", 401, "authentication_error"),
            "context": openai_error(400, context, 400, "exceed_context_size_error"),
            "unknown model": openai_error(404, "The model `other` does not exist.", 404),
        }


class NewIdEachPiece(Compatible):
    def call_pieces(self, calls):
        for [piece] in super().call_pieces(calls):
            yield [{"id": secrets.token_hex(4)} | piece]


class NoIndex(Compatible):
    def call_pieces(self, calls):
        for [piece] in super().call_pieces(calls):
            yield [{key: value for key, value in piece.items() if key != "index"}]


class WholeCallsAtIndexZero(Compatible):
    def call_pieces(self, calls):
        return [[each | {"index": 0}] for each in whole_calls(calls)]
