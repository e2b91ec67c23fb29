"""A stand-in for OpenAI's Responses API."""

import json

from tests.providers.chat_completions import openai_errors
from tests.providers.stand_in import (
    OUTPUT_TOKENS,
    REASONING_TOKENS,
    StandIn,
    events,
    name_faults,
    openai_error,
    openai_schema_faults,
)


class OpenAIResponses(StandIn):
    provider, model, route, state = "openai", "gpt-6.2-sol", "/v1/responses", "signature"

    def faults(self, body, request):
        # The `openai` package, types/responses/response_create_params.py.
        for name in {"max_tokens", "max_completion_tokens", "messages", "response_format"} & {
            *body
        }:
            yield f"Unsupported parameter: '{name}'."
        for tool in body.get("tools") or ():
            yield from name_faults([tool["name"]])
            yield from openai_schema_faults(tool["parameters"], tool.get("strict"))
        output = (body.get("text") or {}).get("format") or {}
        if "schema" in output:
            yield from openai_schema_faults(output["schema"], output.get("strict"))
        items = body["input"]
        calls, outputs = (
            {each["call_id"] for each in items if each.get("type") == kind}
            for kind in ("function_call", "function_call_output")
        )
        # github.com/smallmain/vscode-unify-chat-provider/pull/117
        for call_id in outputs - calls:
            yield f"No tool call found for function call output with call_id {call_id}."
        for call_id in calls - outputs:
            yield f"No tool output found for function call {call_id}."
        signatures = [each.signature for each in self.replies]
        for item, following in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") != "reasoning":
                continue
            # github.com/openai/openai-agents-python/issues/919
            if body.get("store") is False and item.get("encrypted_content") not in signatures:
                yield f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false."  # noqa: E501
            # Recorded.
            if not following.get("id"):
                yield f"Item '{item['id']}' of type 'reasoning' was provided without its required following item."  # noqa: E501

    def refusal(self, message):
        return openai_error(400, message)

    def errors(self):
        unknown = "The requested model 'gpt-0' does not exist."  # Recorded, with this status.
        return openai_errors() | {"unknown model": openai_error(400, unknown, "model_not_found")}

    def stream(self, reply, body):
        number, stream, output = len(self.replies), [], []

        def add(item, at_first, *deltas):
            place = {"output_index": len(output)}
            stream.append({"type": "response.output_item.added", "item": item | at_first} | place)
            stream.extend(each | place | {"item_id": item["id"]} for each in deltas)
            stream.append({"type": "response.output_item.done", "item": item} | place)
            output.append(item)

        reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        if "reasoning.encrypted_content" in (body.get("include") or ()):
            reasoning["encrypted_content"] = reply.signature
        add(reasoning, {"encrypted_content": None})
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
            add(
                message | {"status": "completed", "content": content},
                {"status": "in_progress", "content": []},
                *(delta | {"delta": word} for word in reply.words),
            )
        for call in reply.calls:
            item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id}
            delta = {"type": "response.function_call_arguments.delta"}
            add(
                item | {"name": call.name, "arguments": json.dumps(call.arguments)},
                {"arguments": ""},
                *(delta | {"delta": piece} for piece in call.pieces),
            )
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": OUTPUT_TOKENS,
            "output_tokens_details": {"reasoning_tokens": REASONING_TOKENS},
            "total_tokens": self.input_tokens + OUTPUT_TOKENS,
        }
        response = {"id": f"resp_{number}", "object": "response", "created_at": 1798761600}
        response |= {"model": self.model, "status": "in_progress", "output": []}
        whole = response | {"status": "completed", "output": output, "usage": usage}
        stream.insert(0, {"type": "response.created", "response": response})
        stream.append({"type": "response.completed", "response": whole})
        numbered = (each | {"sequence_number": index} for index, each in enumerate(stream))
        return events(*numbered, is_named=True)
