"""A model for ADK agents that follows a script. Importing it loads ADK, which is slow."""

import re
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types


def call(name, /, **args):
    return types.Part(function_call=types.FunctionCall(name=name, args=args))


class Model(BaseLlm):
    """Its reply depends only on how many of its own replies the request has."""

    model: str = "scripted"
    script: Any
    requests: Any

    async def generate_content_async(self, llm_request, stream=False):
        self.requests.append(llm_request)
        turn = sum(each.role == "model" for each in llm_request.contents)
        reply = self.script[min(turn, len(self.script) - 1)]
        if isinstance(reply, str):
            for word in re.findall(r"\s*\S+", reply) if stream else ():
                yield LlmResponse(content=types.ModelContent(word), partial=True)
        usage = types.GenerateContentResponseUsageMetadata(total_token_count=10)
        yield LlmResponse(content=types.ModelContent(reply), usage_metadata=usage)

    def results(self):
        parts = [part for each in self.requests[-1].contents for part in each.parts]
        return [part.function_response.response for part in parts if part.function_response]


def agent(*script, name="support", **fields):
    return LlmAgent(name=name, model=Model(script=script, requests=[]), **fields)
