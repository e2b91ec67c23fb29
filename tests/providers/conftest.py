import pytest

from hailwire.settings import Behaviour
from tests.providers import chat_completions as chat
from tests.providers.claude import Anthropic, Bedrock
from tests.providers.gemini import Gemini
from tests.providers.responses import OpenAIResponses
from tests.providers.stand_in import KEY
from tests.support.web import web_server

STAND_INS = [
    *(OpenAIResponses, Anthropic, Gemini, Bedrock, chat.OpenAIChat, chat.Azure, chat.OpenRouter),
    *(chat.Groq, chat.Cerebras, chat.Mistral, chat.DeepSeek, chat.Ollama, chat.NewIdEachPiece),
]


@pytest.fixture(params=STAND_INS, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


@pytest.fixture
async def stand_in(kind):
    stand_in = kind()
    async with web_server(lambda _: stand_in.app) as stand_in.url:
        yield stand_in


@pytest.fixture
def api(kind):
    """OpenAI has two APIs, and an endpoint that is not its own does not say which to use."""
    return {OpenAIResponses: "responses", chat.OpenAIChat: "chat"}.get(kind)


@pytest.fixture
def backend_settings(stand_in, api, tmp_path):
    return {
        "llm_provider": stand_in.provider,
        "llm_endpoint": stand_in.url + stand_in.endpoint,
        "llm_api_key": KEY,
        "llm_model_id": stand_in.model,
        "models": {stand_in.model: Behaviour(api=api)} if api else {},
        "profile": tmp_path / "profile",
    }
