"""A stand-in for Gemini's streamGenerateContent."""

from starlette.responses import JSONResponse

from tests.providers.stand_in import (
    KEY,
    OUTPUT_TOKENS,
    REASONING_TOKENS,
    TEXT_TOKENS,
    StandIn,
    events,
)

# For calls that Gemini did not make, in base64: pydantic_ai/models/google.py.
PLACEHOLDER_SIGNATURES = (
    "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=",
    "skip_thought_signature_validator",
)


def parts(content, kind):
    return [each for each in content["parts"] if kind in each]


class Gemini(StandIn):
    provider, model, state = "gemini", "gemini-3.8-flash", "signature"
    endpoint, route = "", "/v1beta/models/(?P<model>.+):streamGenerateContent"

    def is_authorized(self, headers):
        # The `google-genai` package, _api_client.py.
        return headers.get("x-goog-api-key") == KEY

    def faults(self, body, request):
        contents = body["contents"]
        # The `google-genai` package, types.py: Content.role.
        if any(each["role"] not in ("user", "model") for each in contents):
            yield "Please use a valid role: user, model."
        # Gemini's own words, as many public bug reports quote them.
        for before, after in zip(
            [{"parts": []}, *contents], [*contents, {"parts": []}], strict=True
        ):
            if len(parts(before, "functionCall")) != len(parts(after, "functionResponse")):
                yield "Please ensure that the number of function response parts is equal to the number of function call parts of the function call turn."  # noqa: E501
        # ai.google.dev/gemini-api/docs/thought-signatures: each first call of this turn.
        known = (*PLACEHOLDER_SIGNATURES, *(each.signature for each in self.replies))
        for content in contents[::-1]:
            if content["role"] == "user" and not parts(content, "functionResponse"):
                break
            for part in parts(content, "functionCall")[:1]:
                if "thoughtSignature" not in part:
                    yield "Function call is missing a thought_signature in functionCall parts."
                elif part["thoughtSignature"] not in known:
                    yield "Corrupted thought signature."

    def stream(self, reply, body):
        calls = [{"functionCall": {"name": c.name, "args": c.arguments}} for c in reply.calls]
        signed = {"thoughtSignature": reply.signature}
        said = [{"text": word} for word in reply.words]
        said += [calls[0] | signed, *calls[1:]] if calls else [{"text": ""} | signed]
        usage = {
            "promptTokenCount": self.input_tokens,
            "cachedContentTokenCount": self.cached_tokens,
            "candidatesTokenCount": TEXT_TOKENS,
            "thoughtsTokenCount": REASONING_TOKENS,
            "totalTokenCount": self.input_tokens + OUTPUT_TOKENS,
        }
        candidates = [{"content": {"role": "model", "parts": [each]}} for each in said]
        candidates[-1]["finishReason"] = "STOP"
        common = {"usageMetadata": usage, "modelVersion": self.model, "responseId": "r1"}
        return events(*({"candidates": [each]} | common for each in candidates))

    def error(self, code, status, message, *details):
        error = {"code": code, "message": message, "status": status, "details": details}
        return JSONResponse({"error": error}, code)

    def refusal(self, message):
        return self.error(400, "INVALID_ARGUMENT", message)

    def errors(self):
        context = "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."  # noqa: E501
        unknown = "models/gemini-0 is not found for API version v1beta, or is not supported for generateContent."  # noqa: E501
        rate = "You exceeded your current quota, please check your plan and billing details."
        retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "3600s"}
        blocked = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
        return {
            "key": self.refusal("API key not valid. Please pass a valid API key."),
            "credit": self.error(
                429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted."
            ),
            # The `google-genai` package, types.py: a blocked prompt is a 200 with no candidates.
            "moderation": events(blocked | {"modelVersion": self.model}),
            "context": self.refusal(context),
            "unknown model": self.error(404, "NOT_FOUND", unknown),  # Recorded.
            "rate": self.error(429, "RESOURCE_EXHAUSTED", rate, retry),
        }
